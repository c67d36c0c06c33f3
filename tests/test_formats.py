"""What a Quantized means, how one is made, and how it is handed to a family."""

import copy
import itertools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, bfloat16, factory, run_alone, whole

import ckreg
from ckreg.checking._samples import samples
from ckreg.checking._verify import Expected
from ckreg.cores import FORMAT_FEATURES
from ckreg.problems import ExpertLayerProblem, GroupedGemmFixedNKProblem, GroupedGemmProblem
from ckreg.tuning._keys import key_of

fp8 = ml_dtypes.float8_e4m3fn
BYTES = np.arange(256, dtype=np.uint8)
WAYS = [
    ("int8", None, False),
    ("fp8", None, False),
    ("fp8", (1, 128), False),
    ("mxfp4", None, False),
    ("int4", None, False),
    ("int4", (1, 32), True),
]
each_way = pytest.mark.parametrize(("format", "block", "zeros"), WAYS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def spread(q, member):
    """A scale or a zero for each element."""
    (rows, depth), (n, k) = q.block, q.shape[-2:]
    return member.astype(np.float32).repeat(rows, -2).repeat(depth, -1)[..., :n, :k]


def nibbles(values):
    return np.stack([values % 16, values // 16], -1).reshape(*values.shape[:-1], -1)


def test_bytes_mean_what_the_formats_say():
    def meaning(format, values, scale, *zero):
        members = (np.array([each], np.uint8) for each in (values, *zero))
        scale = np.array([[scale]], np.uint8 if format == "mxfp4" else np.float32)
        return ckreg.Quantized(format, next(members), scale, *members).dequantize()[0].tolist()

    assert meaning("fp8", [0x38, 0x7E, 0x01, 0xC4], 2) == [2, 896, 2**-8, -6]
    assert np.isnan(meaning("fp8", [0x7F, 0xFF], 1)).all()
    assert meaning("mxfp4", [0x71, 0x5A], 129) == [2, 24, -4, 12]
    assert meaning("mxfp4", [0x12], 0) == [2.0**-127, 2.0**-128]
    assert meaning("mxfp4", [0x91], 255) == [np.inf, -np.inf]
    assert meaning("int4", [0xF0, 0x98], 0.5) == [-4, 3.5, 0, 0.5]
    assert meaning("int4", [0xF0], 2, [3]) == [-6, 24]
    assert meaning("int4", [0xF0], 1, [200]) == [-200, -185]


def test_every_mxfp4_code_and_scale_against_ml_dtypes():
    values, scales = np.tile(BYTES, (255, 1)), BYTES[:255, None].repeat(16, 1)
    codes = nibbles(values).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = codes * scales[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_equal(ckreg.Quantized("mxfp4", values, scales).dequantize(), expected)
    # As gpt-oss stores them.
    q = ckreg.Quantized("mxfp4", values.reshape(255, 16, 16), scales)
    assert np.shares_memory(q.values, values)
    assert_equal(q.dequantize(), expected)


def test_every_fp8_code_against_torch(torch):
    values, scales = torch.from_numpy(BYTES).view(torch.float8_e4m3fn), torch.tensor([[1.0, 3.0]])
    q = ckreg.Quantized("fp8", values[None], scales)
    expected = values.float() * scales.repeat_interleave(128)
    torch.testing.assert_close(q.dequantize()[0], expected, rtol=0, atol=0, equal_nan=True)


@each_way
def test_quantize_takes_the_nearest_code(format, block, zeros):
    w = normal(2, 130, 200) * 2 ** normal(2, 130, 1)  # both last blocks are partial
    q = ckreg.quantize(w, format, block, zeros=zeros)
    assert (q.shape, q.format, q.zeros is not None) == (w.shape, format, zeros)
    scales = spread(q, q.scales.view(ml_dtypes.float8_e8m0fnu) if format == "mxfp4" else q.scales)
    x = w / scales
    if format == "fp8":
        codes, largest = x.astype(fp8), 448
    elif format == "mxfp4":
        codes, largest = x.astype(ml_dtypes.float4_e2m1fn), 7
    else:
        codes, largest = np.rint(x), 127 if format == "int8" else 15 if zeros else 8
    if zeros:
        codes = codes.clip(-spread(q, q.zeros), 15 - spread(q, q.zeros))
    assert_equal(q.dequantize(), codes.astype(np.float32) * scales)
    assert_equal(q.mT.dequantize(), q.dequantize().mT)
    # No scale is wastefully large.
    padded = np.pad(abs(x), [(0, 0), (0, -130 % q.block[0]), (0, -200 % q.block[1])])
    reach = padded.reshape(2, -1, q.block[0], q.scales.shape[2], q.block[1]).max(axis=(2, 4))
    least = 0.99 if format in ("int8", "fp8") else 0.86 if format == "int4" and not zeros else 0.49
    assert least * largest <= reach.min() <= reach.max() <= 1.01 * largest


@each_way
def test_torch_gives_the_same_bytes(torch, device, format, block, zeros):
    w = normal(3, 70, 2880).astype(bfloat16)  # more than one piece
    tensor = torch.from_numpy(w.astype(np.float32)).bfloat16().to(device).requires_grad_()
    ours, theirs = (ckreg.quantize(x, format, block, zeros=zeros) for x in (tensor, w))
    assert ours.device == tensor.device == ours.dequantize().device
    assert ours.nbytes == theirs.nbytes
    if device == "cpu":  # a GPU divides by a number as a product
        assert_equal(ours.values.view(torch.uint8), theirs.values.view(np.uint8))
        assert_equal(ours.mT[1].dequantize(), theirs.dequantize()[1].T)
    errors = [np.linalg.norm(x - w) for x in (ours.dequantize().cpu().numpy(), theirs.dequantize())]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    empty = ckreg.quantize(tensor.to("meta"), format, block, zeros=zeros)
    assert (empty.nbytes, empty.dequantize().shape) == (ours.nbytes, tensor.shape)


@each_way
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_zeros_infinities_and_nothing(library, format, block, zeros):
    convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray

    def rounded(w):
        return np.asarray(ckreg.quantize(convert(w), format, block, zeros=zeros).dequantize())

    w = np.zeros((6, 1, 32), np.float32)
    w[1:, 0, 5] = np.inf, np.nan, -np.inf, 1e-44, 1e38
    before, after = w.copy(), rounded(w)
    np.testing.assert_array_equal(w, before)
    assert not after[0].any() and np.isnan(after[1:4]).all()
    np.testing.assert_allclose(after[4:], w[4:], rtol=0.2, atol=1e-44)
    for shape in (0, 4, 8), (2, 0, 8), (4, 0):
        assert rounded(np.zeros(shape, np.float32)).shape == shape


def test_subnormal_float16_keeps_its_size():
    w = (np.arange(-20, 21)[:, None] * [2.0**-24, 0]).astype(np.float16)
    for zeros in False, True:
        np.testing.assert_allclose(
            ckreg.quantize(w, "int4", zeros=zeros).dequantize(), w, rtol=0.15
        )


def test_quantize_needs_little_memory_and_no_torch():
    w = np.broadcast_to(normal(1024), (2, 4096, 1024))
    tracemalloc.start()
    q = ckreg.quantize(w, "int4")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert q.nbytes == w.size // 2 + w.size // 128 * 2
    assert peak < q.nbytes + w.nbytes / 4
    assert_equal(q[1].dequantize()[-1], ckreg.quantize(w[0, :1], "int4").dequantize()[0])
    run_alone(
        "ckreg.quantize(whole((2, 8)), 'fp8').dequantize()\nassert 'torch' not in sys.modules"
    )


def test_it_holds_the_arrays_that_it_is_given():
    values, scales = np.zeros((3, 4, 64), np.uint8), np.ones((3, 4, 2), np.float16)
    q = ckreg.Quantized("int4", values, scales)
    assert q.values is q.mT.values is values and q.scales is scales
    assert (q.block, q.mT.shape, q.mT.mT.shape) == ((1, 64), (3, 128, 4), (3, 4, 128))
    assert [each.shape for each in q.mT] == [(128, 4)] * 3 == [q[0].T.shape] * 3
    assert np.shares_memory(q[1:].values, values)
    assert_equal(pickle.loads(pickle.dumps(q.mT)).dequantize(), np.full((3, 128, 4), -8))


def u8(*shape):
    return np.zeros(shape, np.uint8)


def f32(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nf4", u8(4, 8), f32(4, 1)), "unknown format 'nf4'; allowed: int8, fp8"),
        (
            ("fp8", u8(256, 256), f32(2, 1)),
            r"scales has shape \[2, 1\].*needs \[2, 2\] for a block",
        ),
        (("int4", u8(4, 128), f32(4, 1)), r"needs \[4, 2\] .*, \[4, 4\] .* or \[4, 8\]"),
        (("int4", u8(2, 4, 64), f32(4, 1)), r"scales has shape \[4, 1\]"),
        (("int8", np.int8(u8(4, 8)), f32(4)), r"needs \[4, 1\]"),
        (("int4", u8(4, 64), f32(4, 1), u8(4, 2)), r"zeros has shape \[4, 2\].*\[4, 1\]"),
        (("int4", u8(4, 64), f32(4, 1), f32(4, 1)), "zeros is float32; .* must be uint8"),
        (("fp8", u8(4, 64), f32(1, 1), u8(1, 1)), "only int4 has zeros"),
        (("int4", u8(4, 64), f32(4, 8), None, (1, 16)), r"block is \(1, 16\).* or \(1, 32\)"),
        (("int4", u8(4, 64), f32(4, 1), None, 128), "block is 128"),
        (
            ("int4", u8(4, 64), f32(4, 4), None, (1, 64)),
            r"needs \[4, 2\] for a block of \(1, 64\)$",
        ),
        (("int4", np.int32(u8(4, 16)), f32(4, 1)), "values is int32.*view them as uint8"),
        (("fp8", np.int8(u8(4, 16)), f32(1, 1)), "values is int8"),
        (("mxfp4", u8(4, 16), f32(4, 1)), "scales is float32"),
        (("mxfp4", u8(4, 2, 32)[..., :16], u8(4, 2)), r"reshape it to \[4, 32\]"),
        (("int4", u8(64), f32(1)), r"expected \[...,N,K\]"),
        (("int4", [[0]], f32(1, 1)), "values is a list"),
        (
            ("int4", u8(4, 64), ckreg.Tensor("", "float32", (4, 1), (1, 1), "cuda:0")),
            "scales is on",
        ),
    ],
)
def test_wrong_members(arguments, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        ckreg.Quantized(*arguments)


Q = ckreg.quantize(f32(2, 8, 8), "int4")
X, IDS = f32(2, 8), np.zeros((2, 1), int)


def fixed(a, b, **options):
    return ckreg.GroupedGemmFixedNK(a, b, [1, 2], **options)


def layer(x=X, up=Q.mT, down=Q.mT, **options):
    return ckreg.ExpertLayer(x, up, down, IDS, f32(2, 1), activation="relu", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ckreg.quantize(f32(2, 7), "mxfp4"), "K must be even, and it is 7"),
        (lambda: ckreg.quantize(IDS, "int8"), "the array is int64"),
        (lambda: ckreg.quantize(f32(8), "int8"), r"expected \[...,N,K\]"),
        (lambda: ckreg.quantize(X, "fp8", zeros=True), "only int4 has zeros"),
        (lambda: Q[0, 1], "only the leading axes"),
        (lambda: Q.T, "use mT"),
        (lambda: fixed(X, Q), "blocks of b run along N.*pass their mT"),
        (lambda: layer(down=Q), "blocks of down run along N"),
        (lambda: ckreg.GroupedGemm([Q[0].T], [Q[0].T]), r"blocks of a\[0\].*leave out mT"),
        (lambda: fixed(f32(2, 4), Q.mT), r"b has shape \[2, 8, 8\]: K is 4 in one and 8"),
        (lambda: fixed(Q[0], f32(2, 8, 8)), "a is quantized, so b must be too"),
        (lambda: fixed(np.float64(X), Q.mT), "a is float64; with b in int4"),
        (lambda: fixed(X, Q[0].T), "the offsets would cut K"),
        (lambda: fixed((X, X), Q.mT, a_op="add"), "cannot go with a Quantized"),
        (lambda: fixed(X, (Q.mT, X), b_op="add"), "pass that on its own"),
        (lambda: fixed(X, u8(2, 8, 8)), "outside a ckreg.Quantized"),
        (lambda: fixed(X, Q.mT, out=Q.values.view(np.float32).reshape(2, 8)), "out overlaps b"),
        (lambda: ckreg.GroupedGemm([X, X], [Q[0].T, X.T]), r"b\[1\] is not quantized, but b\[0\]"),
        (lambda: ckreg.contract("mk,nk->mn", X, Q[0]), "b is a Quantized"),
        (lambda: layer(Q[0]), "x is a Quantized; pass it unrounded"),
        (lambda: layer(activations="int4"), "activations is 'int4'"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        call()


def test_members_that_change_shape_are_seen():
    q = copy.deepcopy(Q)
    q.scales.resize((2, 4, 2), refcheck=False)
    for call in q.dequantize, lambda: fixed(X, q.mT):
        with pytest.raises(ckreg.ArgumentError, match="scales has shape"):
            call()


def test_a_copied_argument_keeps_its_orientation():
    argument = fixed(X, ckreg.quantize(normal(2, 8, 8), "fp8").mT)
    assert_equal(copy.deepcopy(argument).reference()[0], argument.reference()[0])


@each_way
def test_references_are_those_of_the_dequantized_operands(format, block, zeros):
    x, ids = normal(140, 200), np.arange(140)[:, None] % 2
    a, up, down = (
        ckreg.quantize(w, format, block, zeros=zeros)
        for w in (x, normal(2, 280, 200), normal(2, 200, 140))
    )

    def arguments(a, up, down):
        yield ckreg.GroupedGemmFixedNK(a, up, [9, 140], epilogue=[("gated", "relu", "halves")])
        yield ckreg.GroupedGemm([a, a], list(up))
        yield ckreg.ExpertLayer(x, up, down, ids, f32(140, 1))

    quantized = a, up.mT, down.mT
    plain = arguments(*(each.dequantize() for each in quantized))
    for ours, theirs in zip(arguments(*quantized), plain, strict=True):
        assert (ours.flops, ours.outputs[0].dtype) == (theirs.flops, "float32")
        np.testing.assert_allclose(ours.reference(), theirs.reference(), atol=1e-9)
        small, places = ours.allocated()._thinned()
        expected = [each[place] for each, place in zip(theirs.reference(), places, strict=True)]
        np.testing.assert_allclose(small.reference(), expected, atol=1e-9)


@pytest.mark.parametrize("activations", [None, "int8", "fp8"])
@pytest.mark.parametrize("equal", [False, True])
def test_a_layers_bound_allows_its_roundings_and_not_a_wrong_result(activations, equal):
    def rounded(x, format=None):
        x = x.astype(bfloat16).astype(np.float32)
        return (
            ckreg.quantize(x, format, (1, 128 if format == "fp8" else 512)).dequantize()
            if format
            else x
        )

    x, up, down = rounded(normal(8, 512)), normal(1, 1024, 512) / 22, normal(1, 512, 512) / 22
    if equal:  # so that every rounding errs the same way
        x, up, down = (np.full_like(each, 0.01) for each in (x, up, down))
        x[:, 0] = 0.37
    up, down = (ckreg.quantize(w, "fp8").mT for w in (up, down))
    operands = x.astype(bfloat16), up, down, np.zeros((8, 1), int), f32(8, 1)
    expected = Expected(ckreg.ExpertLayer(*operands, activations=activations, out_dtype="float32"))
    gate, other = np.split(rounded(x, activations) @ rounded(up[0].dequantize()), 2, axis=1)
    hidden = rounded(gate / (1 + np.exp(-gate)) * other, activations)
    y = rounded(hidden @ rounded(down[0].dequantize()))
    assert not expected.mistake([y])
    if not equal:
        assert expected.mistake([-y if activations else 0.8 * y])


def test_keys_tell_formats_apart_and_int8_keeps_its_own():
    x, w = normal(2, 32).astype(bfloat16), normal(2, 32, 32)
    qs = [ckreg.quantize(w, *way[:2], zeros=way[2]).mT for way in WAYS]
    qs.append(ckreg.quantize(w, "int4", (1, 64)).mT)
    keys = [key_of(layer(x, q, q, activations=each)) for q in qs for each in (None, "fp8", "int8")]
    keys += [key_of(fixed(a, q)) for q in qs for a in (x, ckreg.quantize(x, "fp8"), qs[0].mT[0])]
    keys += [key_of(ckreg.GroupedGemm([x], [q[0]])) for q in qs]
    assert len(set(keys)) == len(keys)
    pair = qs[0].values.mT, qs[0].scales.mT
    assert key_of(fixed(x, qs[0])) == key_of(fixed(x, pair, b_op="multiply"))
    assert key_of(layer(x, qs[0], qs[0])) == key_of(layer(x, pair, pair))


class Plain(ckreg.Family):
    """Takes whatever it is asked about, and forgets that int4 may have zeros."""

    name, operation = "plain", ckreg.GroupedGemm

    def is_supported_argument(self, argument):
        return ckreg.Support(argument.b_format is not None and not argument.epilogue, "no")

    def launch(self, argument):
        (a, *_), (values, scales, *_) = argument.a_members, argument.b_members
        forgetful = copy.copy(argument)
        if argument.b_format.has_zeros and not argument.a_format:
            forgetful.b_format = argument.b_format._replace(has_zeros=False)
            forgetful.b_steps = argument.b_steps[:1]
            forgetful.inputs = (*a, *itertools.chain(*zip(values, scales, strict=True)))
        for e, reference in zip(argument.e, forgetful.reference(), strict=True):
            e.numpy()[...] = reference


def factory_with(features):
    family = type("Plain", (Plain,), {"features": features})
    rows = [{"family": "plain", "target": "cpu-generic", "name": "only"}]

    class Plugin:
        CKREG_API_VERSION = 1
        ckreg_families = staticmethod(ckreg.hookimpl(lambda: [family]))
        ckreg_catalog = staticmethod(ckreg.hookimpl(lambda: rows))

    registry = ckreg.Registry(only=[])
    registry.register(Plugin(), "plain")
    return ckreg.Factory(registry)


def test_only_a_family_that_lists_a_format_is_asked():
    argument = ckreg.GroupedGemm([X], [Q[0].T])
    for features in (), ("int4", "format:fp8"):
        ((_, support),) = factory_with(features).explain(argument)
        assert support.reason == "its family's features do not include format:int4"
    listing = factory_with(["format:int4"])
    assert listing.resolve(argument) == listing.instances(format="int4") == listing.instances()
    assert not listing.instances(format="fp8")


def test_check_draws_the_formats_that_a_family_lists():
    (outcome,) = ckreg.check(factory=factory_with(["format:int4"]), count=12).outcomes
    assert outcome.status == "failed"
    assert outcome.reproducer.format.zeros


@pytest.mark.parametrize(
    "schema", [GroupedGemmProblem, GroupedGemmFixedNKProblem, ExpertLayerProblem]
)
def test_samples_survive_a_file(write, schema):
    problems = [p for p in itertools.islice(samples(schema, 0, FORMAT_FEATURES), 60) if p.format]
    features = set().union(*(problem.describe().features for problem in problems))
    assert features >= set(FORMAT_FEATURES)
    for problem in problems:
        assert factory().read(write(problem.to_yaml())) == problem


def test_described_weights_lie_along_k_unless_the_layout_says_otherwise():
    fields = {"dtype": "bf16", "m": 4, "n": 6, "k": 64}
    for layout, strides in ({}, (1, 32)), ({"layout": "rrr"}, (6, 1)):
        assert (
            GroupedGemmProblem(format="MXFP4", **fields, **layout).describe().b[0].strides
            == strides
        )
    assert "layout" not in GroupedGemmProblem(layout="RRR", **fields).to_yaml()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("dtype: bf16\nformat: nf4", "line 6: format"),
        ("dtype: bf16\nformat: {name: int4, block: [1, 16]}", r"block is \(1, 16\)"),
        ("dtype: bf16\nformat: {name: fp8, zeros: true}", "line 6: .*only int4 has zeros"),
        ("dtype: bf16\nformat: {name: mxfp4, scales: f16}", "line 6: .*they have no dtype"),
        ("dtype: {a: bf16, b: int8}\nformat: int4", "line 6: .*dtype cannot have a b"),
        ("dtype: {a: bf16, b: fp8}", "fp8 is a quantized format"),
        ("dtype: bf16\na_format: fp8", "a.* is quantized, so b.* must be too"),
    ],
)
def test_wrong_descriptions(write, lines, message):
    with pytest.raises(ckreg.FileError, match=message):
        factory().read(write(f"operation: grouped_gemm\nm: 4\nn: 8\nk: 64\n{lines}\n"))


def test_other_libraries_arrays():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    w = whole((2, 8, 8))
    q = ckreg.quantize(Foreign(w), "mxfp4")
    foreign = ckreg.Quantized("mxfp4", Foreign(q.values), Foreign(q.scales))
    assert (foreign.shape, foreign.nbytes) == (w.shape, q.nbytes)
    assert_equal(foreign.dequantize(), w)
    assert_equal(fixed(X, foreign.mT).reference()[0], w.sum(axis=2))
