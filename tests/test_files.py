"""No write destroys a good file, or leaves half of one."""

import errno
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from ckreg.tuning._store import Entry, Store, user_store

FIXTURES = ROOT / "tests" / "fixtures"
SMALL = "operation: grouped_gemm\ndtype: float32\nm: 5\nn: 8\nk: 12\n"


@pytest.fixture
def folder(store, tmp_path, monkeypatch):
    """The working folder, which is empty. The store has three entries."""
    store.parent.mkdir()
    shutil.copy(FIXTURES / "tuned-9e9346a.sqlite3", store)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def on_a_full_disk(*arguments, first=""):
    """The errors of the command, in a process whose files cannot grow past 100 bytes."""
    code = f"""
import resource, ckreg.cli
{first}
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
ckreg.cli.main()
"""
    command = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return done.stderr


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_export_on_a_full_disk_keeps_the_old_one(cli, folder):
    assert cli("store", "export", "fleet.json")[0] == 0
    before = contents(folder)
    assert on_a_full_disk("store", "export", "fleet.json") == (
        "ckreg: fleet.json cannot be written: File too large; the file is left as it was\n"
    )
    assert "new.json cannot be written" in on_a_full_disk("store", "export", "new.json")
    assert contents(folder) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_error(folder, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "ckreg", "store", "export"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "ckreg: [Errno 28] No space left on device\n")


def test_a_chart_on_a_full_disk_keeps_the_old_one(folder, write):
    pytest.importorskip("matplotlib")
    (folder / "chart.svg").write_bytes(b"the old chart")
    arguments = "profile", write(SMALL), "--repeat", 1, "--plot", "chart.svg"
    errors = on_a_full_disk(*arguments, first="import matplotlib.figure")
    assert "chart.svg cannot be written" in errors
    assert contents(folder) == {"chart.svg": b"the old chart"}


def test_a_plugin_project_appears_whole_or_not_at_all(cli, folder):
    assert "ckreg-mine cannot be written" in on_a_full_disk("new-plugin", "mine")
    assert not os.listdir(folder)
    assert cli("new-plugin", "mine")[0] == 0
    assert (folder / "ckreg-mine").stat().st_mode == folder.stat().st_mode


@pytest.mark.parametrize("command", [["clear"], ["import", FIXTURES / "tuning-v1.json"]])
def test_a_store_on_a_full_disk_keeps_its_entries(folder, store, command):
    before = user_store().entries()
    assert f"{store} cannot be written" in on_a_full_disk("store", *command)
    assert user_store().entries() == before


def test_a_new_store_on_a_full_disk_is_not_left_damaged(cli, store):
    command = "store", "import", FIXTURES / "tuning-v1.json"
    assert f"{store} cannot be written" in on_a_full_disk(*command)
    assert cli(*command)[:2] == (0, "imported 3 entries\n")
    assert os.listdir(store.parent) == [store.name]


def test_a_disk_that_is_found_full_only_when_flushed(cli, folder, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (folder / "fleet.json").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    assert "fleet.json cannot be written: No space" in cli("store", "export", "fleet.json")[2]
    assert contents(folder) == {"fleet.json": b"old"}


def test_an_export_keeps_a_link_and_the_permissions(cli, folder):
    real, link = folder / ("n" * 255), folder / "link.json"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real.name)
    assert cli("store", "export", link)[0] == 0
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == (cli("store", "export")[1], 0o640)


def test_an_export_leaves_a_read_only_file(cli, folder, monkeypatch):
    (folder / "fleet.json").write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # even for root
    assert "Permission denied" in cli("store", "export", "fleet.json")[2]
    assert contents(folder) == {"fleet.json": b"old"}


def test_an_export_goes_into_a_pipe(cli, folder):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert cli("store", "export", "pipe")[0] == 0
        assert pipe.read() == cli("store", "export")[1]


def test_an_export_over_a_hard_link_leaves_the_store(cli, folder, store):
    os.link(store, "backup")
    assert cli("store", "export", "backup")[0] == 0
    assert len(user_store().entries()) == 3


def test_a_folder_without_links_or_permissions_holds_a_store(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    for function in "link", "symlink", "chmod", "chown":
        monkeypatch.setattr(os, function, refuse)
    entry = Entry(*"abcdefgh", 1.0)
    assert Store(tmp_path / "tuning.sqlite3").remember(entry)
    assert Store(tmp_path / "tuning.sqlite3").entries() == [entry]


def test_a_store_that_appears_meanwhile_is_not_replaced(folder):
    user_store()._create()
    assert len(user_store().entries()) == 3


def test_the_journal_of_a_deleted_store_does_not_reach_the_next(folder, store):
    code = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
rows = ([str(i) * 99] for i in range(2000))
database.executemany("INSERT INTO choices VALUES (?, '', '', '', '', '', '', '', 0)", rows)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code, store], check=True)
    store.unlink()
    assert os.listdir(store.parent) == [f"{store.name}-journal"]
    user_store().add([entry := Entry(*"abcdefgh", 1.0)])
    assert user_store().entries() == [entry]
