"""The file of times, in JSON Lines. Each run appends a `Machine`, then a `Record` a problem."""

from pathlib import Path
from typing import Any

import msgspec

import ckreg
from ckreg.memory._cards import Card


class Machine(msgspec.Struct, frozen=True):
    device: str
    model: str
    card: Card | None
    instances: tuple[str, ...]


class Record(msgspec.Struct, array_like=True):
    kind: str
    description: dict[str, Any]
    microseconds: dict[int, float]  # by the place of the id in the machine's `instances`

    def problem(self, registry: ckreg.Registry) -> ckreg.Problem:
        fields = dict(self.description)
        return registry.operations[fields.pop("operation")](**fields)


def append(path: Path, entry: Machine | Record) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")


def read(path: Path) -> list[tuple[Machine, Record]]:
    machine, records = None, []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.startswith(b"{"):
                machine = msgspec.json.decode(line, type=Machine)
            elif line.strip():
                if machine is None:
                    raise ValueError("times come before the line that names the machine")
                records.append((machine, msgspec.json.decode(line, type=Record)))
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{path}:{number}: {error}") from None
    return records
