"""The tuning store: its keys, its format, and what happens when it cannot be used."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_equal, factory, whole, wide

import ckreg
from ckreg.dispatch import _factory
from ckreg.tuning._export import read_export
from ckreg.tuning._keys import key_of
from ckreg.tuning._store import Entry, Store, user_store

# Written by the first release. Never write them again: every later release must read them.
VERSION_1 = Path(__file__).with_name("fixtures") / "tuning-v1.sqlite3"
EXPORT_1 = VERSION_1.with_suffix(".json")

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.filterwarnings("error::RuntimeWarning")]

PRELUDE = """
import sys, numpy as np, ckreg
factory = ckreg.Factory()
def problem(n, b_dtype="float16", order="C", **options):
    b = np.ones((16, n), b_dtype, order)
    return ckreg.GroupedGemm([np.ones((8, 16), "float16")], [b], **options)
"""


def python(code, *arguments):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + code, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate()[0]
    assert process.returncode == 0
    return text.split()


def problem(n=16):
    return ckreg.GroupedGemm([whole((8, 16))], [whole((16, n))])


def source(argument):
    return factory().explain(argument)[0][1].source


def problems_of_version_1():
    x, w = np.zeros((100, 64), np.float16), np.zeros((4, 48, 64), np.int8).mT
    scale, bias = np.zeros((2, 4, 1, 48), np.float16)
    fused = {"b_op": "multiply", "ds": [bias], "epilogue": ["add", "fast_gelu"]}
    cube = np.zeros((5, 6, 7), np.float32)
    return [
        ckreg.Contraction("bsk,hdk->bhsd", cube, cube, epilogue=[("scale", 0.5)]),
        ckreg.GroupedGemm([x[:3], x[3:], x[:9, 1:]], [w[0], w[1], w[2, 1:]], k_batch=2),
        ckreg.GroupedGemmFixedNK(x, (w, scale), [10, 10, 70, 100], **fused),
    ]


@pytest.fixture
def version_1(store):
    store.parent.mkdir()
    shutil.copy(VERSION_1, store)


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("name", ["tuning-v1", "tuned-9e9346a"])
def test_version_1_still_serves_its_problems(monkeypatch, cli, store, name, imported):
    export = EXPORT_1.with_stem(name)
    if imported:
        assert cli("store", "import", export)[:2] == (0, "imported 3 entries\n")
    else:
        store.parent.mkdir()
        shutil.copy(VERSION_1.with_stem(name), store)
    entries = user_store().entries()
    assert entries == [Entry(**fields) for fields in json.loads(export.read_text())["entries"]]
    assert cli("store", "export")[1] == export.read_text()
    assert [entry.key[1] for entry in entries] == list(map(key_of, problems_of_version_1()))
    monkeypatch.setattr(_factory, "device_model", lambda device: "another device")
    assert source(problems_of_version_1()[0]) == "estimated"

    monkeypatch.setattr(_factory, "device_model", lambda device: entries[0].device)
    monkeypatch.setattr(ckreg.Factory, "_version", lambda *_: entries[0].plugin_version)
    for entry, argument in zip(entries, problems_of_version_1(), strict=True):
        if factory().instance(entry.instance).runs_here():
            assert (factory().select(argument).id, source(argument)) == (entry.instance, "tuned")


def test_what_a_key_leaves_out():
    x, w = whole((100, 16)), whole((2, 16, 8))

    def keys(*arguments):
        return len(set(map(key_of, arguments)))

    layer = ckreg.GroupedGemmFixedNK
    assert keys(layer(x, w, [1, 9]), layer(x[:65], w, np.array([5, 6], np.int32))) == 1
    assert keys(layer(x, w, [1, 9]), layer(x[:64], w, [1, 9])) == 2
    assert keys(*(layer(x, w, [1, 9], epilogue=[("scale", s)]) for s in (2, 3))) == 1
    assert keys(*(ckreg.Contraction(spec, x, w[0]) for spec in ("mk,kn->mn", "ij,jk"))) == 1
    assert keys(*(ckreg.Contraction("mk,kn", x[:, i : i + 8], w[0, :8]) for i in (0, 1, 8))) == 2


def test_another_process_finds_only_the_problem_that_was_tuned():
    factory().tune(problem(), 0)
    code = """
others = dict(order="F"), dict(b_dtype="int8"), dict(epilogue=["relu"])
for argument in problem(16), *(problem(16, **other) for other in others):
    print(factory.explain(argument)[0][1].source)
    factory.tune(argument, 0)
"""
    assert output(python(code)) == ["tuned", "estimated", "estimated", "estimated"]
    assert len(user_store().entries()) == 4


def test_four_processes_store_at_once():
    code = """
print(flush=True)
sys.stdin.read()
for i in range(5):
    factory.tune(problem(int(sys.argv[1]) + i), 0)
"""
    processes = [python(code, str(first)) for first in (1, 6, 11, 16)]
    for process in processes:
        process.stdout.readline()
    assert source(problem(1)) == "estimated"
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            assert process.wait() == 0
    assert [source(problem(n)) for n in range(1, 22)] == [*["tuned"] * 20, "estimated"]


def test_a_writer_that_is_killed_loses_nothing_that_was_stored(store):
    code = """
import os
from ckreg.tuning._store import user_store
factory.tune(problem(16), 0)
with user_store()._transaction(writing=True) as database:
    database.execute("PRAGMA cache_size = 1")  # so that the file itself is half written
    database.execute("DELETE FROM choices")
    rows = ([str(i) * 99] for i in range(2000))
    database.executemany("INSERT INTO choices VALUES (?, '', '', '', '', '', '', '', 0, 0)", rows)
    os.kill(os.getpid(), 9)
"""
    with python(code) as process:
        assert process.wait() == -9
    assert store.stat().st_size > 100_000
    assert source(problem()) == "tuned"
    assert len(user_store().entries()) == 1


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut in the header": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "cut in half": lambda path: path.write_bytes(path.read_bytes()[:4096]),
    "cut by a byte": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "junk": lambda path: path.write_bytes(np.random.default_rng(0).bytes(9000)),
    "junk in a page": lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xa5" * 4096),
    "no table": lambda path: execute(path, "DROP TABLE choices"),
    "wrong type": lambda path: execute(path, "UPDATE choices SET seconds = 'soon'"),
    "not UTF-8": lambda path: execute(path, "UPDATE choices SET instance = CAST(x'ff' AS TEXT)"),
    "another program's": lambda path: execute(path, "PRAGMA application_id = 7"),
    "newer": lambda path: execute(path, "PRAGMA user_version = 2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_newer_store_warns_once_and_is_kept(cli, store, damage):
    factory().tune(problem(), 0)
    DAMAGE[damage](store)
    kept, cause = store.read_bytes(), "newer ckreg" if damage == "newer" else "is damaged"
    a, b = whole((8, 16)), whole((16, 16))
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        assert_equal(ckreg.grouped_gemm([a], [b])[0], wide(a) @ wide(b))
        assert source(problem()) == "estimated"
        factory().tune(problem(), 0)
        assert source(problem()) == "tuned"  # for this process
    assert len(warned) == 1
    for command in ["show"], ["export"], ["clear"], ["import", EXPORT_1]:
        status, out, err = cli("store", *command)
        assert (status, out) == (1, "")
        assert cause in err
    assert store.read_bytes() == kept


def test_an_unwritable_store_warns_once_and_tuning_still_serves(store):
    store.parent.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="cannot be written") as warned:
        for n in 8, 16:
            factory().tune(problem(n), 0)
    assert len(warned) == 1
    assert source(problem(8)) == source(problem(16)) == "tuned"


def test_a_user_without_a_home_can_still_launch(monkeypatch):
    def unknown(uid):
        raise KeyError(uid)

    for name in "CKREG_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    assert source(problem()) == "estimated"


def test_the_file_is_read_once(monkeypatch, version_1):
    source(problem())
    monkeypatch.setattr(sqlite3, "connect", None)
    assert source(problem(24)) == "estimated"


def test_any_text_and_any_folder(tmp_path):
    text = "'); DROP TABLE choices; -- ?#%41 é\n"
    store = Store(tmp_path / text / "tuning.sqlite3")
    store.add([Entry(*[text] * 8, 1e-7)])
    assert store.entries() == [Entry(*[text] * 8, 1e-7)]


def test_show_export_clear_and_import(cli, tmp_path, store):
    assert cli("store", "clear")[:2] == (0, "removed 0 entries\n")
    winner, path = factory().tune(problem(), 0), tmp_path / "fleet.json"
    assert winner.id in cli("store", "show")[1]
    assert cli("store", "export", store)[0] == 1
    assert cli("store", "export", path)[0] == 0
    assert cli("store", "export")[1] == path.read_text()
    assert cli("store", "clear")[:2] == (0, "removed 1 entry\n")
    assert source(problem()) == "estimated"
    assert cli("store", "import", path, path)[0] == 0
    assert source(problem()) == "tuned"
    for stale in False, True:
        assert [e["stale"] for e in json.loads(cli("store", "show", "--json")[1])] == [stale]
        execute(store, "UPDATE choices SET plugin_version = '0.0.1'")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_as_windows_saves_it(write, encoding):
    path = write(EXPORT_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_export(path) == read_export(EXPORT_1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float32 float32", "float32\N{NO-BREAK SPACE}float32"),
        ('"contraction"', '" contraction "'),
        ('"version": 1', '"version": 1.0'),
        ('"version": 1', '"version": "1"'),
    ],
)
def test_an_export_that_was_pasted_or_converted(write, old, new):
    assert old in (text := EXPORT_1.read_text())
    assert read_export(write(text.replace(old, new))) == read_export(EXPORT_1)


def test_an_entry_is_shown_in_any_locale():
    user_store().add([Entry("Xeon® 😀", *"bcdefgh", 1.0)])
    command = [sys.executable, "-m", "ckreg", "store", "show"]
    settings = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"Xeon" in subprocess.check_output(command, env=settings)
    (shown,) = json.loads(subprocess.check_output([*command, "--json"], env=settings))
    assert shown["device"] == "Xeon® 😀"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ('"ckreg-tuning"', '"other"', "format"),
        ('"entries": [', '"entries": [,', "line 4: not valid JSON"),
        ('"entries": [', '"entries": ' + "[" * 100_000, "recursion"),
        ('"sizes"', '"size"', "unknown field 'size'"),
        ('"seconds": ', '"seconds": -', "entries[0].seconds"),
        ('"device": "', '"device": "\\ud800', "cannot be imported"),
        ('"device": "', '"device": "\\u001b[32m', "holds the stray character"),
        ('"sizes"', '"sizes": "", "sizes"', "sizes: repeated field"),
        ('"seconds": ', '"seconds": NaN, "x": ', "entries[0].seconds"),
        ("\n  ]", ",\n  ]", "remove the comma"),
        ('"version"', '// tuned on Monday\n"version"', "remove the comments"),
    ],
    ids=range(12),
)
def test_a_faulty_export_imports_nothing(cli, write, store, old, new, message):
    path = write(EXPORT_1.read_text().replace(old, new))
    status, _, err = cli("store", "import", EXPORT_1, path)
    assert status == 1
    assert str(path) in err
    assert message in err
    assert not store.exists()
