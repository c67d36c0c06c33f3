"""Description files, as people save, type and mistype them."""

import itertools
import json

import numpy as np
import pytest
from support import factory

import ckreg
from ckreg.checking._samples import samples
from ckreg.files._documents import Document
from ckreg.problems import BUILT_IN, ContractionProblem, Dtypes, GroupedGemmProblem

GROUPED = "operation: grouped_gemm\ndtype: float16\nlayout: RCR\nm: [167, 183]\nn: 1000\nk: 544\n"
EXPERTS = GROUPED.replace("grouped_gemm", "grouped_gemm_fixed_nk")
CONTRACTION = "operation: contraction\ndtype: f32\nspec: oK,Kn->on\nsizes: {o: 2, n: 3, K: 4}\n"
FIELDS = {"operation": "grouped_gemm", "dtype": "f16", "layout": "RCR", "m": [167, 183]}
FIELDS |= {"n": 1000, "k": 544}

SPELLINGS = {
    "windows": GROUPED.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16": GROUPED.encode("utf-16"),
    "capitals": GROUPED.upper(),
    "small_letters": GROUPED.lower(),
    "alias": GROUPED.replace("float16", "half"),
    "each_dtype": GROUPED.replace("float16", "{a: fp16, b: F16, e: torch.float16}"),
    "exponent": GROUPED.replace("1000", "1e3"),
    "underscore": GROUPED.replace("1000", "1_000"),
    "quoted": GROUPED.replace("1000", "'1000'").replace("RCR", '" RCR "'),
    "block_list": GROUPED.replace("[167, 183]", "\n- 167  # größer\n- 183"),
    "anchor": GROUPED.replace("544", "[&k 544, *k]"),
    "markers": f"# a title\n\n---\n{GROUPED}---\n",
    "json": json.dumps(FIELDS, separators=(",", ":")),
    "json_with_tabs": json.dumps(FIELDS, indent="\t"),
    "json_after_a_tab": "\t" + json.dumps(FIELDS, separators=(",", "\n:")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_problem(write, name):
    argument = factory().read(write(SPELLINGS[name])).describe()
    assert [(t.dtype, t.shape, t.strides) for t in (*argument.a, *argument.b, *argument.e)] == [
        ("float16", (167, 544), (544, 1)),
        ("float16", (183, 544), (544, 1)),
        *[("float16", (544, 1000), (1, 544))] * 2,
        ("float16", (167, 1000), (1000, 1)),
        ("float16", (183, 1000), (1000, 1)),
    ]


def test_the_indices_of_an_einsum_keep_their_case(write):
    text = "OPERATION: Contraction\ndtype: F32\nspec: aA,Ab\nsizes: {a: 2, A: 3, b: 4}\n"
    argument = factory().read(write(text + "epilogue: [ADD]\nds: [b]")).describe()
    assert [tensor.shape for tensor in argument.inputs] == [(2, 3), (3, 4), (4,)]


def test_storage_gives_the_strides_and_the_alignment(write):
    text = GROUPED + "storage: {a: {pad: 3, offset: 1}, b: {broadcast: [1]}, e: {flip: [0]}}"
    problem = factory().read(write(text))
    for argument in problem.describe(), problem.bind():
        a, b, e = argument.a[0], argument.b[0], argument.e[0]
        assert (a.strides, b.strides, e.strides) == ((547, 1), (1, 0), (-1000, 1))
        assert a.address % 16 == 2


@pytest.mark.parametrize("schema", BUILT_IN, ids=lambda schema: schema.operation.kind)
def test_a_written_problem_reads_back(write, schema):
    def facts(problem):
        argument = problem.describe()
        tensors = [(t.shape, t.strides, t.address) for t in (*argument.inputs, *argument.outputs)]
        return argument.operation, argument.k_batch, tensors

    for problem in itertools.islice(samples(schema, 9), 60):
        assert facts(factory().read(write(problem.to_yaml()))) == facts(problem)


MISTAKES = [
    (GROUPED + "layot: RCR", "line 7: layot: unknown field 'layot' (did you mean 'layout'?)"),
    (GROUPED + "k: 32", "line 7: k: repeated field, first given on line 6"),
    (GROUPED + "K: 32", "line 7: K: repeated field, first given on line 6"),
    ('{"operation": "grouped_gemm", "m": 1,\n"m": 2}', "line 2: m: repeated field"),
    (GROUPED.replace("k: 544\n", ""), "missing field k"),
    (GROUPED.replace("operation", "op"), "missing field operation; allowed: grouped_gemm"),
    (GROUPED.replace("_gemm", "-gemm"), "(did you mean 'grouped_gemm'?)"),
    (GROUPED.replace("float16", "fp8"), "line 2: dtype: unknown dtype 'fp8'; allowed: float16"),
    (GROUPED.replace("float16", "{a: f32, b: f16}"), "line 2: dtype: a is float32 and b is"),
    (GROUPED.replace("RCR", "NT"), "line 3: layout: 'NT' is not allowed; give R"),
    (GROUPED.replace("183", "-1"), "line 4: m[1]: expected a whole number >= 0 (-1)"),
    (GROUPED.replace("183", "1.5"), "line 4: m[1]: expected a whole number"),
    (GROUPED.replace("183", "1,024"), "line 4: 024 is ambiguous"),
    (GROUPED.replace("544", "010"), "line 6: 010 is ambiguous"),
    (GROUPED.replace("544", "1:30"), "line 6: k: expected a whole number or a list"),
    (GROUPED.replace("544", "2024-13-45"), "line 6: k: expected a whole number or a list"),
    (GROUPED.replace("544", "9" * 5000), "line 6: k: "),
    (GROUPED.replace("544", "[1, 2, 3]"), "line 6: k has 3 values, but m gives 2 groups"),
    (GROUPED.replace("544", "!!python/name:os.name ''"), "line 6: YAML tags are not allowed"),
    (GROUPED.replace("n: 1000", "n:1000"), "put a colon and a plain space"),
    (f"```yaml\n{GROUPED}```", "remove the ``` lines"),
    ("// a title\n" + GROUPED, "a comment starts with #"),
    (GROUPED + "storage:\n\ta: {pad: 1}", "indent with spaces, not tabs"),
    (GROUPED + "storage:\n  a: {}\n  b: {pad: -1}", "line 9: storage.b.pad: expected"),
    (GROUPED + "storage: {x: {pad: 1}}", "line 7: storage: unknown tensor 'x'; allowed: a, b, e"),
    (GROUPED + "epilogue: [gleu]", "line 7: epilogue[0] is 'gleu'; allowed: add"),
    (GROUPED + "epilogue: [[scale, 1e999]]", "finite number"),
    (GROUPED + "epilogue: [add]\nds: [k]", "line 8: ds has the axes 'k'; allowed, each once: m, n"),
    (GROUPED + "epilogue: [add]\nds: [n]\nin_place: yes", "line 9: in_place makes the first D"),
    (GROUPED + "---\n" + GROUPED, "line 7: a second document"),
    ((GROUPED + "# größer").encode("latin-1"), "line 7: not UTF-8 text"),
    (EXPERTS + "b_extra: [gn]\nb_op: mul", "line 8: b_op is 'mul'; allowed: add, multiply"),
    (EXPERTS + "offsets_on: gpu", "line 7: offsets_on: unknown value 'gpu'; allowed: device, host"),
    (CONTRACTION.replace("n: 3, ", ""), "line 4: sizes: the index 'n' has no size"),
    (CONTRACTION.replace("->on", ",nj"), "line 3: spec 'oK,Kn,nj' has 3 operand(s)"),
    (CONTRACTION + "epilogue: add\nds: [on]", "quote text such as 'on'"),
    (GROUPED + "\x1b[0m", "line 7: remove the control character U+001B"),
    ('{"a": 1,\r\n"b": "\\ud83d"}', 'line 2: "\\ud83d" escapes half of a character'),
    ('{"a": 1,\r"b": "\\ud83d"}', 'line 2: "\\ud83d" escapes half of a'),
    (GROUPED + "# 😀\nds: *bias", "line 8: *bias names no anchor"),
    (GROUPED + "x: &a 1\ny: &a 2", "line 8: &a is repeated"),
    (GROUPED + "storage: {<<: 1}", "line 7: << must name a mapping"),
    (GROUPED + "x: {{a}}", "line 7: a field's name must be text"),
    (GROUPED + "x: !!map {}", "line 7: YAML tags are not"),
    ("", "the file is empty"),
    ("- 1", "no fields found"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[pair[1][:40] for pair in MISTAKES])
def test_a_mistake_is_named_with_its_file_and_line(write, text, message):
    path = write(text)
    with pytest.raises(ckreg.FileError) as caught:
        factory().read(path)
    assert str(caught.value).startswith(str(path))
    assert message in str(caught.value)
    assert len(str(caught.value)) < len(str(path)) + 300


def tenfold(link):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {link.replace('@', f'*a{i}, ' * 10)}\n" for i in range(9)
    )


PAST_A_LIMIT = {
    "size": ("#" * 4 * 2**20 + "\n", "larger than the limit of 4 MiB"),
    "depth": ("x: " + "[" * 32 + "]" * 32, "nested deeper than the limit of 32"),
    "great_depth": ("x: " + "[" * 100_000, "nested deeper than the limit of 32"),
    "depth_by_alias": (f"x: &x {'[' * 20}{']' * 20}\ny: {'[' * 20}*x{']' * 20}", "nested deeper"),
    "aliases": (tenfold("[@]"), "expands past the limit of 1,000,000 values"),
    "merges": (tenfold("{<<: [@]}"), "expands past the limit of 1,000,000 values"),
    "many_merges": (
        f"x: &x {dict.fromkeys(range(20_000), 1)}\ny: [{'{<<: *x}, ' * 20_000}]",
        "expands past the limit of 1,000,000 values",
    ),
    "cycle": ("x: &x [*x]", r"\*x names no anchor"),
    "long_aliases": (f"x: &x {'a' * 2**20}\ny: [{'*x, ' * 16}]", "limit of 16,777,216 characters"),
    "tags": ("".join(f"%TAG !t{i}! x\n" for i in range(200_000)) + "---", "tags are not allowed"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_the_limits_of_descriptions_and_catalogs(write, name):
    text, message = PAST_A_LIMIT[name]
    with pytest.raises(ckreg.FileError, match=message):
        factory().read(write(text))
    with pytest.raises(ckreg.FileError, match=message):
        ckreg.Factory(factory().registry, catalog=write(text))


def test_files_at_the_limits_are_read(write):
    assert factory().read(write(GROUPED.ljust(4 * 2**20, "#"))).k == 544
    with pytest.raises(ckreg.FileError, match="unknown field 'x'"):
        factory().read(write(GROUPED + "x: " + "[" * 31 + "]" * 31))


def test_groups_count_towards_the_limit_of_values(write):
    text = GROUPED.replace("[167, 183]", "1") + "groups: 250001\nepilogue: add"
    with pytest.raises(ckreg.FileError, match="past the limit of 1,000,000 values"):
        factory().read(write(text))


# Each would take hours if its time were quadratic.
LONG = {
    "blank_lines": ("\n" * 4_000_000 + "m: [", "line 4000002: not valid YAML"),
    "lines_of_spaces": (" \r\n" * 1_000_000 + "m: [", "line 1000002: not valid YAML"),
    "spec": (CONTRACTION.replace("oK,", "o" * 2**20 + ","), "past the limit of 1,000$"),
    "dots": (
        f"operation: contraction\ndtype: f32\nspec: ...,...\nsizes: {{...: {[1] * 50_000}}}",
        "line 3: spec: a has 50,000 axes, past the limit of 64",
    ),
    "flips": (GROUPED + f"storage: {{a: {{flip: {[0] * 65}}}}}", "line 7: storage.a.flip: .* 64"),
    "dtype": (GROUPED.replace("float16", "x" * 2**20), "line 2: dtype: .*; allowed: float16"),
}


@pytest.mark.parametrize("name", LONG)
def test_long_input_gets_a_short_refusal(write, name):
    text, message = LONG[name]
    with pytest.raises(ckreg.FileError, match=message) as caught:
        factory().read(write(text))
    assert len(str(caught.value)) < 1000


def test_the_limits_of_an_einsum():
    ones = np.ones([1] * 64)
    assert ckreg.contract("...,...".ljust(1000), ones, ones).shape == ones.shape
    with pytest.raises(ckreg.ArgumentError, match="1,001 characters, past the limit of 1,000"):
        ckreg.contract("...,...".ljust(1001), ones, ones)
    for spec in "...,i", "...,i->...i":
        with pytest.raises(ckreg.ArgumentError, match="the result has 65 axes"):
            ckreg.contract(spec, ones, np.ones(2))


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_means_what_the_json_module_reads(escaped, encoding):
    texts = ["😀", "\\ud83d\\ude00", "\x7f\x85\u2028 \ufffe", '"[{,:}]" # \\', "", "010", "yes"]
    value = {"😀": texts, "k" * 2000: [[], {}, None, True, -0.0, 1e-7, 1e22, -12]}
    text = json.dumps(value, ensure_ascii=escaped, indent="\t")
    assert Document("file", text.encode(encoding)).value == value


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("dtype: {a: bf16, b: int8}", {"dtype": {"a": "bf16", "b": "int8"}}),
        ("dtype: {a: float16, e: f32}", {"dtype": Dtypes(np.float16, e="F32")}),
        ("dtype: float32", {"dtype": np.dtype("float32")}),
        ("m: [1, 2]", {"m": (1, np.int64(2))}),
        ("m: [1, 2]", {"m": np.array([1, 2])}),
        ("m: [1, 2]", {"m": range(1, 3)}),
        ("k: 1e3", {"k": 1e3}),
        ("layout: rcr", {"layout": "RCR"}),
        ("epilogue: [[scale, 2], relu]", {"epilogue": (("scale", 2), "ReLU")}),
        ("storage: {a: {pad: 1}}", {"storage": {"A": {"pad": 1}}}),
        ("epilogue: add\nds: [{axes: nm}]", {"epilogue": "add", "ds": [{"axes": "nm"}]}),
    ],
)
def test_a_problem_made_in_python_is_its_file(write, line, fields):
    others = {"dtype": "f16", "m": 2, "n": 3, "k": 4}
    lines = [f"{key}: {x}" for key, x in others.items() if key not in fields]
    read = factory().read(write("\n".join(["operation: grouped_gemm", line, *lines])))
    made = GroupedGemmProblem(**others | fields)
    assert made == read
    assert made.describe().operation == read.describe().operation


def test_a_problem_takes_torchs_dtypes_and_keeps_the_case_of_indices(torch):
    problem = ContractionProblem(dtype=torch.bfloat16, spec="aA,A", sizes={"a": 2, "A": 3})
    assert (problem.describe().a.dtype, problem.describe().a.shape) == ("bfloat16", (2, 3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": [1, -1]}, r"m\[1\]: expected a whole number >= 0"),
        ({"dtype": {"a": "f16", "c": "f16"}}, "dtype.c: unknown field 'c'"),
        ({"dtype": {"a": "f16", "A": "f32"}}, "dtype: a field is repeated"),
        ({"groups": 0}, "groups: expected a whole number >= 1"),
        ({"in_place": "maybe"}, "in_place: expected true or false"),
        ({"storage": {"a": ckreg.Storage(step=0)}}, "storage.a.step: expected"),
        ({"k": object()}, "k: a description cannot hold"),
    ],
)
def test_a_mistake_in_a_problem_made_in_python(fields, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        GroupedGemmProblem(**{"dtype": "f16", "m": 2, "n": 3, "k": 4} | fields)
