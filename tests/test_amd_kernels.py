"""What can be proved of the AMD instances without a card: they compile, and they compute."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from support import ROOT, own_factory

from ckreg.contracts._targets import AMD_CARDS

# Every instance accepts these. Between them they have both 16-bit types and each kind of load.
PROBLEMS = {
    "xdl_grouped": """
        operation: grouped_gemm
        dtype: float16
        layout: RCR
        m: [167, 183]
        n: 768
        k: 544
    """,
    "wmma_fixed_nk": """
        operation: grouped_gemm_fixed_nk
        dtype: {a: bfloat16, b: int8}
        layout: RCR
        m: [39, 0, 51]
        n: 1024
        k: 512
        b_extra: [gn]
        b_op: multiply
        epilogue: [add, fast_gelu]
    """,
    "fused_moe": """
        operation: expert_layer
        dtype: bfloat16
        layout: RCR
        tokens: 40
        hidden: 512
        intermediate: 256
        experts: 8
        top_k: 2
        activation: [gated, silu, interleaved, clamp, 7, softcap, 4, 25]
    """,
    "wmma_contraction": """
        operation: contraction
        dtype: float16
        spec: gabk,gkcd->gacbd
        sizes: {g: 2, a: 4, b: 128, c: 8, d: 32, k: 256}
        epilogue: [add]
    """,
}
PLACES = [(family, target) for family in PROBLEMS for target in AMD_CARDS]
# A kernel takes a second to compile, so each target has one format.
QUANTIZED = {
    "gfx90a": "format: mxfp4",
    "gfx942": "format: fp8",
    "gfx950": "format: int8, a_format: int8",
    "gfx1100": "format: fp8, a_format: {name: fp8, block: [1, 128]}",
    "gfx1201": "format: {name: int4, block: [1, 32], zeros: true}",
}
# From AMD's instruction set manuals, and not from the table under test.
INSTRUCTIONS = {"gfx9": "v_mfma_f32_", "gfx1": "v_wmma_f32_16x16x16_"}
LDS_BYTES = dict.fromkeys(AMD_CARDS, 64 * 1024) | {"gfx950": 160 * 1024}


@pytest.fixture(autouse=True)
def _triton():
    if not os.environ.get("CKREG_REQUIRE_TRITON") and not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")


@pytest.fixture(autouse=True, scope="module")
def _empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def test_every_amd_instance_is_among_those_compiled():
    on_amd = [each for each in own_factory().instances() if each.target.name in AMD_CARDS]
    assert {(each.family, each.target.name) for each in on_amd} == set(PLACES)


@pytest.mark.parametrize(("family", "target"), PLACES)
def test_matrix_instructions_without_spills_and_within_the_lds(cli, write, family, target):
    assert_compiles_well(cli, write, family, target, PROBLEMS[family])


@pytest.mark.parametrize("target", AMD_CARDS)
def test_the_same_of_quantized_operands(cli, write, target):
    sizes = "operation: grouped_gemm, dtype: bfloat16, m: [167, 183], n: 768, k: 544"
    assert_compiles_well(cli, write, "xdl_grouped", target, f"{{{sizes}, {QUANTIZED[target]}}}")


def assert_compiles_well(cli, write, family, target, problem):
    status, out, err = cli("compile", write(problem), "--target", target, "--json")
    assert status == 0, err
    reports = json.loads(out)
    listed = [
        each.id for each in own_factory().instances() if each.id.startswith(f"{family}/{target}/")
    ]
    assert sorted(report["id"] for report in reports) == sorted(listed)
    half = "bf16" if "bfloat16" in problem else "(?<!b)f16"
    if target == "gfx90a" and half != "bf16":  # its float16 instructions flush subnormal values
        half = "f32$"
    for report in reports:
        assert re.match(rf"{INSTRUCTIONS[target[:4]]}\w*{half}", report["instruction"]), report
        assert report["spills"] == 0, report
        assert 0 < report["registers"] <= (512 if target.startswith("gfx9") else 256), report
        assert 0 < report["lds_bytes"] <= report["lds_limit"] == LDS_BYTES[target], report


def test_the_report_shows_a_problem_that_has_no_matrix_instruction(cli, write):
    file = write("{operation: contraction, dtype: f64, spec: 'mk,kn', sizes: {m: 8, n: 8, k: 8}}")
    status, out, _ = cli("compile", file, "--target", "gfx1101:xnack-")
    heading, row = out.splitlines()
    assert status == 0
    assert re.split(r"  +", heading)[1:] == [
        "matrix instruction",
        "registers",
        "spills",
        "LDS bytes",
    ]
    assert row.split()[:2] == ["wmma_contraction/gfx1100/v1-any-64x64x32", "none"]


def test_too_much_lds_is_an_error(cli, write, monkeypatch):
    monkeypatch.setitem(AMD_CARDS, "gfx942", AMD_CARDS["gfx942"]._replace(lds_bytes=64))
    file = write("{operation: grouped_gemm, dtype: f32, m: 8, n: 8, k: 8, k_batch: 2}")
    status, _, err = cli("compile", file, "--target", "gfx942")
    assert status == 1
    assert re.search(r"any-64x64x32 needs \d+ bytes of LDS, and gfx942 has 64", err)


def test_the_kernels_are_right_in_the_interpreter():
    options = ["-q", "-x", "-p", "stand_ins", "--amd-on=cpu", "-p", "no:cacheprovider"]
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-m", "not gpu", "tests/amd_cases.py"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
