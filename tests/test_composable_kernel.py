"""The commands on the page for Composable Kernel's users."""

import json
import re
import shlex

import pytest
from support import ROOT, factory

from ckreg.cli._cases import read_cases

PAGE = (ROOT / "docs" / "composable-kernel.md").read_text("utf-8")
COMMANDS = re.findall(r"(?m)^ckreg (.*)", PAGE.replace("\\\n", ""))
MOST_FLOPS = 5e7


def shrunk(problem):
    """Words that make its sizes small."""
    if hasattr(problem, "sizes"):
        return [f"sizes.{index}={min(size, 4)}" for index, size in problem.sizes.items()]
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
    return [
        f"{name}={[each % 67 for each in size] if isinstance(size, list) else min(size, 160)}"
        for name, size in sizes.items()
    ]


@pytest.mark.parametrize("size", ["small", pytest.param("whole", marks=pytest.mark.large)])
@pytest.mark.parametrize("index", range(len(COMMANDS)))
def test_each_command_runs(cli, monkeypatch, device, index, size):
    """A large problem is resolved as it is written, and run at smaller sizes."""
    monkeypatch.chdir(ROOT)
    line = COMMANDS[index]
    assert not re.search("[{}<>]", re.sub("'[^']*'", "", line)), "the shell would alter it"
    command, *words = shlex.split(line)
    (case,) = read_cases(factory(), shlex.split(line.split(" --")[0])[1:])
    problem = case.problem()
    assert factory().resolve(problem)
    if size == "small" and problem.describe().flops > MOST_FLOPS:
        words = [word for word in words if not re.match(r"[mnk]=|sizes\.", word)] + shrunk(problem)

    options = "--device", device, "--warmup", 0, "--repeat", 1, "--json"
    status, out, err = cli(command, *words, *options)
    assert status == 0, err
    report = json.loads(out)
    assert report["verified"] if command == "run" else all(r["seconds"] for r in report["results"])


def test_the_padding_gives_the_strides_of_the_profiler_call():
    call, command = re.search(r"# ckProfiler (.*)\nckreg profile (.*\n.*pad.*?) --", PAGE).groups()
    (case,) = read_cases(factory(), command.replace("\\", "").split())
    slots = case.problem().laid_out()[1].slots
    strides = [",".join(str(s.strides[0]) for s in slots if s.name == name) for name in "abe"]
    assert strides == call.split()[10:13]
