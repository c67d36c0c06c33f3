"""Installs ckreg and plugins as their users do: in new environments, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import venv

import pytest
from manual import blocks
from support import ROOT

pytestmark = pytest.mark.installs

FIRST_PARTY = ["fused_moe", "vendor", "wmma_contraction", "wmma_fixed_nk", "xdl_grouped"]
DEMO = re.findall(r"(?m)^\t\$\(RUN\) (ckreg .*)", (ROOT / "Makefile").read_text("utf-8"))
GIT_URL = f"git+{ROOT.as_uri()}"
# These builds test the packaging, and take a third of the time without optimisation.
UNOPTIMISED = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
UNCHANGED_CALL = """
import ckreg, numpy
a, b = numpy.ones((3, 5), "float32"), numpy.ones((5, 2), "float32")
assert (ckreg.grouped_gemm([a], [b])[0] == 5).all()
print(ckreg.default_factory().select(ckreg.GroupedGemm([a], [b])).id)
"""
WITHOUT_TORCH = """
import importlib.util, ckreg, numpy
assert not importlib.util.find_spec("torch")
x, w = numpy.ones((4, 128), "float32"), numpy.ones((2, 128, 128), "float32")
q = ckreg.quantize(w, "mxfp4").mT
assert (ckreg.grouped_gemm_fixed_nk(x, q, [1, 4]) == 128).all()
assert (ckreg.einsum("mk,gkn,n->gm", x, w, x[0]) == 128**2).all()
y = ckreg.expert_layer(x, q, w, numpy.zeros((4, 1), int), x[:, :1], activation="relu")
assert (y == 128**2).all()
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self.no_compiler = {"PATH": str(folder / "venv" / "bin")}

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

    def follow_tutorial(self, words, name="myplugin"):
        """Runs the block of commands that holds those words."""
        (code,) = (block.code for block in blocks("docs/plugins.md", "sh") if words in block.code)
        self.run("bash", "-ec", code.replace("myplugin", name))

    def report(self, *arguments, **settings):
        return json.loads(self.run("ckreg", *arguments, "--json", **settings))

    def plugins(self):
        return {plugin["name"]: plugin for plugin in self.report("plugins", "--strict")}

    def assert_whole(self):
        origins = {name: plugin["origin"] for name, plugin in self.plugins().items()}
        assert origins == dict.fromkeys(FIRST_PARTY, "bundled with ckreg")
        self.assert_demo_runs()

    def assert_demo_runs(self):
        """The commands of `make demo`. `run` fails if its result is wrong."""
        assert any(command.startswith("ckreg run") for command in DEMO)
        for command in DEMO:
            words = (ROOT / word if "/" in word else word for word in command.split())
            assert self.run(*words, **self.no_compiler)

    def assert_licensed(self, name):
        (info,) = self.folder.glob(f"venv/lib/*/site-packages/{name}-*.dist-info")
        assert "\nLicense-Expression: MIT\n" in (info / "METADATA").read_text("utf-8")
        assert (info / "licenses" / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.fixture(scope="module")
def wheel(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(request.config.getoption("wheel").resolve(), **environment.no_compiler)
    shutil.copytree(ROOT / "examples", environment.folder / "examples")
    return environment


@pytest.mark.large  # it compiles every CPU kernel again
def test_from_a_git_url(tmp_path):
    environment = Environment(tmp_path)
    environment.install(GIT_URL, **UNOPTIMISED)
    environment.assert_whole()


def test_from_the_wheel(wheel):
    wheel.assert_whole()
    wheel.assert_licensed("ckreg")
    assert list(wheel.folder.glob("venv/lib/*/site-packages/ckreg/py.typed"))
    assert wheel.report("resolve", ROOT / "examples" / "grouped_gemm.yaml", "--target", "gfx942")


def test_without_torch(wheel):
    settings = {**wheel.no_compiler, "CKREG_CACHE_DIR": wheel.folder / "cache"}
    wheel.run("python", "-c", WITHOUT_TORCH, **settings)
    problem = "operation=grouped_gemm", "dtype=bf16", "m=[3,5]", "n=64", "k=32"
    wheel.run(
        "ckreg", "check", *problem, "--instance", "vendor/cpu-generic/grouped_gemm", **settings
    )
    wheel.run("ckreg", "profile", *problem, **settings)
    wheel.run("ckreg", "tune", *problem, "--budget", "0.1", **settings)
    assert wheel.report("store", "show", **settings)

    assert "No module named 'torch'" in wheel.run("python", "-c", "import ckreg.torch", status=1)
    for name, plugin in wheel.plugins().items():
        assert ("torch" in plugin["absent"].get("sm_80", "")) == (name == "vendor")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The core and the plugin that compile nothing."""
    environment = Environment(tmp_path_factory.mktemp("alone"))
    environment.install(GIT_URL, CKREG_BUNDLE="OFF", CXX="/absent/c++")
    assert not environment.plugins()
    environment.install(f"{GIT_URL}#subdirectory=plugins/vendor", CXX="/absent/c++")
    return environment


def test_the_core_and_vendor_from_a_git_url(alone):
    alone.assert_demo_runs()
    alone.assert_licensed("ckreg_vendor")
    assert "not installed" in alone.plugins()["vendor"]["absent"]["sm_80"]


def test_a_plugin_from_its_sdist_and_without_nvcc(alone, wheel):
    alone.install("build")
    # `build` makes the wheel from the sdist.
    no_nvcc = {"CKREG_CUDA": "AUTO", "CUDACXX": "/absent/nvcc", **UNOPTIMISED}
    alone.run("pyproject-build", ROOT / "plugins" / "xdl_grouped", "--outdir", "dist", **no_nvcc)
    (built,) = alone.folder.glob("dist/*.whl")
    alone.install(built)
    alone.assert_licensed("ckreg_xdl_grouped")
    assert "nvcc was not found" in alone.plugins()["xdl_grouped"]["absent"]["sm_90a"]
    ran = alone.report("run", ROOT / "examples" / "grouped_gemm.yaml", CKREG_PLUGINS="xdl_grouped")
    assert ran["verified"]

    wheel.install(built)
    assert wheel.plugins()["xdl_grouped"]["origin"] == "ckreg-xdl-grouped"
    wheel.run("pip", "uninstall", "--yes", "ckreg-xdl-grouped")
    assert wheel.plugins()["xdl_grouped"]["origin"] == "bundled with ckreg"


@pytest.mark.parametrize("name", ["blocked", "rows"], ids=["python", "native"])
def test_a_new_plugin_works_untouched(wheel, name):
    native, project = name == "rows", f"./ckreg-{name}"
    # The wheel was built with pybind11 3.
    wheel.install("pytest", *["pybind11<3"] * native)
    wheel.follow_tutorial("--native" if native else "pip install -e", name)
    if not native:
        wheel.install(project)  # its catalog must also reach an install that is not editable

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
    problem = "examples/ckreg-transpose/problem.yaml"
    wheel.follow_tutorial("ckreg-transpose")
    wheel.assert_licensed("ckreg_transpose")

    assert wheel.plugins()["transpose"]["operations"] == ["batched_transpose"]
    assert {each["family"] for each in wheel.report("resolve", problem)} == {"transpose"}
    ran = wheel.report("run", problem)
    assert ran["instance"].startswith("transpose/")
    assert ran["verified"]
    assert {each["status"] for each in wheel.report("check", "--plugin", "transpose")} == {"passed"}

    wheel.run("pip", "uninstall", "--yes", "ckreg-transpose")
    assert "unknown operation" in wheel.run("ckreg", "resolve", problem, status=1)


def test_a_new_dtype_target_and_activation(wheel):
    problem = "examples/ckreg-e5m2/problem.yaml"
    wheel.follow_tutorial("ckreg-e5m2")

    assert wheel.plugins()["e5m2"]["targets"] == ["cpu-le"]
    for option in ("--target", "cpu-le"), ("--dtype", "float8_e5m2"):
        assert [each["id"] for each in wheel.report("list", *option)] == ["e5m2/cpu-le/numpy"]
    assert wheel.report("run", problem)["verified"]
    assert {each["status"] for each in wheel.report("check", "--plugin", "e5m2")} == {"passed"}
    # Before anything has loaded the plugins.
    wheel.run("python", "-c", "import ckreg; ckreg.GroupedGemm([], [], epilogue=['softsign'])")

    wheel.run("pip", "uninstall", "--yes", "ckreg-e5m2")
    assert "unknown dtype" in wheel.run("ckreg", "resolve", problem, status=1)
