"""An operation with sizes and strides but no buffers, as a description file holds it."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, get_args

import msgspec
import numpy as np
import yaml

from ckreg._errors import ArgumentError, ArgumentTypeError, Error, needing_memory
from ckreg._forks import delaying_forks
from ckreg.contracts._argument import Argument
from ckreg.contracts._arrays import (
    Arrays,
    CopiedArrays,
    Init,
    RandomArrays,
    Size,
    Storage,
    check_device,
)
from ckreg.contracts._draw import Draw
from ckreg.files._documents import Document
from ckreg.files._schemas import Misfit, about, convert, not_one_of
from ckreg.memory._allocation import check_fits


class Problem(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The schema of a description file. Each kind of operation has a subclass, whose fields are
    the file's. Text reaches it in lower case, except in the fields named in `case_sensitive`."""

    operation: ClassVar[type[Argument]]
    case_sensitive: ClassVar[tuple[str, ...]] = ()
    _reads_python: ClassVar[bool] = False  # a plugin's own fields are left as its caller gave them
    _operands: ClassVar[tuple[str, ...]] = "a", "b"  # the tensors that are multiplied

    storage: dict[str, Storage] = {}

    def __post_init__(self) -> None:
        """Fields that are given in Python mean what they would in a file."""
        for name, schema, default in _fields(type(self)):
            if (value := getattr(self, name)) is default:
                continue
            if not self._reads_python and name != "storage":
                continue
            plain = as_in_a_file(type(self), name, value, fold=self._reads_python)
            msgspec.structs.force_setattr(self, name, convert_given(plain, schema, name))

    def build(self, arrays: Arrays) -> Argument:
        """The operation's Argument, with every tensor taken from `arrays`."""
        raise NotImplementedError

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        """A valid problem for `check` to try. `check` adds the `storage` itself."""
        raise NotImplementedError

    @classmethod
    def _plainer(cls) -> "type[Problem] | None":
        """A schema whose samples are offered to an instance that accepts none of this one's."""
        return None

    @classmethod
    def _sized(cls, fields: dict[str, Any], draw: Draw) -> dict[str, Any]:
        """Some of a description's fields, with any sizes that a sample's would not suit."""
        return fields

    def _using(self, draw: Draw, dtypes: Sequence[str], activations: Sequence[str]) -> Self:
        """This sample with some of these, which plugins added. It need not be valid."""
        return self

    def _in_format(self, draw: Draw, formats: Sequence[str]) -> Self:
        """This sample with operands in some of these formats. It need not be valid."""
        return self

    def describe(self, device: str = "cpu") -> Argument:
        """An Argument without buffers, which can be resolved but not launched."""
        return self.laid_out(device)[0]

    def laid_out(self, device: str = "cpu") -> tuple[Argument, Arrays]:
        arrays = Arrays(self.storage, device)
        argument = self.build(arrays)
        arrays._check_names()
        return argument, arrays

    @needing_memory("the problem")
    @delaying_forks()  # the first import of numpy.random
    def bind(self, device: str = "cpu", *, init: Init = "decimal", seed: int = 0) -> Argument:
        """An Argument on new arrays of random values: NumPy's on the CPU, torch's on a GPU."""
        check_device(device)
        check_fits("the problem", sum(slot.size for slot in self.laid_out()[1].slots), "cpu")
        host = RandomArrays(self.storage, init, seed, guard=0)
        argument = self.build(host)
        return argument if device == "cpu" else self.build(CopiedArrays(self.storage, host, device))

    def to_yaml(self) -> str:
        """The text of a description file."""
        lines = [f"operation: {self.operation.kind}\n"]
        for name, value in msgspec.json.decode(msgspec.json.encode(self)).items():
            text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**20)
            lines.append(f"{name}: {text.strip()[1:-1]}\n")
        return "".join(lines)


@functools.cache
def _fields(schema: type[Problem]) -> list[tuple[str, Any, Any]]:
    return [(field.name, field.type, field.default) for field in msgspec.structs.fields(schema)]


def as_in_a_file(schema: type[Problem], name: str, value: Any, fold: bool = True) -> Any:
    """A field that was given in Python, as the plain values that a file would give."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=_plain)
        return _folded(plain) if fold and name not in schema.case_sensitive else plain
    except Misfit as misfit:
        raise ArgumentError(about((name,), str(misfit))) from None
    except TypeError as error:
        raise ArgumentTypeError(f"{name}: {error}") from None


def convert_given(value: Any, schema: Any, *location: str) -> Any:
    """As `Document.convert`, for a value that has no file."""
    try:
        return convert(value, schema)
    except Misfit as misfit:
        raise ArgumentError(about((*location, *misfit.location), str(misfit))) from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if type(value).__name__ == "dtype":  # torch's
        return str(value).removeprefix("torch.")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a description cannot hold a {type(value).__name__}")


def _folded(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {_folded(key): _folded(item) for key, item in value.items()}
        if len(fields) < len(value):
            raise Misfit((), "a field is repeated in another letter case")
        return fields
    if isinstance(value, list | tuple):
        return list(map(_folded, value))
    return value.strip().lower() if isinstance(value, str) else value


def schema_of(document: Document, operations: Mapping[str, type[Problem]]) -> type[Problem]:
    kinds = {kind.lower(): schema for kind, schema in operations.items()}
    key = next((key for key in document.value if key.strip().lower() == "operation"), None)
    if key is None:
        raise document.error((), f"missing field operation; allowed: {', '.join(operations)}")
    kind = document.value[key]
    if not isinstance(kind, str):
        raise document.error((key,), f"expected one of {', '.join(operations)}")
    if (schema := kinds.get(kind.strip().lower())) is None:
        raise document.error((key,), not_one_of("operation", kind, operations))
    return schema


def read_fields(
    document: Document, operations: Mapping[str, type[Problem]]
) -> tuple[type[Problem], dict[str, Any]]:
    """A description's schema, and its other fields."""
    schema = schema_of(document, operations)
    document.fold_case(keep=schema.case_sensitive)
    return schema, {name: value for name, value in document.value.items() if name != "operation"}


def lacks_sizes(schema: type[Problem], fields: Mapping[str, Any]) -> bool:
    """Whether the schema requires sizes, and none is given. Some without the rest are a mistake."""
    sizes = {f.name for f in msgspec.structs.fields(schema) if f.required and _holds_size(f.type)}
    return bool(sizes) and sizes.isdisjoint(fields)


def _holds_size(annotation: Any) -> bool:
    return annotation == Size or any(map(_holds_size, get_args(annotation)))


def build_problem(document: Document, schema: type[Problem], fields: Mapping[str, Any]) -> Problem:
    problem: Problem = document.convert(fields, schema)
    try:
        problem.describe()
    except Error as error:
        raise located(document, fields, error) from None
    return problem


def located(document: Document, fields: Mapping[str, Any], error: Error) -> Error:
    """Put an operation's complaint on the line of the first field that it mentions."""
    message = str(error)
    named = [word for word in re.findall(r"\w+", message) if word in fields]
    if isinstance(error, ArgumentTypeError) and "dtype" in fields and not named:
        named = ["dtype"]
    return document.error(tuple(named[:1]), message)
