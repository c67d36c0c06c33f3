"""A plugin's build reads its catalog as ckreg does."""

import json
import re
import subprocess
import sys

import pytest
from support import ROOT

from ckreg.files._documents import Document

ROW = "  - {{family: mine, target: {}, name: n, params: {}}}\n"


@pytest.fixture
def generate(write, tmp_path):
    """Gives the catalog's path, the folder of generated files, and the errors."""

    def run(*params, target="cpu-generic"):
        path = write("version: 1\ninstances:\n" + "".join(ROW.format(target, p) for p in params))
        script, folder = ROOT / "native" / "cmake" / "generate.py", tmp_path / "generated"
        command = [sys.executable, "-P", script, path, "mine", folder, "--cpu-header=kernel.h"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == bool(done.stderr)
        return path, folder, done.stderr

    return run


def compiled(folder):
    rows = re.findall(r'(?m)^  \{(".*"), make_', (folder / "table.cpp").read_text())
    return [json.loads(json.loads(row)) for row in rows]


def test_the_build_and_the_loader_read_the_same_values(generate):
    values = {"1e-3": 0.001, "'1e-3'": "1e-3", "'010'": "010", "1_024": 1024, "0x10": "0x10"}
    values |= {"1:30": "1:30", "2024-01-02": "2024-01-02", ".5": 0.5, "On": True, "😀": "😀"}
    path, folder, errors = generate(*(f"{{x: {text}}}" for text in values))
    assert not errors
    expected = [{"x": value} for value in values.values()]
    assert [params for _, params in compiled(folder)] == expected
    for catalog in path, folder / "instances.yaml":
        assert [row["params"] for row in Document.read(catalog).value["instances"]] == expected
    source = (folder / "cpu-generic.cpp").read_text("utf-8")
    for constant in "auto x = 0.001;", 'string_view x = "1e-3";', 'string_view x = "😀";':
        assert constant in source


@pytest.mark.parametrize("params", ["{x: 010}", "{x: 1, x: 2}", "{x: !!str 1}", "{x: [}"])
def test_the_build_refuses_what_the_loader_does_in_the_same_words(generate, params):
    path, folder, errors = generate(params)
    with pytest.raises(ValueError, match=r"line \d") as caught:
        Document.read(path)
    assert errors == f"{caught.value}\n"
    assert not folder.exists()


def test_a_row_that_cannot_be_expanded_is_named(generate):
    assert "line 4: a row needs a family and a target" in generate("{}", "[1]")[2]


def test_a_target_in_capitals_is_compiled(generate):
    assert compiled(generate("{x: 1}", target="CPU-Generic")[1]) == [["cpu-generic", {"x": 1}]]


def test_each_distinct_row_has_one_symbol_of_its_own(generate):
    _, folder, _ = generate("{x: [a+b, a-b]}", "{m: 4}", "{n: 4}", "{n: 4}")
    structs = re.findall(r"struct (\w+)", (folder / "cpu-generic.cpp").read_text())
    assert len(structs) == len(set(structs)) == len(compiled(folder)) == 4
