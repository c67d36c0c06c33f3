"""The instances' own estimates of measured problems, as a function of their constants."""

import contextlib
import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import ckreg
from benchmarks.costs.records import Machine, Record
from ckreg.contracts._targets import host_targets
from ckreg.cores import _family
from ckreg.cores._constants import Constants
from ckreg.dispatch._ranking import expected_seconds
from ckreg.memory import _cards

Floats = NDArray[np.float64]
Key = tuple[str, str]  # a file of constants, and a name in it

_NUDGE = 0.02


class Row(NamedTuple):
    machine: Machine
    record: Record
    argument: ckreg.Argument
    instance: ckreg.Instance
    seconds: float


def rows_of(records: Sequence[tuple[Machine, Record]]) -> list[Row]:
    """Less the times of instances that have gone, now refuse the problem, or are a last resort."""
    factory, rows = ckreg.Factory(), []
    listed = {instance.id: instance for instance in factory.instances()}
    for machine, group in itertools.groupby(records, lambda pair: pair[0]):
        with _pretending(machine):
            for _, record in group:
                argument = record.problem(factory.registry).describe(machine.device)
                for place, microseconds in record.microseconds.items():
                    instance = listed.get(machine.instances[place])
                    if (
                        instance
                        and instance.is_supported_argument(argument)
                        and instance.implementation.estimate(argument) != math.inf
                    ):
                        rows.append(Row(machine, record, argument, instance, microseconds / 1e6))
    return rows


class Models:
    """Finds the constants by watching which ones the estimates read, so that a model needs only
    to take them from a `Constants`. A `shift` is the logarithm of a factor for each of `keys`."""

    def __init__(self, rows: Sequence[Row], defaults: bool = False) -> None:
        """With `defaults`, it starts from those, and not from the machine's own values."""
        self.rows, self._defaults = rows, defaults
        self._values: dict[Key, float] = {}
        self._read: set[Key] = set()
        self._tables: dict[str, _Watched] = {}
        read: set[Key] = set()
        for _, row in self._each_row():
            self._estimate(row)
            read |= self._read
        self.keys = sorted(read)
        self.start = np.array([self._values[key] for key in self.keys], float)

    def logs(self, shift: Floats) -> Floats:
        """The logarithm of each row's estimate."""
        self._set(shift)
        return np.log([self._estimate(row) for _, row in self._each_row()])

    def slopes(self, shift: Floats) -> Floats:
        """Of `logs`, for each row and constant."""
        self._set(shift)
        ratios = np.ones((len(self.rows), len(self.keys)))
        columns = {key: column for column, key in enumerate(self.keys)}
        for index, row in self._each_row():
            seconds = self._estimate(row)
            for key in self._read & columns.keys():
                value = self._values[key]
                self._values[key] = value * (1 + _NUDGE)
                ratios[index, columns[key]] = self._estimate(row) / seconds
                self._values[key] = value
        return np.log(ratios) / np.log1p(_NUDGE)

    def _set(self, shift: Floats) -> None:
        self._values.update(zip(self.keys, (self.start * np.exp(shift)).tolist(), strict=True))

    def _estimate(self, row: Row) -> float:
        self._read.clear()
        own = row.instance.implementation.estimate(row.argument)  # a broken one must raise here
        return own or expected_seconds(row.instance, row.argument)[0]

    def _each_row(self) -> Iterator[tuple[int, Row]]:
        def on(constants: Constants, device: str) -> _Watched:
            if (path := str(constants.path)) not in self._tables:
                stored = json.loads(Path(path).read_bytes())
                values = {name: value for name, (value, _) in stored["defaults"].items()}
                if not self._defaults:
                    values |= stored["fitted"].get(self.rows[0].machine.model, {})
                self._values.update({(path, name): value for name, value in values.items()})
                self._tables[path] = _Watched(path, self._values, self._read)
            return self._tables[path]

        with mock.patch.object(Constants, "on", on):
            for machine, group in itertools.groupby(enumerate(self.rows), lambda r: r[1].machine):
                with _pretending(machine):
                    yield from group


def store(values: dict[Key, float], model: str | None) -> None:
    """For one model of processor or card, or else as the defaults."""
    for path in {path for path, _ in values}:
        stored = json.loads(Path(path).read_bytes())
        own = {name: float(f"{value:.3g}") for (at, name), value in values.items() if at == path}
        if model:
            stored["fitted"][model] = stored["fitted"].get(model, {}) | own
        else:
            for name, value in own.items():
                stored["defaults"][name][0] = value
        lines = (
            f"    {json.dumps(name)}: {json.dumps(v)}" for name, v in stored["defaults"].items()
        )
        fitted = json.dumps(stored["fitted"], indent=2).replace("\n", "\n  ")
        text = '{\n  "defaults": {\n' + ",\n".join(lines) + f'\n  }},\n  "fitted": {fitted}\n}}\n'
        Path(path).write_text(text, "utf-8")


class _Watched:
    def __init__(self, path: str, values: dict[Key, float], read: set[Key]) -> None:
        self._path, self._values, self._read = path, values, read

    def __getattr__(self, name: str) -> float:
        self._read.add(key := (self._path, name))
        return self._values[key]


class _Forgetful:
    def get(self, key: object) -> None: ...

    def put(self, *entry: object) -> None: ...


@contextlib.contextmanager
def _pretending(machine: Machine) -> Iterator[None]:
    """That this host is the one which was measured, to every module that asks."""
    answers: dict[str, Any] = {
        "installed_card": lambda device: None if device == "cpu" else machine.card,
        "device_model": lambda device: machine.model,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_family, "_estimates", _Forgetful()))
        stack.callback(host_targets.cache_clear)
        for name, module in list(sys.modules.items()):
            if name.endswith("ckreg_vendor._family"):  # or the fit would cancel its handicap
                stack.enter_context(mock.patch.dict(module.HANDICAP, cpu=(1, 0), cuda=(1, 0)))
                stack.enter_context(mock.patch.dict(module.HOST_SECONDS, cuda=0))
        for name, answer in answers.items():
            real = getattr(_cards, name)
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get(name) is real:
                    stack.enter_context(mock.patch.object(module, name, answer))
        host_targets.cache_clear()
        yield
