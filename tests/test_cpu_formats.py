"""What only the CPU's kernels for quantized operands can get wrong."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, bfloat16, for_each_instance, whole, wide
from test_cpu import assert_exact, fenced

import ckreg

FORMATS = {  # the name, a block and whether it has zeros
    "int8": ("int8", None, False),
    "fp8": ("fp8", (128, 128), False),
    "mxfp4": ("mxfp4", (1, 32), False),
    "int4-32": ("int4", (1, 32), False),
    "int4-64-zeros": ("int4", (1, 64), True),
    "int4-128": ("int4", (1, 128), False),
}
INTEGERS = [name for name in FORMATS if name != "fp8"]


def exact(format, shape, laid_out=fenced):
    """Its values are multiples of a quarter, which bfloat16 holds."""
    name, block, has_zeros = FORMATS[format]
    (*leading, n, k), random = shape, np.random.default_rng(shape)
    blocks = *leading, *((-(-n // block[0]), -(-k // block[1])) if block else (n, 1))
    exponents = random.integers(-1, 2, blocks)
    scales = (2.0**exponents).astype(bfloat16 if name == "int4" else np.float32)
    if name == "int8":
        values = random.integers(-128, 128, shape, np.int8)
    elif name == "fp8":
        values = random.integers(-16, 17, shape).astype(ml_dtypes.float8_e4m3fn)
    else:
        values = random.integers(0, 256, (*leading, n, k // 2), np.uint8)
    members = [values, (exponents + 127).astype(np.uint8) if name == "mxfp4" else scales]
    members += [random.integers(0, 16, blocks, np.uint8)] * has_zeros
    return ckreg.Quantized(name, *map(laid_out, members), block=block)


def tokens(kind, values):
    if kind == "int8":
        return ckreg.Quantized(
            "int8", fenced(values.astype(np.int8)), np.ones((len(values), 1), "f")
        )
    return fenced(values.astype(bfloat16 if kind == "bfloat16" else kind))


def values_of(operand):
    return wide(operand.dequantize() if isinstance(operand, ckreg.Quantized) else operand)


def assert_products(a, b, **options):
    outs = [fenced(np.zeros((len(x), len(w)), np.float32)) for x, w in zip(a, b, strict=True)]
    expected = [values_of(x) @ values_of(w).T for x, w in zip(a, b, strict=True)]
    assert_exact(ckreg.GroupedGemm(a, [w.mT for w in b], out=outs, **options), outs, expected)


# One axis at a time passes the edges of strips, streams, panels, lanes, blocks and K tiles.
EDGES = [
    *((m, 19, 160) for m in (*range(1, 14), 49, 65, 193)),
    *((m, n, 130) for m in (1, 9) for n in (1, 3, 5, 16, 17, 33, 63, 65, 129, 513)),
    *((m, 5, k) for m in (1, 3, 10) for k in (2, 6, 30, 34, 62, 64, 66, 126, 254, 514, 1026, 2180)),
    (2, 3, 16386),
]


@pytest.mark.small
@pytest.mark.parametrize("a_type", ["bfloat16", "float32", "int8"])
@pytest.mark.parametrize("format", FORMATS)
def test_edges_of_every_block(format, a_type):
    odd = (1, 67, 129) if format in ("int8", "fp8") else ()
    sizes = EDGES + [(m, 5, k) for m in (1, 10) for k in odd]
    a = [tokens(a_type, whole((m, k))) for m, _, k in sizes]
    assert_products(a, [exact(format, (n, k)) for _, n, k in sizes])


@pytest.mark.small
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "laid_out",
    [fenced, lambda x: fenced(x, "F"), lambda x: fenced(x[::-1, ::-1])[::-1, ::-1]],
    ids=["along K", "across K", "backwards"],
)
def test_both_operands_in_any_layout_with_a_split_k(format, laid_out):
    sizes = (1, 131, 700), (131, 21, 330), (3, 9, 70)
    a = [
        exact("int4-64-zeros" if format == "int8" else format, (m, k), laid_out)
        for m, _, k in sizes
    ]
    assert_products(a, [exact(format, (n, k), laid_out) for _, n, k in sizes], k_batch=4)


def each_code():
    """A row for each byte of fp8, of MXFP4's scales and of int4's zeros."""
    each, ones = np.arange(256, dtype=np.uint8), np.ones((256, 1), np.float32)
    nibbles = np.zeros((256, 16), np.uint8)
    nibbles[each, each % 16] = each * 37 % 255
    fp8 = np.zeros((256, 128), np.uint8)
    fp8[each, each % 128] = each
    return {
        "fp8": ckreg.Quantized("fp8", fp8, ones),
        "mxfp4": ckreg.Quantized("mxfp4", np.tile(each[:, None] % 2 + 18, 16), each[:, None]),
        "e2m1": ckreg.Quantized("mxfp4", nibbles, np.full((256, 1), 127, np.uint8)),
        "zeros": ckreg.Quantized("int4", nibbles, ones, each[:, None], (1, 32)),
    }


@pytest.mark.parametrize("a_type", ["bfloat16", "float32", "int8"])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("name", each_code())
def test_every_code(name, rows, a_type):
    b = each_code()[name]
    x = np.ones((rows, b.shape[1]))
    with np.errstate(over="ignore"):
        expected = (x @ values_of(b).T).astype(np.float32)
    out = np.empty_like(expected)
    argument = ckreg.GroupedGemm([tokens(a_type, x)], [b.mT], out=[out])

    @for_each_instance(argument)
    def _(instance):
        instance.launch(argument)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("rows", [2, 12])
def test_the_largest_integers_do_not_saturate(rows):
    k = 256
    a = tokens("int8", np.resize([[-128], [127]], (rows, 1)).repeat(k, 1))
    ones = np.ones((4, k // 32), np.float32)

    def lines(*bytes_, dtype=np.uint8, count=k // 2):
        return np.array(bytes_, dtype)[:, None].repeat(count, 1)

    nibbles = lines(0x00, 0xFF, 0x77, 0xFF)
    for b in (
        ckreg.Quantized("int8", lines(-128, 127, 0, 1, dtype=np.int8, count=k), ones[:, :1]),
        ckreg.Quantized("mxfp4", nibbles, lines(127, 127, 127, 127, count=k // 32)),
        ckreg.Quantized("int4", nibbles, ones),
        ckreg.Quantized("int4", nibbles, ones, lines(15, 0, 7, 15, count=k // 32)),
        ckreg.Quantized("int4", nibbles, ones, lines(16, 0, 255, 128, count=k // 32)),
    ):
        assert_products([a], [b])


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4-32"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [2.0**-130, 2.0**-105, 2.0**120])
def test_tokens_near_the_ends_of_their_range(format, dtype, size):
    x = np.zeros((2, 128))
    x[0, 5], x[1] = size, 1
    assert_products([tokens(dtype, x)], [exact(format, (20, 128))])


def layer(format, count, dtype=np.float32, experts=3, hidden=200, intermediate=72):
    random = np.random.default_rng(count)
    name, block, zeros = FORMATS[format]
    up, down = (
        ckreg.quantize(random.normal(size=(experts, n, k)) / k**0.5, name, block, zeros=zeros).mT
        for n, k in ((2 * intermediate, hidden), (hidden, intermediate))
    )
    x = random.normal(size=(count, hidden)).astype(dtype)
    ids = np.argsort(random.random((count, experts)))[:, :2]
    return x, up, down, ids, random.random((count, 2), np.float32)


def run(instance, *arrays, **options):
    y = np.empty_like(arrays[0])
    instance.launch(ckreg.ExpertLayer(*arrays, out=y, activations="int8", **options))
    return y


def for_each_rounding(arrays):
    def decorate(test):
        @for_each_instance(ckreg.ExpertLayer(*arrays, activations="int8"))
        def _(instance):
            if instance.plugin == "fused_moe" and instance.target.name != "cpu-generic":
                test(instance)

    return decorate


def rounded(x):
    blocks = np.pad(x, (0, -len(x) % 32)).reshape(-1, 32)
    scales = abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / np.where(scales, scales, 1)) * scales).ravel()[: len(x)]


@pytest.mark.small
@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("format", INTEGERS)
def test_tokens_are_rounded_to_the_nearest_in_blocks_of_32(format, count):
    x, up, down, ids, weights = arrays = layer(format, count)
    x[:, 7] *= 30  # which coarsens its own block alone
    x[0, 64:96] = 0
    expected, up, down = np.zeros(x.shape), values_of(up), values_of(down)
    for (token, place), expert in np.ndenumerate(ids):
        gate, value = np.split(rounded(wide(x[token])) @ up[expert], 2)
        hidden = rounded(gate / (1 + np.exp(-gate)) * value)
        expected[token] += weights[token, place] * (hidden @ down[expert])

    @for_each_rounding(arrays)
    def _(instance):
        # Unrounded rows are 1e-2 away. A rare value lies so near a tie that it falls a step away.
        errors = np.linalg.norm(run(instance, *arrays) - expected, axis=1)
        errors /= np.linalg.norm(expected, axis=1)
        assert np.sum(errors > 1e-6) <= count // 20 and errors.max() < 1 / 127, errors.max()


@pytest.mark.parametrize("count", [1, 30])
def test_ties_round_to_even(count):
    x = np.zeros((count, 32), np.float32)
    x[:, :6] = 127, 0.5, 1.5, 2.5, 3.49, 126.51
    same = ckreg.Quantized("int8", np.eye(32, dtype=np.int8)[None], np.ones((1, 32, 1), "f")).mT
    arrays = x, same, same, np.zeros((count, 1), np.int64), np.ones((count, 1), np.float32)
    y = np.empty_like(x)
    argument = ckreg.ExpertLayer(*arrays, out=y, activation="relu", activations="int8")

    @for_each_instance(argument)
    def _(instance):
        instance.launch(argument)
        if instance.plugin == "fused_moe" and instance.target.name != "cpu-generic":
            assert_equal(y[:, :6], np.tile([127, 0, 2, 2, 3, 127], (count, 1)))


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
@pytest.mark.parametrize("format", ["int8", "fp8", "int4-32"])
def test_a_token_that_is_not_finite_spoils_no_other(format, spoiler, count):
    x, *others = layer(format, count, bfloat16)
    spoiled = x.copy()
    spoiled[1, 150] = spoiler

    @for_each_rounding((x, *others))
    def _(instance):
        clean, y = (wide(run(instance, each, *others)) for each in (x, spoiled))
        assert not np.isfinite(y[1]).any()
        assert_equal(np.delete(y, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("count", [2, 40])
def test_the_bits_do_not_depend_on_the_threads(count):
    x, *others = arrays = layer("int4-64-zeros", count, bfloat16, 2, 1024, 512)
    x[0, 0] = 2.0**-120  # so that its sums are made again

    def results(instance):
        for threads in 1, 2, 5:
            ctypes.CDLL(instance.implementation.kernels.__file__).omp_set_num_threads(threads)
            yield run(instance, x, *others).tobytes()

    @for_each_rounding(arrays)
    def _(instance):
        with ThreadPoolExecutor(1) as pool:  # the setting belongs to the thread that makes it
            assert len(pool.submit(set, results(instance)).result()) == 1
