import json
import re
import subprocess
import sys

import pytest
from sample_plugins import source_of
from support import ROOT, factory

SMALL = "operation: grouped_gemm\ndtype: float32\nm: [5, 9]\nn: 8\nk: 12\n"
CONTRACTION = "operation: contraction\ndtype: f32\nspec: mk,kn\nsizes: {m: 14, n: 8, k: 12}"
KINDS = {
    "xdl_grouped": SMALL,
    "wmma_fixed_nk": SMALL.replace("grouped_gemm", "grouped_gemm_fixed_nk"),
    "wmma_contraction": CONTRACTION,
}
WRONG = source_of("wrong", "def multiply(self, a, b, e, k_batch): e[...] = a @ b + 0.5")


@pytest.fixture
def report(cli):
    def run(*arguments):
        status, out, err = cli(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_list_and_its_filters(cli, report):
    ids = [instance.id for instance in factory().instances()]
    assert [each["id"] for each in report("list")] == ids
    assert [line.split()[0] for line in cli("list")[1].splitlines()[1 : len(ids) + 1]] == ids

    hopper = report("list", "--family", "XDL_grouped", "--target", "SM_90a")
    assert [each["id"] for each in hopper] == [i for i in ids if "xdl_grouped/sm_90a/" in i]
    filtered = ("list", "--family", "xdl_grouped", "--target", "sm_90a", "--dtype")
    wide = [each for each in hopper if re.search("/(dmma|skinny|staged)", each["id"])]
    narrow = [each for each in hopper if not re.search("/(dmma|s8|fp8|complex)", each["id"])]
    assert report(*filtered, "bf16") == narrow
    assert report(*filtered, "float64") == wide != []


@pytest.mark.parametrize("family", KINDS)
def test_resolve_run_and_check_take_every_kind(report, write, family):
    path = write(KINDS[family])
    resolved = [each for each in report("resolve", path) if each["target"].startswith("cpu")]
    assert {each["family"] for each in resolved} == {family, "vendor"}
    ran = report("run", path, "--init", "integer", "--warmup", 0, "--repeat", 1)
    assert (ran["instance"], ran["verified"], ran["largest_error"]) == (resolved[0]["id"], True, 0)
    assert ran["tflops"] * ran["seconds"] * 1e12 == pytest.approx(2 * 14 * 8 * 12)
    passed = {each["id"] for each in report("check", path) if each["status"] == "passed"}
    assert passed >= {each["id"] for each in resolved}


def test_resolve_explains_a_target_that_need_not_be_present(cli, write):
    halves = write(SMALL.replace("float32", "float16"))
    status, out, _ = cli("resolve", halves, "--target", "sm_90a", "--explain")
    assert status == 0
    assert "Refused: a[0] must have strides that are positive multiples of 16 bytes" in out
    doubles = write(SMALL.replace("32", "64"))
    status, _, err = cli("resolve", doubles, "--target", "cpu-avx512bf16")
    assert status == 1
    assert "no instance supports this grouped_gemm on cpu-avx512bf16" in err
    assert "it is float64" in err


def test_run_prints_its_figures_and_obeys_a_pin_or_a_catalog(cli, report, write):
    path = write(SMALL)
    last = [each for each in report("resolve", path) if each["target"] == "cpu-generic"][-1]["id"]
    status, out, _ = cli("run", path, "--instance", last)
    assert status == 0
    for word in last, "time", "TFLOP/s", "GB/s", "largest error":
        assert word in out
    ran = report("run", path, "--no-verify", "--catalog", write(f"instances: [{last}]", "c.yaml"))
    assert (ran["instance"], ran["verified"]) == (last, None)


def test_a_wrong_result_fails_run_and_check(cli, install, write):
    install("wrong", WRONG)
    status, _, err = cli("run", write(SMALL), "--instance", "wrong/cpu-generic/only")
    assert status == 1
    assert "verification of wrong/cpu-generic/only failed" in err
    status, out, _ = cli("check", "--plugin", "wrong")
    assert status == 1
    assert "    operation: grouped_gemm" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["list", "--family", "xdl"], "unknown family 'xdl'"),
        (["list", "--target", "hopper"], "unknown target 'hopper'; allowed: "),
        (["list", "--dtype", "fp8"], "unknown dtype 'fp8'; allowed: "),
        (["list", "--catalog", "small.yaml"], "small.yaml, line 1: operation: unknown field"),
        (["resolve", "absent.yaml"], "absent.yaml: No such file"),
        (["resolve", "."], ".: Is a directory"),
        (["run", "small.yaml", "--device", "tpu"], "unknown device 'tpu'"),
        (["run", "small.yaml", "--instance", "fast"], "unknown instance 'fast'"),
        (["run", "small.yaml", "--repeat", "0"], "--repeat"),
        (["run", "huge.yaml"], "GiB"),
        (["run", "huge.yaml", "--no-verify"], "GiB"),
        (["check", "--plugin", "absent"], "unknown plugin 'absent'"),
        (["check", "small.yaml", "--plugin", "wmma_contraction"], "no instance"),
        (["new-plugin", "../up"], "cannot name a plugin"),
        (["new-plugin", "XDL-grouped"], "is taken by an installed plugin"),
        (["new-plugin", "mine"], "ckreg-mine already exists"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gives_one_message(cli, write, monkeypatch, tmp_path, arguments, message):
    write(SMALL, "small.yaml")
    write(SMALL.replace("5", "1e9").replace("8", "1e6"), "huge.yaml")
    kept = write("mine", "ckreg-mine/pyproject.toml")
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments)
    assert status
    assert not out
    assert message in err
    assert kept.read_text() == "mine"


def test_a_real_process_prints_no_traceback(write):
    path = write(SMALL + "layot: RCR")
    done = subprocess.run([sys.executable, "-m", "ckreg", "run", path], capture_output=True)
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode == 1
    assert line.startswith(f"ckreg: {path}, line 6: layot: unknown field")


def test_a_new_python_plugin_passes_check(cli, install, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli("new-plugin", "My-gemm")[0] == 0
    install("my_gemm", "", entry="My-gemm = ckreg_my_gemm")
    monkeypatch.syspath_prepend(tmp_path / "ckreg-My-gemm" / "src")
    status, out, _ = cli("check", "--plugin", "My-gemm", "--count", 16)
    assert (status, out.splitlines()[-1]) == (0, "2 passed")


def test_a_new_kind_of_operation_works_in_every_command(install, report):
    project = ROOT / "examples" / "ckreg-transpose"
    install("transpose", (project / "src" / "ckreg_transpose" / "__init__.py").read_text())
    assert len(report("resolve", project / "problem.yaml")) == 2
    assert report("run", project / "problem.yaml", "--repeat", 1)["verified"]
    assert [each["status"] for each in report("check", "--plugin", "transpose")] == ["passed"] * 2
