"""What a person sees in a terminal of 80 columns."""

import re
import shutil
import sys

import pytest
import typer.main
from msgspec.structs import replace
from sample_plugins import source_of
from support import ROOT, factory

from ckreg.cli import app
from ckreg.tuning._store import user_store

LONG = "a_plugin_with_a_rather_long_name_for_its_own_family"
GROUPED = "operation=grouped_gemm dtype=fp16 m=[5,9] n=8 k=16"
QUICK = "--warmup 0 --repeat 1"
PERMUTE = ROOT / "examples" / "bias_permute.yaml"
CALLS = {
    "list": ["", "--target sm_90a"],
    "plugins": ["", "--details"],
    "resolve": [
        f"{GROUPED} --explain",
        f"{PERMUTE} --target sm_90a",
        f"{PERMUTE} --target sm_90a --explain",
        "operation=contraction dtype=fp16 --target sm_90a --explain",
        f"{GROUPED} dtype.e=f64 format=fp8 --target gfx1100",
        f"{GROUPED} --instance wmma_contraction/sm_90a/v3-alternate",
    ],
    "run": [f"{GROUPED} {QUICK} --instance {LONG}/cpu-generic/only"],
    "profile": [f"{GROUPED} {QUICK}", f"s.csv {GROUPED} {QUICK} --k-batch 1,2"],
    "tune": [f"s.csv {GROUPED} --budget 0.2"],
    "compile": [f"{PERMUTE} --target gfx942"],
    "check": [GROUPED],
    "new-plugin": ["mine"],
    "store": ["show"],
}


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


@pytest.fixture
def terminal(cli, monkeypatch, tmp_path, store):
    def run(*arguments):
        with monkeypatch.context() as patch:
            for stream in sys.stdout, sys.stderr:
                patch.setattr(stream, "isatty", lambda: True)
            _, out, err = cli(*arguments)
        return re.sub(r"\x1b\[[\d;?]*\w", "", out + err).replace("\r", "\n")

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def released_store(store):
    store.parent.mkdir()
    shutil.copy(ROOT / "tests" / "fixtures" / "tuned-9e9346a.sqlite3", store)


@pytest.mark.parametrize("name", [path[0] for path, _ in commands() if len(path) == 1])
def test_no_id_is_folded_or_cut(terminal, install, write, monkeypatch, released_store, name):
    from ckreg.cli import _compile
    from ckreg.cores.triton._resources import Resources

    used = Resources("v_mfma_f32_32x32x16_bf16", 256, 0, 16384)  # compiling takes seconds
    monkeypatch.setattr(_compile, "compile_for", lambda *_: used)
    if name == "compile":
        pytest.importorskip("triton")
    install(LONG, source_of(LONG, "def multiply(self, a, b, e, k_batch): e[...] = 0.5"))
    write("k_batch\n1\n2\n", "s.csv")
    ids = {f"{LONG}/cpu-generic/only", *(each.id for each in factory().instances())}
    ids |= {entry.instance for entry in user_store().entries()}
    for call in CALLS[name]:
        text = terminal(name, *call.split())
        assert [line for line in text.splitlines() if len(line) > 80 and " " in line.strip()] == []
        shown = set(re.findall(r"\w+/(?:cpu-|sm_|gfx|gpu-)[\w/-]*", text)) - set(call.split())
        assert shown <= ids | set(call.split())
        assert shown or LONG in text or name == "new-plugin", text


@pytest.mark.parametrize("path", [path for path, _ in commands()], ids=" ".join)
def test_no_help_is_cut(terminal, path):
    command = dict(commands())[path]
    text = terminal(*path, "--help")
    assert max(map(len, text.splitlines())) <= 80
    summaries = [each.help.split("\n\n")[0] for each in getattr(command, "commands", {}).values()]
    for words in command.help, *summaries, *(each.help or "" for each in command.params):
        assert "".join(words.split()) in "".join(text.split())


def test_a_narrow_table_says_what_it_leaves_out(terminal):
    text = terminal("resolve", PERMUTE, "--target", "sm_90a", "--explain")
    assert re.match(r"rank +instance +estimate +workspace\n", text)
    assert re.search(r"In every row: runs here: \w+; run on hardware: yes", text)


def test_the_store_shows_gains_beside_entries_that_have_none(cli, released_store, tmp_path):
    first, *others = user_store().entries()
    user_store().add([new := replace(first, untuned_seconds=1.5 * first.seconds)])
    assert user_store().entries() == [new, *others]
    rows = [line for line in cli("store", "show")[1].splitlines() if "/cpu-" in line]
    assert [re.split("  +", row.strip())[3] for row in rows] == ["1.50x", "-", "-"]
    assert first.sizes in rows[0] and first.instance in rows[0]
    for command in ["export", tmp_path / "all.json"], ["clear"], ["import", tmp_path / "all.json"]:
        assert cli("store", *command)[0] == 0
    assert user_store().entries() == [new, *others]


def test_plugins_have_a_line_each_and_details_on_request(cli):
    names = [plugin.name for plugin in factory().registry.plugins]
    assert [line.split()[0] for line in cli("plugins")[1].splitlines()[1:]] == names
    assert "adds the target gpu-other" in cli("plugins", "--details")[1]
    details = cli("plugins", "xdl_grouped")[1]
    assert "not on gfx" in details and "vendor" not in details
    assert "unknown plugin 'xdl'" in cli("plugins", "xdl")[2]
