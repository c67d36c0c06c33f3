"""What an index shows of each package."""

import tomllib

import pytest
from support import ROOT

PROJECTS = [ROOT, *sorted([*ROOT.glob("plugins/*"), *ROOT.glob("examples/ckreg-*")])]


@pytest.mark.parametrize("folder", PROJECTS, ids=lambda folder: folder.name)
def test_every_package_is_licensed_and_described(folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["license"] == "MIT"
    (name,) = project["license-files"]
    assert (folder / name).read_bytes() == (ROOT / "LICENSE").read_bytes()
    for field in "description", "readme", "authors", "keywords", "classifiers", "requires-python":
        assert project[field]
