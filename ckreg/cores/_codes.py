"""The dtypes, steps and gates that cross into compiled code, by their Python names.

`python native/write_codes.py` makes native/include/ckreg/codes.h from these tables. Built plugins
hold the codes, so a code is never changed or reused.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

from ckreg._errors import ArgumentError


class DType(NamedTuple):
    code: int
    enumerator: str
    size: int
    kind: Literal["floating", "integer", "complex"]


class Op(NamedTuple):
    code: int
    enumerator: str
    reads_tensor: bool
    kind: Literal["affine", "activation", "format"]


class Gate(NamedTuple):
    code: int
    enumerator: str


DTYPES = {
    "float16": DType(0, "f16", 2, "floating"),
    "bfloat16": DType(1, "bf16", 2, "floating"),
    "float32": DType(2, "f32", 4, "floating"),
    "float64": DType(3, "f64", 8, "floating"),
    "int8": DType(4, "i8", 1, "integer"),
    "int32": DType(5, "i32", 4, "integer"),
    "int64": DType(6, "i64", 8, "integer"),
    "complex64": DType(7, "c64", 8, "complex"),
    "complex128": DType(8, "c128", 16, "complex"),
}
OPS = {
    "add": Op(0, "add", True, "affine"),
    "multiply": Op(1, "multiply", True, "affine"),
    "bilinear": Op(2, "bilinear", True, "affine"),
    "scale": Op(3, "scale", False, "affine"),
    "relu": Op(4, "relu", False, "activation"),
    "silu": Op(5, "silu", False, "activation"),
    "gelu": Op(6, "gelu", False, "activation"),
    "fast_gelu": Op(7, "fast_gelu", False, "activation"),
    "dequantize_int8": Op(8, "int8", True, "format"),
    "dequantize_fp8": Op(9, "fp8", True, "format"),
    "dequantize_mxfp4": Op(10, "mxfp4", True, "format"),
    "dequantize_int4": Op(11, "int4", True, "format"),
    "zeros": Op(12, "zeros", True, "format"),
}
GATES = {
    None: Gate(0, "none"),
    "halves": Gate(1, "halves"),
    "interleaved": Gate(2, "interleaved"),
}

Name = TypeVar("Name")


def code_of(what: str, name: Name, table: Mapping[Name, DType | Op | Gate]) -> int:
    if name not in table:
        raise ArgumentError(
            f"a compiled kernel cannot be given the {what} {name}; "
            f"ckreg/problem.h has only {', '.join(str(known) for known in table if known)}"
        )
    return table[name].code
