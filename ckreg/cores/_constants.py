"""The numbers of a cost model that measurements decide. docs/cost-models.md says how."""

from pathlib import Path
from types import SimpleNamespace

import msgspec

from ckreg.memory._cards import device_model, installed_card


class Constants:
    """A JSON file. Its `defaults` give each name a positive value and a meaning, and its `fitted`
    give other values for a model of processor or card."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_device: dict[str, SimpleNamespace] = {}

    def on(self, device: str) -> SimpleNamespace:
        """The values as attributes. A fit varies them, so keep nothing that is made from them."""
        if device not in self._by_device:
            stored = msgspec.json.decode(self.path.read_bytes())
            values = {name: value for name, (value, _) in stored["defaults"].items()}
            if stored["fitted"] and (device == "cpu" or installed_card(device)):
                values |= stored["fitted"].get(device_model(device), {})
            self._by_device[device] = SimpleNamespace(**values)
        return self._by_device[device]
