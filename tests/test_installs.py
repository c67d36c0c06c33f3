"""Installs ckreg and plugins as their users do: in new environments, outside the checkout."""

import json
import os
import shutil
import subprocess
import venv

import pytest
from support import ROOT

pytestmark = pytest.mark.installs

FIRST_PARTY = ["fused_moe", "vendor", "wmma_contraction", "wmma_fixed_nk", "xdl_grouped"]
EXAMPLES = ["bias_permute.yaml", "experts_int8_bias_gelu.yaml", "grouped_gemm.yaml"]
# These builds test the packaging, and take a third of the time without optimisation.
UNOPTIMISED = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
UNCHANGED_CALL = """
import ckreg, numpy
a, b = numpy.ones((3, 5), "float32"), numpy.ones((5, 2), "float32")
assert (ckreg.grouped_gemm([a], [b])[0] == 5).all()
print(ckreg.default_factory().select(ckreg.GroupedGemm([a], [b])).id)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)

    def run(self, *command, status=0, **settings):
        path = f"{self.folder / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}"
        settings = {**os.environ, "PATH": path, "CKREG_CUDA": "OFF", **settings}
        done = subprocess.run(
            command, cwd=self.folder, env=settings, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stderr if status else done.stdout

    def install(self, *arguments, **settings):
        self.run("pip", "install", *arguments, **settings)

    def report(self, *arguments, **settings):
        return json.loads(self.run("ckreg", *arguments, "--json", **settings))

    def plugins(self):
        return {plugin["name"]: plugin for plugin in self.report("plugins", "--strict")}

    def assert_whole(self):
        origins = {name: plugin["origin"] for name, plugin in self.plugins().items()}
        assert origins == dict.fromkeys(FIRST_PARTY, "bundled with ckreg")
        for example in EXAMPLES:
            assert self.report("run", ROOT / "examples" / example)["verified"]


@pytest.fixture(scope="module")
def wheel(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(request.config.getoption("wheel").resolve())
    return environment


def test_from_a_git_url(tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.as_uri()}", **UNOPTIMISED)
    environment.assert_whole()


def test_from_the_wheel(wheel):
    wheel.assert_whole()
    assert wheel.report("resolve", ROOT / "examples" / "grouped_gemm.yaml", "--target", "gfx942")


def test_a_plugin_alone_from_its_sdist_and_without_nvcc(tmp_path, wheel):
    alone = Environment(tmp_path)
    alone.install(ROOT, "build", CKREG_BUNDLE="OFF", SKBUILD_BUILD_DIR=tmp_path / "build")
    assert not alone.plugins()
    # `build` makes the wheel from the sdist.
    no_nvcc = {"CKREG_CUDA": "AUTO", "CUDACXX": "/absent/nvcc", **UNOPTIMISED}
    alone.run("pyproject-build", ROOT / "plugins" / "xdl_grouped", "--outdir", "dist", **no_nvcc)
    (built,) = tmp_path.glob("dist/*.whl")
    alone.install(built)
    (plugin,) = alone.plugins().values()
    assert "nvcc was not found" in plugin["absent"]["sm_90a"]
    assert alone.report("run", ROOT / "examples" / "grouped_gemm.yaml")["verified"]

    alone.install(ROOT / "plugins" / "vendor")
    assert "not installed" in alone.plugins()["vendor"]["absent"]["sm_80"]
    assert alone.report("run", ROOT / "examples" / "bias_permute.yaml")["verified"]

    wheel.install(built)
    assert wheel.plugins()["xdl_grouped"]["origin"] == "ckreg-xdl-grouped"
    wheel.run("pip", "uninstall", "--yes", "ckreg-xdl-grouped")
    assert wheel.plugins()["xdl_grouped"]["origin"] == "bundled with ckreg"


@pytest.mark.parametrize("name", ["blocked", "rows"], ids=["python", "native"])
def test_a_new_plugin_works_untouched(wheel, name):
    native, project = name == "rows", f"./ckreg-{name}"
    wheel.run("ckreg", "new-plugin", name, *["--native"] * native)
    # The wheel was built with pybind11 3.
    wheel.install("pytest", *["scikit-build-core", "pybind11<3", "cmake", "ninja"] * native)
    wheel.install(*["--no-build-isolation"] * native, project)

    assert wheel.plugins()[name]["runs_here"] == 2
    resolved = wheel.report("resolve", f"{project}/problem.yaml")
    assert {each["family"] for each in resolved} == {name, "vendor", "xdl_grouped"}
    (wheel.folder / "prefer.yaml").write_text(f'instances: [{name}, "*"]')
    chosen = wheel.run("python", "-c", UNCHANGED_CALL, CKREG_CATALOG="prefer.yaml")
    assert chosen.startswith(f"{name}/")
    assert {each["status"] for each in wheel.report("check", "--plugin", name)} == {"passed"}
    wheel.run("pytest", project)

    wheel.run("pip", "uninstall", "--yes", f"ckreg-{name}")
    assert name not in wheel.plugins()
    assert wheel.run("python", "-c", UNCHANGED_CALL).startswith("xdl_grouped/")


def test_a_new_kind_of_operation(wheel):
    project = shutil.copytree(ROOT / "examples" / "ckreg-transpose", wheel.folder / "transpose")
    problem = project / "problem.yaml"
    wheel.install(project)

    assert wheel.plugins()["transpose"]["operations"] == ["batched_transpose"]
    assert {each["family"] for each in wheel.report("resolve", problem)} == {"transpose"}
    ran = wheel.report("run", problem)
    assert ran["instance"].startswith("transpose/")
    assert ran["verified"]
    assert {each["status"] for each in wheel.report("check", "--plugin", "transpose")} == {"passed"}

    wheel.run("pip", "uninstall", "--yes", "ckreg-transpose")
    assert "unknown operation" in wheel.run("ckreg", "resolve", problem, status=1)


def test_a_new_dtype_target_and_activation(wheel):
    project = shutil.copytree(ROOT / "examples" / "ckreg-e5m2", wheel.folder / "e5m2")
    problem = project / "problem.yaml"
    wheel.install(project)

    assert wheel.plugins()["e5m2"]["targets"] == ["cpu-le"]
    for option in ("--target", "cpu-le"), ("--dtype", "float8_e5m2"):
        assert [each["id"] for each in wheel.report("list", *option)] == ["e5m2/cpu-le/numpy"]
    assert wheel.report("run", problem)["verified"]
    assert {each["status"] for each in wheel.report("check", "--plugin", "e5m2")} == {"passed"}
    # Before anything has loaded the plugins.
    wheel.run("python", "-c", "import ckreg; ckreg.GroupedGemm([], [], epilogue=['softsign'])")

    wheel.run("pip", "uninstall", "--yes", "ckreg-e5m2")
    assert "unknown dtype" in wheel.run("ckreg", "resolve", problem, status=1)
