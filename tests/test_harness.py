"""The guarded, poisoned buffers that checking and tuning share."""

import ml_dtypes
import numpy as np
import pytest

import ckreg
from ckreg.checking._harness import Harness
from ckreg.checking._verify import Expected
from ckreg.contracts._arrays import poison


class Transpose(ckreg.Argument):
    kind = "transpose"

    def __init__(self, x, y):
        super().__init__([ckreg.view("x", x)], [ckreg.view("y", y)], in_place=[(0, 0)])

    def reference(self):
        return [self.inputs[0].numpy().T]


@pytest.fixture(params=["numpy", "torch"])
def memory(request, device):
    """Two int8 arrays of 9 x 9, for views of them to be the tensors."""
    arrays = [np.arange(81, dtype=np.int8).reshape(9, 9).copy() for _ in range(2)]
    if request.param == "numpy":
        return arrays
    return [request.getfixturevalue("torch").tensor(array, device=device) for array in arrays]


@pytest.mark.parametrize(
    "name", ["float16", "float64", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
)
def test_poison_is_nan_wherever_there_is_one(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    assert np.isnan(np.full(dtype.itemsize, poison(dtype), np.uint8).view(dtype)).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, ml_dtypes.int4, ml_dtypes.float4_e2m1fn])
def test_other_poison_is_not_zero(dtype):
    dtype = np.dtype(dtype)
    assert np.full(dtype.itemsize, poison(dtype), np.uint8).view(dtype).astype(float).all()


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(
    ("which", "place", "rule"),
    [
        (1, (2, 3), None),
        (1, (2, 2), "wrote outside"),  # a gap between its elements
        (1, (8, 8), "wrote outside"),
        (0, (2, 2), "wrote an input"),
        (0, (0, 0), "wrote an input"),
    ],
)
def test_a_write_to_anything_but_an_output_is_seen(memory, copies, which, place, rule):
    x, y = memory[0][2:5, 2:4], memory[1][2:4, 1:7:2]
    harness = Harness(Transpose(x, y), copies=copies)

    def launch():
        y[...] = x.T
        memory[which][place] = -7

    (written,) = harness.run(launch)
    assert written[1].tolist() == [21, 30, 39]
    assert getattr(harness.stray_write(), "rule", None) == rule
    if copies:
        assert harness.stray_write() is None


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("place", [(2, 8), (5, 0)])
def test_a_write_next_to_a_packed_output_is_seen(memory, copies, place):
    harness = Harness(Transpose(memory[0][:, :2], memory[1][3:5]), copies=copies)
    memory[1][3:5] = 0
    assert harness.stray_write() is None
    memory[1][place] = 0
    assert harness.stray_write().message.endswith("outside the elements of y")


def test_a_result_that_looks_like_poison_is_not_taken_for_unwritten(memory):
    x, y = memory
    x[3, 4] = np.uint8(poison(np.dtype(np.int8))).view(np.int8).item()
    harness = Harness(Transpose(x, y), copies=False)

    def rows(count):
        y[:count] = x.T[:count]

    harness.run(lambda: rows(9))
    assert harness.unwritten(lambda: rows(9)) is None
    harness.run(lambda: rows(8))
    assert harness.unwritten(lambda: rows(8)).message == "left elements of y unwritten"


def test_an_output_that_is_an_input_gets_its_values_back():
    x = np.arange(4, dtype=np.int32).reshape(2, 2)
    expected, harness = Expected(Transpose(x, x)), Harness(Transpose(x, x), copies=False)
    for _ in range(2):
        assert expected.mistake(harness.run(lambda: np.copyto(x, x.T))) is None
