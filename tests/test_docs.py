"""The code in the docs is code that runs."""

import re
import shlex

import pytest
from support import ROOT, factory

DOCS = ROOT / "docs"


def blocks(page, language):
    """Each block of code, after the path of the file that it quotes, if it quotes one."""
    pattern = rf"(?ms)^(?:<!-- (\S+) -->\n)?```{language}\n(.*?)^```$"
    return re.findall(pattern, (DOCS / page).read_text("utf-8"))


def test_the_tutorial_quotes_the_projects_that_are_tested():
    assert all(path for path, _ in blocks("plugins.md", "(?!sh)[a-z]+"))
    for page in "plugins.md", "descriptions.md":
        quoted = [(path, code) for path, code in blocks(page, "[a-z]+") if path]
        assert quoted
        for path, code in quoted:
            assert code in (ROOT / path).read_text("utf-8"), f"{page} misquotes {path}"


@pytest.mark.parametrize("page", ["api.md", "einsum.md", "hooks.md", "quantized.md", "vendor.md"])
def test_the_python_examples_run(page):
    names = {}
    exec("\n".join(code for _, code in blocks(page, "python")), names)
    assert names["e"].size


def test_the_torch_examples_run(torch):
    (_, operations), *_ = blocks("torch.md", "python")
    names = {}
    exec(operations, names)
    assert names["w"].grad.any()


def test_the_descriptions_resolve(write):
    pages = "descriptions.md", "quantized.md"
    problems = [code for page in pages for path, code in blocks(page, "yaml") if not path]
    assert problems
    for text in problems:
        assert factory().resolve(factory().read(write(text)))


def test_the_commands_run(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(code for _, code in blocks("cli.md", "sh"))
    for command in re.findall(r"(?m)^ckreg (?!.*layers.csv).*", text):
        status, out, err = cli(*shlex.split(command)[1:])
        assert status == 0, err
        assert out


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
