"""Problems as words, on standard input and in a CSV, and sweeps over them."""

import csv
import io
import json
import signal

import pytest
from sample_plugins import source_of
from support import ROOT, factory

import ckreg
from ckreg.cli import _profile
from ckreg.cli._cases import read_cases
from ckreg.files._tables import csv_text
from ckreg.problems import ContractionProblem, GroupedGemmProblem
from ckreg.tuning._store import user_store

SMALL = "operation: grouped_gemm\ndtype: float32\nm: [5, 9]\nn: 8\nk: 12\n"
KIND = "operation=grouped_gemm", "dtype=float32"
QUICK = "--warmup", 0, "--repeat", 1
CLEAN = 'm,n,k,k_batch\n"[5,9]",8,12,\n3,16,1000,2\n'


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path, store):
    monkeypatch.chdir(tmp_path)


def problems(*words):
    return [case.problem() for case in read_cases(factory(), list(map(str, words)))]


def grouped(**fields):
    return GroupedGemmProblem(**{"dtype": "float32", "m": [5, 9], "n": 8, "k": 12} | fields)


def test_words_are_a_description_or_change_one(write):
    assert problems(*KIND, "M=[5,9]", "n=8", "k=12") == [grouped()]
    files = write(SMALL.upper()), write(SMALL.replace("8", "7"), "other.yaml")
    assert problems("k=1e3", *files) == [grouped(k=1000), grouped(n=7, k=1000)]
    assert problems(files[0], "dtype.e=f16") == [grouped(dtype={"a": "float32", "e": "f16"})]
    (int4,) = problems(files[0], "format.zeros=true", "format=int4")
    assert int4 == grouped(format={"name": "int4", "zeros": True})


def test_a_word_changes_only_the_part_that_it_names(write):
    shared = write(SMALL + "storage: {a: &both {offset: 1}, b: *both}")
    storage = {"a": {"offset": 1, "pad": 2}, "b": {"offset": 1}}
    assert problems(shared, "storage.A.pad=2") == [grouped(storage=storage)]
    words = "operation=contraction", "dtype=f32", "spec=...kK,K->...k", "sizes={k: 2, K: 3}"
    sizes = {"k": 2, "K": 5, "...": [4]}
    assert problems(*words, "sizes.K=5", "sizes....=[4]") == [
        ContractionProblem(dtype="f32", spec="...kK,K->...k", sizes=sizes)
    ]


@pytest.mark.parametrize("name", ["k=4", "k=4.yaml", "k=4/problem"])
def test_a_file_may_have_an_equals_sign_in_its_name(write, name):
    write(SMALL, name)
    assert problems(name, "n=3") == [grouped(n=3)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("layuot=RCR", "the command line: layuot: unknown field 'layuot' (did you mean 'layout'?)"),
        ("k=many", "the command line: k: expected a whole number"),
        ("m=[1, 2]", "m=[1,: a bracket is not closed. The shell splits"),
        ("m=167,183", "lists as [16,128]"),
        ("dtype=a:f16 dtype=b:i8", "If the shell expanded braces"),
        ("dtype={a:f16}", "needs a space after each colon"),
        ("spec=mk,kn-", "the shell took the >"),
        ("k=", "no value after the ="),
        ("k = 4", "one word, with no spaces"),
        ("k=8.yaml", "k=8.yaml: No such file"),
        ("- -", "can be read only once"),
        ("sizes.xlsx", "save the sheet as CSV"),
        ("storage.a.pad=[1,2,3]", "storage.a.pad is a list of 3, but there are 2 groups"),
        ("storage.a.pad=[1]", "storage.a.pad is a list of 1, but there are 2 groups"),
        ("storage.a.pad=[1,-2]", "storage.a.pad[1]: expected"),
        ("operation=grouped_gemm_fixed_nk storage.b.pad=[1,2]", "but b is one tensor"),
    ],
)
def test_a_mistake_in_a_word(cli, write, words, message):
    status, out, err = cli("run", write(SMALL), *words.split())
    assert (status, out) == (1, "")
    assert message in err


def test_a_mistake_in_the_file_keeps_its_line(cli, write):
    path = write(SMALL + "storage:\n  a:\n    step: 0\n")
    assert "line 8: storage.a.step" in cli("run", path, "storage.a.pad=1")[2]


def test_each_group_has_its_own_padding(device):
    problem = grouped(layout="RCR", storage={"a": {"pad": [0, 4]}, "e": {"pad": (3, 0)}})
    slots = problem.laid_out()[1].slots
    strides = [[slot.strides for slot in slots if slot.name == name] for name in "ae"]
    assert strides == [[(12, 1), (16, 1)], [(11, 1), (8, 1)]]
    instances = factory().resolve(problem.describe(device))
    assert ckreg.check(factory=factory(), instances=instances, problems=[problem])


@pytest.mark.parametrize("text", [SMALL, json.dumps({"m": [5, 9], "n": 8, "k": 12}), CLEAN])
def test_standard_input(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-8-sig"))))
    assert problems("-", *KIND)[0] == grouped()


SAVED = {
    "clean": CLEAN,
    "excel": "\ufeffM;N;K;K Batch\r\n[5,9];8;12;\r\n;;;\r\n3;16;1000;2\r\n;;;\r\n",
    "unicode_text": "m\tn\tk\tk_batch\n[5, 9]\t8\t12\n3\t16\t1000\t2".encode("utf-16"),
    "titled": "sep=;\nSizes, as of May\n;;;\nm;n;k;k_batch\n[5,9];8;12\n3;16;1000;2\n",
    "typed": '\n m , n , k , k-batch,\r"[5,9]", 8, 12\r  \r3, 16.0, 1E+03, "2",\r',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_it_is_saved(write, name):
    cases = read_cases(factory(), [str(write(SAVED[name], "sizes.CSV")), *KIND])
    assert [case.problem() for case in cases] == [grouped(), grouped(m=3, n=16, k=1000, k_batch=2)]
    assert [case.cells for case in cases] == ["m=[5,9] n=8 k=12", "m=3 n=16 k=1000 k_batch=2"]


@pytest.mark.parametrize("command", ["profile", "tune", "run"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("4;8;1.000", "k: '1.000' is ambiguous"),
        ("4;8;1,024", "k: '1,024' is ambiguous"),
        ("4;8;1\xa0024", "is ambiguous"),
        ("[4,2.000];8;8", "m: '[4,2.000]' is ambiguous"),
        ("4;8;#N/A", "k: '#N/A' is no value"),
        ("4;-;8", "n: '-' is no value"),
        ("4;8;", "missing field k"),
        ("4;8;8;f32;8", "column 5 has '8' but no name"),
        ('4;8;"8', "not valid CSV"),
        ("1e9;1e6;8;f32", "GiB"),
        ("4;8;8;cfloat", "no instance supports"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_timed(cli, write, store, command, row, message):
    last = row if row.count(";") > 2 else f"{row};f32"
    write(f"m;n;k;dtype\n4;8;8;f32\n\n{last}\n", "s.csv")
    catalog = write("instances: [xdl_grouped/cpu-generic/packed-4x12]")
    status, out, err = cli(command, "s.csv", KIND[0], "--catalog", catalog, "--json")
    assert (status, out, store.exists()) == (1, "", False)
    assert err.startswith("ckreg: s.csv, line 4")
    assert message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("m,n,k\n", "no row below the header"),
        ("4,5,6\nm,n,k\n1,2,3", "line 1: '4, 5, 6' names no field"),
        ("Sizes\n\nm,n,k\n1,2,x", "line 4: k: "),
        ("m,n,k,M\n1,2,3,4", "the column m is repeated"),
        ("m,n,k,layuot\n1,2,3,RCR", "did you mean 'layout'"),
        ("m,n,k,top_k\n1,2,3,4", "line 2: top_k: unknown field"),
        ("m,n,k\n[1,2],2,3", "needs quotes"),
        ("m,n,k,größe\n1,2,3,x".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_csv(cli, write, text, message):
    status, _, err = cli("resolve", write(text, "s.csv"), *KIND)
    assert status == 1
    assert message in err


def test_a_sweep_repeats_its_columns_and_compares_with_the_vendor(cli, write):
    write("Name;M;N;K;k_batch\n=1+1;[5,9];8;12;\n3-4;3;16;10;2\n", "s.csv")
    status, out, err = cli("profile", "s.csv", *KIND, "n=4", *QUICK, "--csv")
    assert status == 0
    assert "only a label: 'Name'" in err
    assert "[2/2] s.csv, line 3: Name=3-4 m=3 n=4 k=10 k_batch=2" in err
    header, *lines = csv.reader(out.splitlines())
    alone = cli("profile", write(SMALL), *QUICK, "--csv")[1].splitlines()[0]
    assert alone == "instance,k_batch,chosen,seconds,tflops,gbps,largest_error,fault,speedup"
    assert header == ["Name", "m", "n", "k", *alone.split(",")]
    assert {(*line[:4], line[5]) for line in lines} == {
        ("'=1+1", "[5,9]", "4", "12", "1"),
        ("'3-4", "3", "4", "10", "2"),
    }
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    vendor = {r["m"]: float(r["seconds"]) for r in rows if r["instance"].startswith("vendor/")}
    for row in rows:
        assert float(row["speedup"]) == pytest.approx(vendor[row["m"]] / float(row["seconds"]))


def test_text_stays_text_in_a_spreadsheet():
    risky = ["=A1", "+1", "-x", "@SUM(1)", " =A1", "3-4", "1/2", "007", "1e5", "Mar1", "TRUE", "9%"]
    plain = ["[5,9]", "ij,jk->ik", "7B", "12", "e", "marlin", "vendor/sm_80/contraction"]
    (cells,) = csv.reader([csv_text([[*risky, *plain, "a;=A1", -1.5]])])
    assert cells == [*(f"'{text}" for text in risky), *plain, "a;'=A1", "-1.5"]


def test_the_table_and_the_chart_of_a_sweep(cli, write, tmp_path):
    pytest.importorskip("matplotlib")
    write("name,m,n,k\n$x^^$,4,8,12\nb,0,8,12", "s.csv")
    status, out, _ = cli("profile", "s.csv", *KIND, *QUICK, "--plot", "chart.svg")
    assert (status, out.count("chosen"), out.count("vendor/")) == (0, 2, 2)
    chart = (tmp_path / "chart.svg").read_text()
    for title in "name=$x^^$ m=4 n=8 k=12", "name=b m=0 n=8 k=12":
        assert title in out.splitlines()
        assert title in chart


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("options", [[], ["--csv"], ["--json"]])
def test_an_interrupted_sweep_keeps_its_finished_rows(cli, write, monkeypatch, options, stop):
    measure = _profile._measure

    def stopping(bench, *others):
        if bench.argument.k_batch == 2:
            signal.raise_signal(stop)
        return measure(bench, *others)

    monkeypatch.setattr(_profile, "_measure", stopping)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    status, out, err = cli("profile", write(CLEAN, "s.csv"), *KIND, *QUICK, *options)
    signal.signal(signal.SIGINT, before)
    assert status == 130
    assert "interrupted after 1 of 2 problems" in err
    assert "vendor/cpu-generic/grouped_gemm" in out
    if options == ["--json"]:
        assert [each["line"] for each in json.loads(out)] == [2]


def test_a_wrong_result_does_not_stop_a_sweep(cli, write, install):
    install("wrong", source_of("wrong", "def multiply(self, a, b, e, k_batch): e[...] = 0.5"))
    status, out, err = cli("profile", write(CLEAN, "s.csv"), *KIND, *QUICK)
    assert (status, out.count("WRONG")) == (1, 2)
    assert "line 3: wrong/cpu-generic/only is wrong" in err


def test_every_command_takes_the_same_file(cli, write):
    def report(*arguments):
        status, out, err = cli(*arguments, write(CLEAN, "s.csv"), *KIND, "--json")
        assert status == 0, err
        return json.loads(out)

    assert [each["verified"] for each in report("run", *QUICK)] == [True, True]
    assert "passed" in {each["status"] for each in report("check")}
    tuned = report("tune", "--budget", 0)
    assert [each["problem"]["m"] for each in tuned] == [[5, 9], 3]
    for resolved, winner in zip(report("resolve"), tuned, strict=True):
        best = next(each for each in resolved["results"] if each["target"].startswith("cpu"))
        assert (best["id"], best["source"]) == (winner["instance"], "tuned")
    untuned = {each["timed"][each["untuned"]] for each in tuned}
    assert {entry.untuned_seconds for entry in user_store().entries()} == untuned


def test_the_example_is_a_sweep_of_ten_sizes():
    assert len(problems(ROOT / "examples" / "sizes.csv", *KIND)) == 10
