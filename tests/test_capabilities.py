"""What the tile cores declare, and the codes by which Python names it to compiled kernels."""

import dataclasses
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest
from support import factory

import ckreg
from ckreg.contracts._elementwise import Step
from ckreg.cores import Gemm, NativeFamily
from ckreg.cores._codes import DTYPES, GATES, OPS
from ckreg.cores.cuda._params import Panels, Small, Stacks
from ckreg.memory._dtypes import COMPLEX
from ckreg.problems import GroupedGemmProblem

ADD, MULTIPLY, SOFTSIGN = Step("add"), Step("multiply"), Step("softsign")
GATE_WORD, HEADER_WORDS = 17, 19


def lowered(dtypes=("float16",) * 3, epilogue=(), **changes):
    """An aligned product of 128 cubed, whose further tensors are rows along N."""
    a, b, row, e = (0, 128, 0, 1), (0, 0, 128, 1), (0, 0, 1, 0), (0, 128, 1, 0)
    members = 1 + len(changes.get("a_steps", ()))
    strides = [*[a] * members, b, *[row] * (len(dtypes) - members - 2), e]
    gemm = Gemm(
        tensors=tuple(ckreg.Tensor("x", dtype, (128, 128), (128, 1)) for dtype in dtypes),
        slots=np.arange(len(dtypes))[None],
        ranks=(1, 1, 1, 1),
        extents=np.array([[1, 128, 128, 128]]),
        strides=np.array([strides]),
        epilogue=epilogue,
        k_batch=1,
    )
    return dataclasses.replace(gemm, **changes)


@pytest.fixture(scope="module")
def cores():
    """The parameters of every row of every target."""
    families = [instance.implementation for instance in factory().instances()]
    rows = {family.params for family in families if isinstance(family, NativeFamily)}
    tags = {row.__struct_config__.tag for row in rows}
    assert tags >= {"packed", "stream", "gather", "tma", "panels", "stacks", "small", "triton"}
    return rows


def in_each_place(a, b, dtype=None, step=None):
    """Problems that would be plain but for one dtype or step."""
    e = result_of(a)
    if dtype:
        yield lowered((dtype, dtype, e))
        yield lowered((a, dtype, e))
        yield lowered((a, b, dtype))
        yield lowered((a, b, dtype, e), (ADD,))
    if step:
        yield lowered((a, b, e), (step,))
        yield lowered((a, b, e), (step, Step("relu")))
        yield lowered((a, b, e), (step,), gate="halves")


def result_of(a):
    return "float32" if a == "int8" else a


def only_quantized(cores):
    return {core for core in cores if getattr(core, "b_type", None) in ("quantized", "fp8")}


def plain_pair(core):
    if core.__struct_config__.tag == "tma_s8":
        return "int8", "int8"
    if core.__struct_config__.tag.startswith("complex"):
        return "complex64", "complex64"
    if core.__struct_config__.tag == "dmma":
        return "float32", "float32"
    return "bfloat16", "int8" if getattr(core, "b_type", None) == "int8" else "bfloat16"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("float8_e5m2", {"dtype": "float8_e5m2"}),
        ("int64", {"dtype": "int64"}),
        ("softsign", {"step": SOFTSIGN}),
    ],
)
def test_every_core_names_what_it_does_not_list(cores, name, change):
    for core in cores - only_quantized(cores):
        for gemm in in_each_place(*plain_pair(core), **change):
            assert name in core.refusal(gemm), core


def test_every_core_refuses_an_unlisted_member_combination_or_gate(cores):
    for core in cores - only_quantized(cores):
        a, b = plain_pair(core)
        e = result_of(a)
        for gemm, words in [
            (lowered((a, "int64", b, e), a_steps=(ADD,)), ("a must be one", "member of a")),
            (lowered((a, b, "int64", e), b_steps=(MULTIPLY,)), ("b must be one", "member of b")),
            (lowered((a, b, a, e), b_steps=(SOFTSIGN,)), ("b must be one", "it is softsign")),
            (lowered((a, b, e), gate="thirds"), ("it is thirds",)),
        ]:
            assert any(each in core.refusal(gemm) for each in words), core


def test_so_do_the_cores_for_quantized_operands(cores):
    family = factory().instance("xdl_grouped/sm_90a/gather-128x128").implementation
    assert only_quantized(cores)
    for core in only_quantized(cores):
        formats = {"format": "fp8", "a_format": "fp8" if core.b_type == "fp8" else None}
        problem = GroupedGemmProblem(dtype="bfloat16", m=128, n=128, k=128, **formats)
        gemm = family.gemm(problem.describe("cuda"))
        *operands, e = gemm.tensors
        assert not core.refusal(gemm)
        assert "must be quantized" in core.refusal(lowered(("bfloat16",) * 3))
        for name, change in [
            ("softsign", {"epilogue": (SOFTSIGN,)}),
            ("thirds", {"gate": "thirds"}),
            ("int64", {"tensors": (*operands, ckreg.Tensor("e", "int64", e.shape, e.strides))}),
        ]:
            assert name in core.refusal(dataclasses.replace(gemm, **change)), core


def test_an_int32_result_takes_no_smooth_activation(cores):
    taking = [core for core in cores if not core.refusal(lowered(("int8", "int8", "int32")))]
    assert taking
    for core in taking:
        assert "it is silu" in core.refusal(lowered(("int8", "int8", "int32"), (Step("silu"),)))


@pytest.mark.parametrize(
    ("kinds", "change", "reason"),
    [
        ((Panels, Stacks, Small), {"ragged": True}, "rows that no offsets cut"),
        ((Panels, Stacks, Small), {"ragged_k": True}, "a K that no offsets cut"),
        ((Panels, Stacks, Small), {"family_slots": (0,)}, "tiles that no tensor places"),
        ((Panels, Stacks, Small), {"k_batch": 2}, "k_batch must be 1"),
        ((Panels, Stacks), {"extents": np.array([[1, 128, 128, 128]] * 2)}, "one group"),
        ((Small,), {"extents": np.array([[2, 128, 128, 128]])}, "no batch"),
        ((Small,), {"ranks": (1, 2, 1, 1)}, "plain matrices"),
    ],
)
def test_a_core_refuses_a_layout_that_it_does_not_list(cores, kinds, change, reason):
    for core in cores:
        if isinstance(core, kinds):
            assert reason in core.refusal(lowered(**change))


def test_only_listed_steps_fold():
    assert lowered(epilogue=(Step("scale"), Step("silu"))).folds
    assert not lowered(epilogue=(SOFTSIGN,)).folds


@pytest.mark.parametrize(
    ("gemm", "message"),
    [
        (lowered(("float8_e5m2",) * 3), "the dtype float8_e5m2"),
        (lowered(epilogue=(SOFTSIGN,)), "the step softsign"),
        (lowered(gate="thirds"), "the gate thirds"),
    ],
)
def test_a_name_with_no_code_is_not_encoded(gemm, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        gemm.encode()


def test_the_codes_are_those_that_built_plugins_hold():
    for table, names in [
        (DTYPES, ["float16", "bfloat16", "float32", "float64", "int8", "int32", "int64", *COMPLEX]),
        (OPS, ["add", "multiply", "bilinear", "scale", "relu", "silu", "gelu", "fast_gelu"]),
        (GATES, [None, "halves", "interleaved"]),
    ]:
        assert [table[name].code for name in names] == [*range(len(names))]
        assert len({row.code for row in table.values()}) == len(table)
    steps = {op: row for op, row in OPS.items() if row.kind != "format"}
    assert all(row.reads_tensor == Step(op).reads_tensor for op, row in steps.items())
    assert all(row.size == ckreg.Tensor("x", name, (), ()).itemsize for name, row in DTYPES.items())


def test_the_header_is_what_the_tables_give():
    script = runpy.run_path(str(Path(__file__).parents[1] / "native/write_codes.py"))
    assert script["HEADER"].read_text("utf-8") == script["header"]()


@pytest.mark.small
@pytest.mark.parametrize(
    ("word", "code", "message"),
    [
        (GATE_WORD, 3, "no gate of code 3"),
        (HEADER_WORDS, 99, "no dtype of code 99"),
        (HEADER_WORDS + 3, -1, "no dtype of code -1"),
        (HEADER_WORDS + 4, 99, "no step of code 99"),
        (HEADER_WORDS + 7, 99, "no step of code 99"),
        (HEADER_WORDS, DTYPES["int32"].code, "no A of dtype code 5"),
        (HEADER_WORDS, DTYPES["int8"].code, "no input of dtype code 2"),
        (HEADER_WORDS + 2, DTYPES["int64"].code, "no input of dtype code 6"),
        (HEADER_WORDS + 3, DTYPES["int32"].code, "no result of dtype code 5"),
        (HEADER_WORDS + 4, OPS["relu"].code, "take no step of code 4"),
    ],
)
def test_a_kernel_is_not_made_for_a_code_that_it_has_no_branch_for(word, code, message):
    rows = (each.implementation for each in factory().instances() if each.family == "xdl_grouped")
    family = next(row for row in rows if row.target.name == "cpu-generic")
    encoded = bytearray(lowered(("float32",) * 4, (Step("relu"),), b_steps=(MULTIPLY,)).encode())
    family.kernels.Kernel(family._index, bytes(encoded), 4)
    struct.pack_into("=q", encoded, 8 * word, code)
    with pytest.raises(ValueError, match=message):
        family.kernels.Kernel(family._index, bytes(encoded), 4)
