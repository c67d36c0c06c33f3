"""Catalog files: a plugin's makes its instances, and a user's chooses among them."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from ckreg import _names
from ckreg._errors import Error, PluginError
from ckreg.checking import _first_launch
from ckreg.contracts._family import Family, Instance
from ckreg.contracts._targets import Target, target_among
from ckreg.files._documents import Document
from ckreg.files._reader import MOST_VALUES, clip
from ckreg.files._schemas import Location, not_one_of

NAME = re.compile(r"\w[\w.+=-]*", re.ASCII)
MOST_ID_CHARACTERS = 256  # and of a pattern, which takes quadratic time to translate


class Row(msgspec.Struct, forbid_unknown_fields=True):
    family: str
    target: str | Annotated[list[str], msgspec.Meta(min_length=1)]
    name: str
    params: dict[str, Any] = {}
    run_on_hardware: bool = False

    def values(self) -> int:
        """How many the row expands to, or some count past the limit."""
        count = 3 + sum(max(map(_count, _listed(v)), default=1) for v in self.params.values())
        for value in self.target, *self.params.values():
            count = min(count * len(_listed(value)), MOST_VALUES + 1)
        return count


class PluginCatalog(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    instances: list[Row]


class UserCatalog(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1] = 1
    instances: list[Row | str] = msgspec.field(default_factory=lambda: ["*"])
    disable: list[Row | str] = []
    order: Literal["listed", "fastest"] = "listed"


@dataclass(frozen=True)
class _Entry:
    """One combination of a row's targets and parameters."""

    id: str
    target: Target
    params: dict[str, Any]


def make_instances(
    document: Document,
    families: Mapping[str, type[Family]],
    plugin: str,
    targets: Mapping[str, Target],
) -> list[Instance]:
    """The instances that a plugin's catalog lists, in its order. `targets` are those that plugins
    have added."""
    rows = _read(document, PluginCatalog).instances
    _check_size(document, rows)
    instances: dict[str, Instance] = {}
    for index, row in enumerate(rows):
        at = ("instances", index)
        if (family := families.get(row.family)) is None:
            raise document.error((*at, "family"), not_one_of("family", row.family, families))
        for entry in _expand(document, at, row, targets):
            if entry.id in instances:
                raise document.error(
                    (*at, "name"),
                    f"the id {entry.id} is used twice; a name must hold each parameter that varies",
                )
            params = document.convert(entry.params, family.Params, (*at, "params"))
            try:
                implementation = family(entry.target, params)
            except Error as error:
                raise document.error(at, str(error)) from error
            if not (hasattr(implementation, "target") and hasattr(implementation, "params")):
                raise PluginError(f"{family.__name__}.__init__ must call that of ckreg.Family")
            instances[entry.id] = Instance(
                entry.id, implementation, plugin, row.run_on_hardware, _first_launch
            )
    return list(instances.values())


def choose_instances(document: Document, instances: Sequence[Instance]) -> dict[Instance, int]:
    """The instances that a user's catalog keeps, each with its tier. A lower tier always wins."""
    document.fold_case(keep=("instances", "disable"))
    catalog = _read(document, UserCatalog)
    _check_size(document, [*catalog.instances, *catalog.disable])
    known = {instance.id: instance for instance in instances}
    tiers: dict[Instance, int] = {}
    for index, item in enumerate(catalog.instances):
        for instance in _matches(document, ("instances", index), item, known):
            tiers.setdefault(instance, index if catalog.order == "listed" else 0)
    for index, item in enumerate(catalog.disable):
        for instance in _matches(document, ("disable", index), item, known):
            tiers.pop(instance, None)
    return tiers


def _read(document: Document, schema: type) -> Any:
    whole = {"version": 1} if document.value.get("version") == 1.0 else {}
    return document.convert(document.value | whole, schema)


def _matches(
    document: Document, at: Location, item: Row | str, known: Mapping[str, Instance]
) -> Iterator[Instance]:
    absent = "matches no instance; `ckreg list` shows their ids"
    if isinstance(item, str):
        # A family, or a family and a target, stands for all of its instances.
        pattern = item.strip().lower()
        _check_length(document, at, pattern)
        either = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}")
        found = [instance for id, instance in known.items() if either.match(id.lower())]
        if not found:
            raise document.error(at, f"{item.strip()!r} {absent}")
        yield from found
        return
    for entry in _expand(document, at, item, _names.added("targets")):
        if (instance := known.get(entry.id)) is None:
            raise document.error(at, f"{entry.id} {absent}")
        schema = instance.implementation.Params
        if document.convert(entry.params, schema, (*at, "params")) != instance.params:
            raise document.error(
                (*at, "params"),
                f"{entry.id} has the parameters {msgspec.to_builtins(instance.params)}, "
                "which only its plugin's own catalog can change",
            )
        yield instance


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _count(value: Any) -> int:
    members = list(value.values()) if isinstance(value, dict) else value
    return 1 + sum(map(_count, members)) if isinstance(members, list) else 1


def _check_length(document: Document, at: Location, text: str) -> None:
    if len(text) > MOST_ID_CHARACTERS:
        raise document.error(
            at, f"{clip(text)!r} is longer than the limit of {MOST_ID_CHARACTERS} characters"
        )


def _check_size(document: Document, rows: Sequence[Row | str]) -> None:
    if sum(row.values() for row in rows if isinstance(row, Row)) > MOST_VALUES:
        raise document.error((), f"the rows expand past the limit of {MOST_VALUES:,} values")


def _expand(
    document: Document, at: Location, row: Row, targets: Mapping[str, Target]
) -> Iterator[_Entry]:
    _check_length(document, (*at, "name"), row.name)
    for key, value in row.params.items():
        if value == []:
            raise document.error((*at, "params", key), "an empty list leaves no instance")
    for name in _listed(row.target):
        try:
            target = target_among(name, targets)
        except Error as error:
            raise document.error((*at, "target"), str(error)) from None
        for values in itertools.product(*map(_listed, row.params.values())):
            params = dict(zip(row.params, values, strict=True))
            name = _fill(document, (*at, "name"), row.name, params)
            _check_length(document, (*at, "name"), id := f"{row.family}/{target}/{name}")
            yield _Entry(id, target, params)


def _fill(document: Document, at: Location, template: str, params: Mapping[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in params:
            raise document.error(at, not_one_of("parameter", match[1], params))
        found = params[match[1]]
        text = str(found).lower() if isinstance(found, bool) else str(found)
        _check_length(document, at, text)
        return text

    name = re.sub(r"\{(\w+)\}", value, template)
    if not NAME.fullmatch(name):
        raise document.error(
            at, f"{name[:80]!r} may hold only letters, digits, _ . + = - and {{parameter}}"
        )
    return name
