"""The Triton core's own cases, small enough for the interpreter, which is too slow for most of
the families' tests. They need the plugin stand_ins.py, and test_amd_kernels.py runs them."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, assert_right, bfloat16, factory, on, supporting, whole, wide

import ckreg
from ckreg import Storage
from ckreg.checking._samples import samples
from ckreg.cores import _gemm
from ckreg.cores.triton import _launch, _variant
from ckreg.problems import ContractionProblem as Contraction
from ckreg.problems import Dtypes, Operand, Quantization
from ckreg.problems import ExpertLayerProblem as Layer
from ckreg.problems import GroupedGemmFixedNKProblem as FixedNK
from ckreg.problems import GroupedGemmProblem as Grouped

INT8 = {"dtype": Dtypes("bfloat16", "int8"), "b_op": "multiply"}
FUSED = {"epilogue": ["add", "fast_gelu"]}
WITH_ZEROS = Quantization("int4", (1, 32), zeros=True)

# Each has a whole tile and a part of one along M, N and K, for the largest tile.
ALIGNED = {
    "grouped": Grouped(dtype="float16", layout="RCR", m=[260, 0, 3], n=[136, 8, 8], k=72, **FUSED),
    "grouped_split": Grouped(
        dtype="bfloat16", layout="CRC", m=[24, 8], n=16, k=[136, 0], k_batch=3
    ),
    "experts": FixedNK(**INT8, m=[130, 0, 3], n=144, k=72, b_extra=["gn"], unused_rows=2, **FUSED),
    "experts_split": FixedNK(
        dtype="float16", layout="RCR", m=[1, 18], n=8, k=136, k_batch=2, unused_rows=1, **FUSED
    ),
    "gated_halves": FixedNK(
        **INT8, m=[18, 3], n=160, k=8, b_extra=["gn"], epilogue=["add", ["gated", "silu", "halves"]]
    ),
    "gated_interleaved": FixedNK(
        dtype="float16",
        layout="RCR",
        m=[3],
        n=144,
        k=72,
        k_batch=2,
        unused_rows=1,
        epilogue=[["gated", "gelu", "interleaved"]],
    ),
    "ragged_k": FixedNK(
        dtype="bfloat16", layout="CRR", ragged="k", m=24, n=8, k=[3, 0, 70], unused_rows=2, **FUSED
    ),
    "contraction": Contraction(
        dtype="bfloat16",
        spec="gabk,gcdk->gacbd",
        sizes={"g": 2, "a": 2, "b": 68, "c": 2, "d": 8, "k": 72},
        epilogue=["add"],
    ),
    "contraction_split": Contraction(
        dtype="float16",
        spec="gjmk,jgnk->gmn",
        sizes={"g": 2, "j": 3, "m": 5, "n": 136, "k": 24},
        k_batch=2,
    ),
    "layer": Layer(
        dtype=Dtypes("bfloat16", "int8"),
        tokens=140,
        hidden=144,
        intermediate=80,
        experts=3,
        top_k=2,
        biases=["up", "down"],
        layout="RCR",
        routing="skewed",
    ),
    "fp8_by_fp8": Grouped(
        dtype="bfloat16", format="fp8", a_format=Quantization("fp8", (1, 128)), m=3, n=136, k=144
    ),
    "int4_split": FixedNK(dtype="float16", format=WITH_ZEROS, m=[3, 0], n=8, k=96, k_batch=2),
    "mxfp4_layer": Layer(
        dtype="bfloat16", format="mxfp4", tokens=2, hidden=96, intermediate=32, experts=1, top_k=1
    ),
}
ODD = {
    "layer_of_many_choices": Layer(
        dtype="float32",
        tokens=350,
        hidden=3,
        intermediate=5,
        experts=2,
        top_k=3,
        activation=["gated", "silu", "interleaved", "clamp", 0.5, "alpha", 1.702, "shift", 1],
        routing="stray",
    ),
    "layer_of_long_rows": Layer(
        dtype="float64",
        tokens=2,
        hidden=260,
        intermediate=259,
        experts=9,
        top_k=1,
        activation=["gated", "silu", "halves", "softcap", 0.7, 25, "clamp_after", 0.3],
    ),
    "any_strides": Grouped(
        dtype="float32",
        m=[7, 3],
        n=5,
        k=19,
        epilogue=["multiply", ["bilinear", 0.1, -2], "add"],
        ds=["m", Operand("nm", "float64"), Operand("", "int8")],
        storage={"a": Storage(flip=(0, 1)), "b": Storage(broadcast=(1,)), "e": Storage(step=2)},
    ),
    "integers": Grouped(dtype="int8", m=9, n=7, k=40, epilogue=["add", ["scale", -3], "relu"]),
    "in_place": Grouped(
        dtype="float32", m=9, n=7, k=40, epilogue=["add"], in_place=True, k_batch=9
    ),
    "ten_rows_of_tiles": Grouped(dtype="float32", m=590, n=65, k=1),
    "members": FixedNK(
        dtype="float16",
        layout="CRC",
        m=[5, 2],
        n=9,
        k=35,
        a_extra=[Operand("km", "float32"), "m"],
        a_op=["add_scale", 0.5, 2, -1],
        b_extra=["gn"],
        b_op="add",
        offsets_dtype="int64",
    ),
    "scales_along_k": FixedNK(**INT8, m=[2, 3], n=16, k=48, b_extra=["gk"], offsets_on="host"),
    "many_experts": FixedNK(dtype="float32", m=[0] * 63 + [2, 1] + [0] * 62 + [3], n=2, k=2),
    "gated_odd_halves": FixedNK(
        dtype="float32", m=[2, 3], n=70, k=5, epilogue=["add", ["gated", "relu", "halves"]]
    ),
    "many_sums": FixedNK(
        dtype="float32", ragged="k", m=2, n=3, k=[1] + [0] * 62 + [2, 40], k_batch=2
    ),
    "fp8_halves_within_a_block": FixedNK(
        dtype="float16",
        format="fp8",
        m=[0, 2],
        n=140,
        k=131,
        epilogue=[["gated", "relu", "halves"]],
    ),
    "int8_rows_of_each_depth": Grouped(
        dtype="float32", format="int8", a_format="int8", m=[2, 3], n=5, k=[3, 40]
    ),
    "four_bits_of_any_strides": Grouped(
        dtype="float16",
        format="mxfp4",
        a_format=WITH_ZEROS,
        layout="CRC",
        m=3,
        n=5,
        k=70,
        storage={"a_zeros": Storage(flip=(1,)), "b": Storage(step=3), "b_scale": Storage(step=2)},
    ),
    "layer_with_zeros": Layer(
        dtype="float32", format=WITH_ZEROS, tokens=3, hidden=34, intermediate=6, experts=2, top_k=1
    ),
    "many_indices": Contraction(
        dtype="float64",
        spec="gaebhf,hdfgce->abhcgd",
        sizes={"a": 3, "b": 4, "c": 2, "d": 5, "e": 3, "f": 7, "g": 2, "h": 2},
        epilogue=["add"],
    ),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_every_configuration(name):
    problem = ALIGNED[name]
    family = [i for i in factory().instances() if i.implementation.operation is problem.operation]
    assert set(supporting(problem.bind())) == set(family)
    assert_right(problem, "cpu", repeat=False)


@pytest.mark.parametrize("name", ODD)
def test_the_catch_all(device, name):
    assert_right(ODD[name], device, repeat=False)


@pytest.mark.parametrize("schema", [Grouped, FixedNK, Contraction, Layer])
def test_random_problems(schema):
    def is_small(argument):
        return 0 < argument.flops < 2**19 and argument.k_batch < 4

    small = (problem for problem in samples(schema, 0) if is_small(problem.describe()))
    for problem in itertools.islice(small, 20):
        assert_right(problem, "cpu", repeat=False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("step", ["relu", "silu", "gelu", "fast_gelu"])
def test_activations(step, dtype):
    assert_right(Grouped(dtype=dtype, m=8, n=8, k=8, epilogue=[["scale", 3.3], step]), "cpu")


@pytest.mark.parametrize("name", ["in_place", "members", "gated_odd_halves", "many_indices"])
def test_the_paths_of_huge_problems(monkeypatch, device, name):
    monkeypatch.setattr(_variant, "_NARROW", 0)
    monkeypatch.setattr(_launch, "_TILES_AT_ONCE", 3)
    assert_right(ODD[name], device, repeat=False)


def test_a_layer_with_more_blocks_than_workgroups(monkeypatch, device):
    family = type(supporting(ODD["layer_of_long_rows"].bind(device))[0].implementation)
    monkeypatch.setattr(f"{family.kernels.__package__}._triton._MOST_WORKGROUPS", 1)
    assert_right(ODD["layer_of_long_rows"], device, repeat=False)


@pytest.mark.parametrize(("dtype", "ulp"), [(np.float16, 2**-10), (bfloat16, 2**-7)])
def test_float64_is_rounded_once(device, dtype, ulp):
    near_ties = np.array([[1 + ulp / 2 + 2**-40], [-1 - 3 * ulp / 2 + 2**-40], [1e300], [0]])
    (e,) = ckreg.grouped_gemm(
        [on(device, near_ties)], [on(device, np.ones((1, 1)))], out_dtype=dtype
    )
    assert_equal(e, [[1 + ulp], [-1 - ulp], [np.inf], [0]])


@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp4", "int4"])
def test_every_code_means_what_dequantize_says(device, format):
    """Each is alone in its sum, or with zeros, since a NaN would hide its neighbours."""
    codes = np.arange(256, dtype=np.uint8)[:, None]
    others = [np.full((256, 1), 0.3, np.float32), *[codes[::-1].copy()] * (format == "int4")]
    if format == "mxfp4":
        others = [np.roll(codes, 7)]
    members = codes.view(np.int8) if format == "int8" else codes, *others
    expected = ckreg.Quantized(format, *members).dequantize()
    weights = ckreg.Quantized(format, *(on(device, member) for member in members))
    identity = np.eye(expected.shape[1], dtype=np.float32)
    (e,) = ckreg.grouped_gemm([on(device, identity)], [weights.mT])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(e), (identity[:, None] * expected).sum(axis=2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grouped", "experts", "contraction", "layer"])
def test_the_check_before_the_first_launch_passes(monkeypatch, tmp_path, name):
    monkeypatch.setenv("CKREG_CACHE_DIR", str(tmp_path))
    argument = ALIGNED[name].bind("cuda")
    dataclasses.replace(supporting(argument)[0], run_on_hardware=False).launch(argument)
    assert [record.read_text() for record in tmp_path.glob("first-launch/*")] == [""]


def test_a_plan_reads_and_checks_host_offsets_at_each_launch():
    a, b, offsets = whole((4, 3)), whole((2, 3, 3)), np.array([2, 9, 4], np.int32)[::2]
    plan = factory().plan(ckreg.GroupedGemmFixedNK(a, b, offsets))
    offsets[0] = 0
    assert_equal(plan(), wide(a) @ wide(b[1]))
    offsets[1] = 5
    with pytest.raises(ckreg.ArgumentError, match=r"offsets\[1\] is 5; allowed: 0 .* to 4"):
        plan()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
class TestOffsetsOnTheDevice:
    INVALID = [5, 3, 8], [-1, 4, 8], [2, 4, 9], [2**31 - 1, -(2**31), 3], [*[1] * 69, 0]

    def run(self, a, b, ends, dtype, **options):
        offsets = np.zeros(2 * len(ends), dtype)[::2]
        argument = ckreg.GroupedGemmFixedNK(a, b, offsets, **options).allocated()
        instance = supporting(argument)[0]
        # The interpreter's device is the host, so the kernel can be given their address.
        vars(instance.implementation.gemm(argument))["family_words"] = offsets.itemsize, 2, False
        plan = instance.plan(argument)
        offsets[...] = ends
        return plan()

    def test_valid(self, dtype):
        a, b = wide(whole((8, 3))), wide(whole((3, 3, 3)))
        assert_equal(self.run(a, b, [3, 3, 7], dtype), [*a[:3] @ b[0], *a[3:7] @ b[2], [0] * 3])
        sums = [a[:3].T @ a[:3], np.zeros((3, 3)), a[3:7].T @ a[3:7]]
        assert_equal(self.run(a.T, a, [3, 3, 7], dtype), sums)

    @pytest.mark.parametrize("ends", INVALID)
    def test_invalid_along_m(self, ends, dtype):
        a, b, frame = whole((8, 3)), whole((len(ends), 3, 3)), np.zeros((72, 3), np.float16)
        self.run(a, b, ends, dtype, out=frame[32:40], k_batch=1 + (dtype == np.int64))
        assert np.isnan(frame[32:40]).all()
        assert not np.delete(frame, np.s_[32:40], axis=0).any()

    def test_invalid_along_k(self, dtype):
        assert np.isnan(self.run(whole((3, 8)), whole((8, 3)), [5, 3, 8], dtype)).all()

    def test_invalid_with_integers(self, dtype):
        e = self.run(whole((8, 3), np.int8), whole((3, 3, 3), np.int8), [5, 3, 8], dtype)
        assert (e == -(2**31)).all()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("k_batch", [1, 2])
def test_subnormal_values_count_where_the_matrix_instructions_flush(monkeypatch, dtype, k_batch):
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, limits = InterpreterBuilder.create_dot, ml_dtypes.finfo(dtype)

    def flushed(x):
        if x.data.itemsize != 2:
            return x
        normal = abs(x.data.view(dtype)) >= limits.smallest_normal
        return TensorHandle(np.where(normal, x.data, np.zeros_like(x.data)), x.dtype)

    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, flushed(a), flushed(b), *rest),
    )
    small = (wide(whole((8, 136))) * float(limits.smallest_subnormal)).astype(dtype)
    large = (whole((136, 8)) * 1024).astype(dtype)
    for a, b in (small, large), (large.T, small.T):
        argument = ckreg.GroupedGemm([a], [b], out_dtype="float32", k_batch=k_batch)
        (instance,) = (each for each in supporting(argument) if each.target.name == "gfx90a")
        for params in {each.params for each in supporting(argument)}:  # its larger tiles too
            family = type(instance.implementation)(instance.target, params)
            moved = dataclasses.replace(instance, implementation=family)
            assert_equal(moved.launch(argument)[0], wide(a) @ wide(b))


def test_only_an_integer_result_wraps(monkeypatch, device):
    monkeypatch.setattr(_gemm, "EXACT_DEPTH", 32)  # the interpreter is too slow for the real one
    a, d = np.full((2, 64), -128, np.int8), np.full(1, 2**31 - 1, np.int32)
    options = {"ds": [[on(device, d)]], "epilogue": ["add"]}
    for k, dtype in itertools.product([32, 64], ["float64", "int32"]):
        x = on(device, a[:, :k])
        (e,) = ckreg.grouped_gemm([x], [x.T], out_dtype=dtype, **options)
        assert_equal(e, np.full((2, 2), k * 2**14 + 2**31 - 1).astype(dtype))
