"""Every block of code in the docs runs, in the order of its page.

A comment on the line before a block says otherwise: `<!-- PATH -->` quotes that file,
`<!-- save: NAME -->` is a file for later blocks, and `<!-- tested by PATH -->` is run there.
"""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import PAGES, blocks, commands
from support import ROOT, factory

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# What a block needs if it holds these words.
OPTIONAL = {
    "torch": "torch",
    "transformers": "transformers",
    "benchmarks": "torch",
    "ckreg compile": "triton",
    "--plot": "matplotlib",
}
SLOW = "ckreg compile", "benchmarks"


def each_page(*languages):
    def marks(page):
        code = [block.code for block in blocks(page, *languages) if not block.note]
        return [pytest.mark.large] * any(word in "".join(code) for word in SLOW)

    pages = [page for page in PAGES if any(not block.note for block in blocks(page, *languages))]
    return pytest.mark.parametrize("page", [pytest.param(p, marks=marks(p)) for p in pages])


def to_run(page, *languages):
    for block in blocks(page):
        if block.note.startswith("save: "):
            Path(block.note.removeprefix("save: ")).write_text(block.code, "utf-8")
        elif not block.note and block.language in languages:
            for word, package in OPTIONAL.items():
                if word in block.code and not importlib.util.find_spec(package):
                    pytest.skip(f"the rest of the page needs {package}")
            yield block


@pytest.fixture
def checkout(monkeypatch, tmp_path, store):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)


def save_tiny_model():
    """transformers takes a folder of the model's name before it downloads anything."""
    import tokenizers
    import transformers

    words = {word: i for i, word in enumerate(["?", "The", "capital", "of", "France", "is"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(MODEL)
    config = transformers.GraniteMoeConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.GraniteMoeForCausalLM(config).save_pretrained(MODEL)


@contextlib.contextmanager
def one_rank():
    from torch import distributed

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@each_page("python")
def test_the_python_runs(page, checkout, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {}
    for block in to_run(page, "python"):
        if MODEL in block.code:
            save_tiny_model()
        with one_rank() if "init_process_group" in block.code else contextlib.nullcontext():
            exec(compile("\n" * block.line + block.code, ROOT / page, "exec"), names)


@each_page("sh", "console")
def test_the_commands_run(page, checkout, cli):
    def run(command):
        words = shlex.split(command, comments=True)
        if words[0] == "ckreg" and words[1] != "compile" and not {"|", "<", ">"} & {*words}:
            return cli(*words[1:])
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(
            shell, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    for block in to_run(page, "sh", "console"):
        for command, shown in commands(block):
            status, out, err = run(command)
            assert status == 0, f"{command}\n{err}"
            if shown:  # the heading, since the rest depends on the machine
                assert out.splitlines()[0].split() == shown[0].split(), command


@each_page("yaml")
def test_the_descriptions_resolve(page, checkout, write):
    for block in to_run(page, "yaml"):
        assert factory().resolve(factory().read(write(block.code)))


def test_the_saved_configuration_has_the_fields_shown():
    (block,) = blocks("docs/experts.md", "json")
    file = ROOT / "tests/fixtures/quantized-v1/config.json"
    texts = f"{{{block.code}}}", file.read_text("utf-8")
    shown, saved = (json.loads(text)["quantization_config"] for text in texts)
    assert shown.pop("groups")[0].keys() == saved.pop("groups")[0].keys()
    assert shown == saved


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_left_out(page):
    found = blocks(page)
    assert 2 * len(found) == (ROOT / page).read_text("utf-8").count("```")
    for block in found:
        where = f"{page}:{block.line}"
        if not block.note:
            assert block.language in ("python", "sh", "console", "yaml"), where
        elif block.note == "tested by .ci/run":
            script = (ROOT / ".ci/run").read_text("utf-8")
            assert all(f"\n{line.split(' #')[0].strip()}" in script for line, _ in commands(block))
        elif block.note.startswith("tested by "):
            assert (ROOT / block.note.removeprefix("tested by ")).exists(), where
        elif not block.note.startswith("save: "):
            assert block.code in (ROOT / block.note).read_text("utf-8"), f"{where} misquotes"


def prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(ROOT / page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), f"{page} links to {target}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target).lower())
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page} links to {target.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links("README.md")}
    assert {page for page in PAGES if (ROOT / page).resolve() not in linked} == {"README.md"}
