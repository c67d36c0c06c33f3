"""Remembers the one-call functions' launches, so that a repeated call only reads its addresses."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ckreg._errors import OutOfMemoryError
from ckreg._memo import Memo
from ckreg.contracts._argument import Argument
from ckreg.contracts._buckets import ROW_BITS, bucket
from ckreg.contracts._family import Instance
from ckreg.cores._family import NativeFamily
from ckreg.dispatch._factory import Factory, is_candidate
from ckreg.dispatch._launch import Launch
from ckreg.dispatch._placement import has_own_rules, reads_addresses, unplaced
from ckreg.dispatch._signature import LazyView, Signature, resolved
from ckreg.memory._libraries import is_torch

_REMEMBERED_TENSORS = 16_384  # each takes about a kilobyte
_WIDEST_ALIGNMENT = 4096  # that a plugin's own rules are expected to ask for


class Calls:
    """What a factory has launched, while its plugins and its tuning stay as they are. Calls share
    a launch only if the factory would choose alike for them."""

    def __init__(self, factory: Factory) -> None:
        self.factory, self.state = factory, factory._state()
        self._launches: Memo[Launch] = Memo(_REMEMBERED_TENSORS)
        self._with_own_rules: dict[str, list[Instance]] = {}
        for instance in factory.instances():
            if has_own_rules(family := instance.implementation):
                self._with_own_rules.setdefault(family.operation.kind, []).append(instance)

    def run(
        self,
        describe: Callable[..., Argument],
        operands: Sequence[Any],
        options: Sequence[Any],
        pinned: str | None,
    ) -> Any:
        """`operands` are for `describe`. They hold the arrays in the order of the Argument's
        inputs, and end with its outputs. `options` are its kind, and then all else that it and the
        choice depend on."""
        try:
            try:
                call = Signature(operands, options)
            except LazyView:
                operands = *resolved(operands[:-1]), operands[-1]
                call = Signature(operands, options)
            key: Hashable = tuple(call.facts), tuple(call.shapes)
            launch = self._launches.get(key)
            if launch and launch.placed:
                launch = self._launches.get(_with_alignments(key, call))
        except Exception:  # describing it says what is wrong
            call = None
        near = instance = None
        try:
            if call is None:
                instance = self.factory.select(argument := describe(*operands), pinned)
                return instance.launch(argument)
            if launch is None:
                near = self._launches.get(_but_for_rows(call))
                if launch := near and near.with_rows(call):
                    self._launches.put(key, launch, len(call.arrays) + 2)
            if launch and launch.is_safe(call):
                instance = launch.instance
                return launch(call)

            argument = describe(*operands)
            if launch and launch.instance.is_supported_argument(argument):
                instance = launch.instance
                launch.allow(call.addresses)
                return launch(call)
            if near and _serves(near.instance, argument):
                instance = near.instance
            else:
                instance = self.factory.select(argument, pinned)
            return self._first_run(instance, argument, call, key, pinned)
        except OutOfMemoryError as error:
            if pinned is not None or instance is None:
                raise
            reason = str(error)  # the error itself would keep a result alive, in its frames
        # This is not remembered, since the next call may find the memory free.
        return self.factory._with_less_memory(
            Instance.launch, describe(*operands), instance, reason
        )

    def _first_run(
        self,
        instance: Instance,
        argument: Argument,
        call: Signature,
        key: Hashable,
        pinned: str | None,
    ) -> Any:
        if not _is_repeatable(argument, call):
            return instance.launch(argument)
        placed = self._reading_addresses(argument)
        if pinned is None and _allocates_surely(argument):
            launch = Launch(instance, argument, placed)
            result = launch(call)
        else:  # ask the instance, and allocate before any table is built
            result = instance.launch(argument)
            launch = Launch(instance, argument, placed)
        launch.allow(call.addresses)
        for each in [key, _with_alignments(key, call)] if placed else [key]:
            self._launches.put(each, launch, len(argument.inputs) + len(argument.outputs) + 1)
        if argument._takes_other_rows() and argument.kind not in self._with_own_rules:
            self._launches.put(_but_for_rows(call), launch)
        return result

    def _reading_addresses(self, argument: Argument) -> list[Instance]:
        """The instances whose answers may differ for the same call on other arrays."""
        own = self._with_own_rules.get(argument.kind, ())
        if not (own := [each for each in own if is_candidate(each, argument)]):
            return []
        stand_in = unplaced(argument)
        return [each for each in own if reads_addresses(each.implementation, argument, stand_in)]


def _serves(instance: Instance, argument: Argument) -> bool:
    """Whether a Python family that was chosen for a near count of rows takes this one too."""
    in_python = not isinstance(instance.implementation, NativeFamily)
    return in_python and argument._takes_other_rows() and instance.implementation.rules_by_shape


def _with_alignments(key: Hashable, call: Signature) -> Hashable:
    return key, *(min(at & -at, _WIDEST_ALIGNMENT) for at in call.addresses)


def _is_repeatable(argument: Argument, call: Signature) -> bool:
    given = [*argument.inputs, *(t for t in argument.outputs if t.array is not None)]
    return (
        any(t.size for t in argument.outputs)
        and len(given) == len(call.arrays)
        and all(t.array is x and not t.staged for t, x in zip(given, call.arrays, strict=True))
    )


def _allocates_surely(argument: Argument) -> bool:
    """Other libraries may give another dtype, and the tables of a huge result take minutes."""
    like = argument.inputs[0].array
    small = sum(tensor.size for tensor in argument.outputs) < 2**28
    return small and (is_torch(like) or isinstance(like, np.ndarray))


def _but_for_rows(call: Signature) -> Hashable:
    """The call with a near count of rows in every matrix that has as many as the first."""
    if not call.shapes or len(call.shapes[0]) != 2:
        return None
    rows = call.shapes[0][0]
    shapes = [(None, s[1]) if len(s) == 2 and s[0] == rows else s for s in call.shapes]
    return tuple(call.facts), tuple(shapes), bucket(rows, ROW_BITS)
