"""Which instances compute an operation, asked without its sizes."""

import itertools
import json

import numpy as np
import pytest
from support import own_factory

import ckreg
from ckreg.checking._samples import samples
from ckreg.dispatch._first_stage import _is_thin
from ckreg.problems import BUILT_IN


def names(**keywords):
    return {each.id.rpartition("/")[2] for each in own_factory().instances(**keywords)}


def test_the_kind_and_the_target_alone():
    found = own_factory().instances(operation="Contraction", target="gfx1101")
    prefix = "wmma_contraction/gfx1100/"
    assert found == [each for each in own_factory().instances() if each.id.startswith(prefix)] != []


def test_dtypes_layouts_and_steps_rule_instances_out():
    hopper = {"operation": "grouped_gemm", "target": "sm_90a"}
    wide, integer = {"dmma-128x128"}, {"s8-alternate-192x128x128-c2"}
    every = names(**hopper) - wide - integer - {"complex"}
    fp8 = {name for name in every if name.startswith("fp8")}
    assert names(**hopper, dtype="float16", layout="RCR", epilogue=["add"]) == every - fp8
    assert names(**hopper, dtype="float16", a_format="fp8", epilogue=["add"]) == fp8 != set()
    assert names(**hopper, epilogue=["gelu"]) - wide == every - {"small-128x64x64"} != every
    assert names(**hopper, dtype=np.float32) == wide | {"skinny-32x64"}
    assert names(**hopper, dtype="complex64") == {"complex"} < names(**hopper, layout="RCR")
    assert names(**hopper, dtype="int8") == integer | {"staged"}
    assert names(**hopper, dtype={"a": "BF16", "b": "int8"}) == {"gather-128x128", "staged"}
    experts = {"operation": "grouped_gemm_fixed_nk", "target": "sm_90a"}
    assert names(**experts, layout="CRR", ragged="m") == {"gather-128x128", "staged"} | wide


def test_sizes_may_be_given_too():
    assert names(operation="grouped_gemm", m=0, target="cpu-generic") == {"packed-4x12", "complex"}


def test_a_spec_needs_no_sizes():
    assert "v3-stacks-32x64x16" in names(spec="dbea,ec->abcd", target="sm_90a")
    assert "v3-stacks-32x64x16" not in names(spec="...mk,kn", target="sm_90a")


def test_a_field_chooses_among_the_operations():
    found = own_factory().instances(epilogue=[("gated", "silu", "halves")], target="cpu-generic")
    assert [each.family for each in found] == ["wmma_fixed_nk"]
    found = own_factory().instances(layout="RCR", target="cpu-generic")
    assert {each.family for each in found} == {"xdl_grouped", "wmma_fixed_nk", "fused_moe"}


@pytest.mark.parametrize("schema", BUILT_IN)
def test_the_second_stage_finds_nothing_that_the_first_left_out(schema):
    for problem in itertools.islice(samples(schema, 7), 1, 20, 2):
        fields = {name: getattr(problem, name, None) for name in ("dtype", "layout", "epilogue")}
        first = own_factory().instances(operation=schema.operation.kind, target="sm_90a", **fields)
        assert _is_thin(problem.describe()) or {*own_factory().resolve(problem, "sm_90a")} <= {
            *first
        }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"operation": "gemm"}, "unknown operation 'gemm'"),
        ({"dtyp": "f16"}, "did you mean 'dtype'"),
        ({"operation": "contraction", "layout": "RCR"}, "unknown field 'layout'"),
        ({"dtype": "float17"}, "unknown dtype 'float17'"),
        ({"layout": "RCX", "target": "gfx942"}, "'RCX' is not allowed"),
        ({"epilogue": ["swish"]}, "'swish'; allowed"),
        ({"target": "sm_1"}, "unknown target"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        own_factory().instances(**keywords)


def test_a_description_without_sizes(cli, write):
    file = write("operation: grouped_gemm\ndtype: FP16\nepilogue: [gelu]\n")
    status, out, _ = cli("resolve", file, "--target", "sm_90a", "--json")
    asked = {"operation": "grouped_gemm", "dtype": "float16", "epilogue": ["gelu"]}
    expected = [each.id for each in own_factory().instances(**asked, target="sm_90a")]
    assert (status, [row["id"] for row in json.loads(out)]) == (0, expected)
    _, out, _ = cli("resolve", file, "--target", "sm_90a", "--explain")
    assert "last step\n  xdl_grouped/sm_90a/small-128x64x64" in out
    assert "xdl_grouped/cpu-generic/" in cli("resolve", file)[1]


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("resolve", "dtype: f16\nm: 4\nn: 4", "missing field k"),
        ("resolve", "dtype: f16\nlayuot: RCR", "line 3"),
        ("resolve", "dtype: f16\nlayout: RC", "line 3"),
        (
            "resolve --target cpu-avx512bf16",
            "dtype: f64",
            "no instance computes such a grouped_gemm",
        ),
        ("run", "dtype: f16", "missing field m"),
    ],
)
def test_mistakes_in_such_a_description(cli, write, command, text, message):
    status, _, err = cli(*command.split(), write(f"operation: grouped_gemm\n{text}\n"))
    assert status == 1
    assert message in err
