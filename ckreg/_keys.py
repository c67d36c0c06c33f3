"""The classes of problems that share one choice of instance.

A key is part of the store's format: spelling one differently loses every user's tuning.
"""

import collections
import ctypes
import functools
import platform
import re
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckreg._argument import Argument, layout
from ckreg._devices import cuda_driver, ordinal
from ckreg._forks import import_late
from ckreg._tensor import Tensor
from ckreg.operations.contraction import Contraction
from ckreg.operations.fixed_nk import GroupedGemmFixedNK
from ckreg.operations.grouped import GroupedGemm

VECTOR_BYTES = 16  # the widest alignment that the tile cores ask for
ROW_BITS = 3  # fixed NK is ranked by its rows rounded up to an eighth of their octave


class Key(NamedTuple):
    operation: str
    dtypes: str
    layouts: str
    options: str
    sizes: str


@functools.cache
def device_model(device: str) -> str:
    """The name of a device that this host has."""
    if device == "cpu":
        text = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        first = dict(re.findall(r"(?m)^(.*?)\s*: (.*)", text.partition("\n\n")[0]))
        name = " ".join(first.get("model name", platform.machine()).split())
        # A virtual machine may give one name to several generations.
        codes = [
            first[f] for f in ("cpu family", "model", "CPU implementer", "CPU part") if f in first
        ]
        return f"{name} ({'/'.join(codes)})" if codes else name
    if (driver := cuda_driver()) is None:  # an AMD card, which only torch reaches
        return str(import_late("torch").cuda.get_device_name(ordinal(device)))
    buffer = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(buffer, len(buffer), ordinal(device))
    return buffer.value.decode()


def key_of(argument: Argument, bits: int = 0) -> Key:
    """Row counts are rounded up to one of 2**bits steps in each octave."""
    roles: Sequence[Sequence[Tensor]]
    if isinstance(argument, GroupedGemmFixedNK):
        roles = [[t] for t in (*argument.inputs[:-1], argument.e)]  # all but the offsets
        rows = bucket(argument.rows, bits)
        sizes = f"groups={argument.groups} rows<={rows} n={argument.n} k={argument.k}"
        if argument.ragged_k:
            depth = bucket(argument.k, bits)
            sizes = f"groups={argument.groups} m={argument.rows} n={argument.n} k<={depth}"
    elif isinstance(argument, GroupedGemm):
        roles = [role for role in (argument.a, argument.b, *argument.ds, argument.e) if role]
        sizes = _grouped_sizes(argument, bits)
    else:
        roles = [[t] for t in (*argument.inputs, *argument.outputs)]
        if isinstance(argument, Contraction):
            sizes = _contraction_sizes(argument, bits)
        else:
            sizes = " ".join("x".join(map(str, t.shape)) or "1" for (t,) in roles)
    dtypes = " ".join([role[0].dtype for role in roles])
    return Key(argument.kind, dtypes, " ".join(map(_layout, roles)), _options(argument), sizes)


def bucket(rows: int, bits: int) -> int:
    step = 1 << max((rows - 1).bit_length() - 1 - bits, 0)
    return -(-rows // step) * step


def _grouped_sizes(argument: GroupedGemm, bits: int) -> str:
    """Groups with one N and K count together, so that rows may move among them."""
    rows = collections.defaultdict(list)
    for a, b in zip(argument.a, argument.b, strict=True):
        rows[b.shape].append(a.shape[0])
    return ", ".join(
        f"groups={len(each)} rows<={bucket(sum(each), bits)} n={n} k={k}"
        for (k, n), each in sorted(rows.items())
    )


def _contraction_sizes(argument: Contraction, bits: int) -> str:
    """Indices are renamed in order of appearance. The rows are the first that only A and E have."""
    einsum = argument.einsum
    names = {
        label: string.ascii_lowercase[i % 26] + "'" * (i // 26)
        for i, label in enumerate(dict.fromkeys([*einsum.a, *einsum.b]))
    }
    rows = next((each for each in einsum.a if each in einsum.e and each not in einsum.b), None)
    a, b, e = ("".join(names[label] for label in own) for own in (einsum.a, einsum.b, einsum.e))
    sizes = {name: f"={einsum.sizes[label]}" for label, name in names.items()}
    if rows is not None:
        sizes[names[rows]] = f"<={bucket(einsum.sizes[rows], bits)}"
    return " ".join([f"{a},{b}->{e}", *map("".join, sizes.items())])


def _layout(role: Sequence[Tensor]) -> str:
    """The contiguous axes, and the bytes to which every run along them is aligned."""
    bits = VECTOR_BYTES
    for tensor in role:
        steps = 0
        for extent, stride in zip(tensor.shape, tensor.strides, strict=True):
            if extent > 1 and stride != 1:
                steps |= stride
        if all(tensor.shape):
            bits |= tensor.address | steps * tensor.itemsize
    return f"{''.join(sorted(set(map(layout, role))))}/{bits & -bits}"


def _options(argument: Argument) -> str:
    words = [f"k_batch={argument.k_batch}"]
    if isinstance(argument, GroupedGemmFixedNK | GroupedGemm | Contraction):
        parts = {"a_op": argument.a_steps, "b_op": argument.b_steps, "epilogue": argument.epilogue}
        # A step's numbers do not change its speed.
        words += [
            f"{name}={','.join(s.op for s in steps)}" for name, steps in parts.items() if steps
        ]
        if argument.gate:
            words.append(f"gate={argument.gate}")
    elif options := argument.operation.options:
        words.append(msgspec.json.encode(options, enc_hook=repr, order="deterministic").decode())
    return " ".join(words)
