"""ckreg profile and ckreg tune."""

import csv
import json

import pytest
from msgspec.structs import replace
from sample_plugins import source_of
from support import factory

pytestmark = pytest.mark.usefixtures("store")

SMALL = "operation: grouped_gemm\ndtype: float32\nm: [5, 9]\nn: 8\nk: 12\n"
QUICK = "--warmup", 0, "--repeat", 1
WRONG = source_of("wrong", "def multiply(self, a, b, e, k_batch): e[...] = a @ b + 0.5")
CHOOSY = source_of(
    "choosy",
    "def is_supported_argument(self, x): return ckreg.Support(x.k_batch == 1, 'has no split-K')",
)


def test_profile_times_every_instance_and_split(cli, write, device):
    path = write(SMALL.replace("float32", "float16").replace("12", "256"))
    options = "--device", device, "--init", "integer", "--k-batch", "1,2", "--k-batch", 4
    status, out, err = cli("profile", path, *options, *QUICK, "--json")
    assert (status, err) == (0, "")
    rows = json.loads(out)["results"]
    splits = {k: replace(factory().read(path), k_batch=k).describe(device) for k in (1, 2, 4)}
    instances = factory().resolve(splits[1])
    assert sorted((row["instance"], row["k_batch"]) for row in rows) == sorted(
        (each.id, k_batch) for k_batch in splits for each in factory().resolve(splits[k_batch])
    )
    assert rows == sorted(rows, key=lambda row: row["seconds"])
    assert [r["instance"] for r in rows if r["chosen"] and r["k_batch"] == 1] == [instances[0].id]
    for row in rows:
        assert (row["fault"], row["largest_error"]) == (None, 0)
        assert row["tflops"] * row["seconds"] * 1e12 == pytest.approx(2 * 14 * 8 * 256)
        assert row["gbps"] * row["seconds"] * 1e9 == pytest.approx(2 * (30 * 256 + 14 * 8))


def test_profile_shows_refusals_and_fails_on_a_wrong_result(cli, write, install):
    install("wrong", WRONG)
    install("choosy", CHOOSY)
    status, out, err = cli("profile", write(SMALL), "--k-batch", "2,3", *QUICK)
    assert status == 1
    assert "wrong/cpu-generic/only is wrong: out[0][0, 0] is" in err
    table, refusals = out.split("\n\n", 1)
    assert table.splitlines()[-1].split()[2:] == ["-", "-", "-", "0.5", "-", "WRONG"]
    assert "Refused: has no split-K\n  choosy/cpu-generic/only\n" in refusals

    rows = list(csv.DictReader(cli("profile", write(SMALL), *QUICK, "--csv")[1].splitlines()))
    assert [row["instance"] for row in rows if row["fault"]] == ["wrong/cpu-generic/only"]


def test_profile_draws_a_chart(cli, write, install, tmp_path):
    pytest.importorskip("matplotlib")
    install("wrong", WRONG)
    cli("profile", write(SMALL, "$x^^$.yaml"), *QUICK, "--plot", tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    for text in "$x^^$.yaml on", "ms, chosen", "wrong result", "xdl_grouped/cpu-generic":
        assert text in chart


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--k-batch", "two"], "expected numbers such as 1,2,4"),
        (["--k-batch", "0"], "k_batch is 0"),
        (["--json", "--csv"], "not both"),
        (["--plot", "chart.docx"], "must end in .png"),
        (["--plot", "absent/chart.png"], "no folder absent"),
        (["--device", "tpu"], "unknown device"),
    ],
)
def test_profile_refuses_bad_options_at_once(cli, write, options, message):
    status, out, err = cli("profile", write(SMALL), *options)
    assert (status, out) == (1, "")
    assert message in err


def test_tune_stores_a_winner_for_each_file(cli, write, install, device):
    install("wrong", WRONG)
    texts = SMALL, SMALL.replace("grouped_gemm", "grouped_gemm_fixed_nk")
    paths = [write(text, f"{i}.yaml") for i, text in enumerate(texts)]
    status, out, err = cli("tune", *paths, "--device", device, "--budget", 30, "--json")
    assert status == 0
    assert ("disqualified wrong/cpu-generic/only" in err) == (device == "cpu")
    for path, report in zip(paths, json.loads(out), strict=True):
        assert report["stored"]
        assert report["untuned"] in report["timed"]
        target = report["instance"].split("/")[1]
        explained = cli("resolve", path, "--explain", "--target", target)[1]
        assert f"Chosen: {report['instance']} (tuned" in explained


def test_tune_reads_every_file_before_it_starts(cli, write, store):
    status, _, err = cli("tune", write(SMALL, "good.yaml"), write("operation: gemm", "bad.yaml"))
    assert status == 1
    assert "bad.yaml, line 1" in err
    assert not store.exists()
