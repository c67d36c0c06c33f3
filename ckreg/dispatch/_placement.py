"""Finds out whether a family's own rules look at where the tensors lie.

Most read only dtypes, sizes and strides. Their answers then hold for every later call of the same
shape, which need not ask again.
"""

import contextlib

import msgspec

from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Family
from ckreg.cores._family import NativeFamily, has_core_rules
from ckreg.memory._tensor import Tensor


class _Looked(BaseException):
    pass


def _look(tensor: Tensor) -> None:
    raise _Looked


class _Unplaced(Tensor, frozen=True, eq=False):
    pass


for _field in "address", "array", "holder", "seen":
    setattr(_Unplaced, _field, property(_look))


def unplaced(argument: Argument) -> Argument:
    """The same problem, on tensors that tell when their place is read."""
    inputs, outputs = (
        [_Unplaced(*msgspec.structs.astuple(tensor)) for tensor in tensors]
        for tensors in (argument.inputs, argument.outputs)
    )
    return argument.with_tensors(inputs, outputs)


def has_own_rules(family: Family) -> bool:
    """Whether its answers may turn on an address, or on the exact count of rows."""
    return not (family.rules_by_shape or has_core_rules(family))


def reads_addresses(family: Family, argument: Argument, stand_in: Argument) -> bool:
    """Beyond the 16-byte alignment that the tile cores read. `stand_in` is `unplaced(argument)`."""
    if not has_own_rules(family) or argument.features.difference(family.features):
        return False
    try:
        with contextlib.suppress(Exception):  # which is a refusal, wherever the tensors lie
            if isinstance(family, NativeFamily):
                family._share_lowering(argument, stand_in)
            if family.is_supported_argument(stand_in):
                family.estimate(stand_in)
    except _Looked:
        return True
    except SystemExit:
        pass
    return False
