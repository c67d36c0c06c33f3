import os
import sys
import tempfile
from pathlib import Path

# Before NumPy loads: workers that each start a thread for every core slow one another down.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(2, (os.cpu_count() or 1) // int(workers))))
for setting in "CKREG_CATALOG", "CKREG_PLUGINS", "CKREG_STRICT":
    os.environ.pop(setting, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_cache = tempfile.TemporaryDirectory(prefix="ckreg-tests-")  # never the user's tuned choices
os.environ["CKREG_CACHE_DIR"] = _cache.name

import pytest  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the large problems on the CPU too")
    parser.addoption("--wheel", type=Path, help="a wheel of ckreg, for the tests of installation")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)  # a few tests take far longer than the rest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not pytest.importorskip("torch", reason="needs torch").cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
    elif item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("takes minutes on a CPU; pass --large")
    elif item.get_closest_marker("installs") and not item.config.getoption("wheel"):
        pytest.skip("builds for minutes; pass --wheel=FILE")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs torch")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with a GPU")
    return jax


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and gives its status, output and errors."""
    from ckreg.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ckreg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return (1, out, err + code) if isinstance(code, str) else (code, out, err)

    return run


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes, and gives the path."""

    def save(content, name="file.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def install(monkeypatch, tmp_path, write):
    """Puts a plugin's source on sys.path as pip would, each in a folder of its own."""
    modules = []

    def add(name, source, entry=None):
        site, module = f"site{len(modules)}", f"ckreg_{name}"
        modules.append(module)
        info = f"{site}/{module}-1.2.dist-info"
        write(source, f"{site}/{module}.py")
        write(f"Metadata-Version: 2.1\nName: ckreg-{name}\nVersion: 1.2\n", f"{info}/METADATA")
        write(f"[ckreg]\n{entry or f'{name} = {module}'}\n", f"{info}/entry_points.txt")
        monkeypatch.syspath_prepend(tmp_path / site)

    yield add
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def store(monkeypatch, tmp_path):
    """The path of an absent tuning store, for a test whose tuning no other may see."""
    from ckreg import _api

    monkeypatch.setenv("CKREG_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache" / "tuning.sqlite3"
    _api._remembered = None
