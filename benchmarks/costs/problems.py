"""Seeded descriptions of many kinds and sizes, for the cost models to be fitted to."""

import math
import random
import string
from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]

_ITEMSIZE = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "int8": 1}
_DTYPE_SHARES = {"cpu": (3, 1, 6, 2, 1), "cuda": (9, 4, 2, 1, 1)}
# Round figures, which only steer the sizes: multiply-adds and bytes in a second.
_ARITHMETIC = {"cpu": (6e10, 6e10, 6e10, 3e10, 6e10), "cuda": (3e14, 3e14, 2e13, 2e13, 3e14)}
_BANDWIDTH = {"cpu": 2e10, "cuda": 3e12}
_SECONDS = {"cpu": (2e-6, 5e-3), "cuda": (1e-6, 1.5e-3)}
_MOST_BYTES = {"cpu": 2**27, "cuda": 2**31}
_TRIES = 200


def draw(device: str, seed: int, index: int) -> tuple[str, Fields]:
    """A kind's name, and a description of that kind."""
    return _Draw(device, random.Random(f"{seed} {index}")).problem()


class _Draw:
    def __init__(self, device: str, source: random.Random) -> None:
        self.device, self.random = device, source
        (self.dtype,) = source.choices(list(_ITEMSIZE), _DTYPE_SHARES[device])
        self.unit = source.choice([1, 1, 8, 8, 16, 16, 64, 64])
        self.longest = 2048 if device == "cpu" else 16384

    def problem(self) -> tuple[str, Fields]:
        kinds: list[Callable[[], Fields]] = [
            *(self.prefill, self.prefill, self.decode, self.decode, self.weight_gradient),
            *(self.like_groups, self.unlike_groups, self.small_groups, self.adapters),
            self.sequences,
            *(self.matrices, self.matrices, self.projection, self.attention, self.long_k),
            *(self.modes, self.modes, self.tensor_times_matrix),
            *(self.tiny_batches, self.matrix_vector, self.dots, self.no_sum),
            *[self.anything] * 16,
            *[self.complex_anything, self.circuit] * 2,
            *(self.layer, self.layer, self.layer, self.quantized),
        ]
        kind = self.random.choice(kinds)
        if kind in (self.anything, self.complex_anything, self.circuit, self.layer):
            return kind.__name__, kind()
        wanted = self.spread(*_SECONDS[self.device])
        misses = []
        for _ in range(_TRIES):
            fields = kind()
            misses.append((abs(math.log(self.least_seconds(fields) / wanted)), fields))
            if misses[-1][0] < math.log(2):
                break
        fields = min(misses, key=lambda miss: miss[0])[1]
        return kind.__name__, fields if kind == self.quantized else self.with_options(fields)

    def least_seconds(self, fields: Fields) -> float:
        if "spec" in fields:
            sizes, terms = fields["sizes"], fields["spec"].replace("->", ",").split(",")
            products = math.prod(sizes.values())
            elements = sum(math.prod(map(sizes.get, term)) for term in terms)
        else:
            groups = np.ones(fields.get("groups", 1))
            m, n, k = (groups * fields[axis] for axis in "mnk")
            products, elements = (m * n * k).sum(), (m * k + n * k + m * n).sum()
        if (size := elements * _ITEMSIZE[self.dtype]) > _MOST_BYTES[self.device]:
            return float(size)
        rate = _ARITHMETIC[self.device][list(_ITEMSIZE).index(self.dtype)]
        return float(max(products / rate, size / _BANDWIDTH[self.device]))

    def with_options(self, fields: Fields) -> Fields:
        fields = {**fields, "dtype": self.dtype}
        experts = fields["operation"] == "grouped_gemm_fixed_nk" and "ragged" not in fields
        if experts and _ITEMSIZE[self.dtype] == 2 and self.chance(0.35):
            fields["dtype"] = {"a": self.dtype, "b": "int8"}
            fields |= {"b_extra": ["gn"], "b_op": "multiply", "layout": "RCR"}
        elif self.dtype != "float32" and self.chance(0.06):
            fields["dtype"] = {"a": self.dtype, "e": "float32"}
        if self.chance(0.5):
            epilogues: list[list[Any]] = [["add"], ["add"], ["add", "relu"], [["scale", 2]]]
            if self.dtype != "int8":
                epilogues += [["add", "fast_gelu"], ["add", "gelu"], ["silu", "multiply"]]
                if experts and fields["n"] % 2 == 0:
                    epilogues += [[["gated", "silu", "halves"]]] * 2
            fields["epilogue"] = self.random.choice(epilogues)
            if fields["epilogue"] == ["add"] and "ragged" not in fields and self.chance(0.3):
                fields["ds"] = [fields.get("spec", "mn").split("->")[-1]]  # a residual
        if self.chance(0.06):
            fields["k_batch"] = self.random.choice([2, 4, 8])
        if self.chance(0.05):
            fields["storage"] = {
                self.random.choice("abe"): {self.random.choice(["pad", "offset"]): 1}
            }
        return fields

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def spread(self, least: float, most: float) -> float:
        return math.exp(self.random.uniform(math.log(least), math.log(most)))

    def count(self, least: int, most: int) -> int:
        return round(self.spread(least, most))

    def size(self, least: int = 32, most: int = 0) -> int:
        """As aligned as the rest of the problem, unless that would leave the range."""
        most = most or self.longest
        unit = self.unit if 4 * self.unit <= most else min(self.unit, 8)
        return max(1, round(self.spread(least, most) / unit)) * unit

    def layout(self) -> str:
        return self.random.choice(["RCR"] * 6 + ["RRR"] * 4 + ["CRR", "CCR", "RCC"])

    def routed(self, rows_each: float) -> list[int]:
        experts, skew = self.count(4, 128), self.random.uniform(0.1, 1)
        source = np.random.default_rng(self.random.getrandbits(32))
        popularity = source.lognormal(0, skew, experts)
        rows = source.multinomial(math.ceil(experts * rows_each), popularity / popularity.sum())
        return list(map(int, rows))

    def experts(self, rows_each: float) -> Fields:
        sizes = {"m": self.routed(rows_each), "n": self.size(128), "k": self.size(128)}
        return {"operation": "grouped_gemm_fixed_nk", **sizes, "layout": self.layout()}

    def prefill(self) -> Fields:
        return self.experts(self.spread(24, 2048))

    def decode(self) -> Fields:
        return self.experts(self.spread(0.25, 24))

    def quantized(self) -> Fields:
        self.unit = 64
        format = self.random.choice(["fp8", "fp8", "fp8", "mxfp4", "int4"])
        fields = self.experts(self.spread(0.25, 2048)) | {"layout": "RCR", "format": format}
        if format == "fp8" and self.chance(0.7):
            fields["a_format"] = {"name": "fp8", "block": [1, 128]}
        return fields | {"dtype": "bfloat16"}

    def layer(self) -> Fields:
        self.unit, longest = 64, self.longest
        format = self.random.choice([None, None, None, "int8", "int8", "fp8", "mxfp4", "int4"])
        fields = {
            "operation": "expert_layer",
            "dtype": "bfloat16",
            "layout": "RCR",
            "format": format,
        }
        if format == "fp8" and self.chance(0.7):
            fields["activations"] = "fp8"
        while True:
            experts, top_k = self.count(4, 128), self.random.choice([1, 2, 2, 4, 8, 8])
            tokens = self.count(1, longest // 2)
            hidden, intermediate = self.size(longest // 16, longest // 2), self.size(longest // 32)
            weights = 3 * hidden * intermediate
            seconds = tokens * top_k * weights / _ARITHMETIC[self.device][0]
            fits = 2 * experts * weights <= 2 * _MOST_BYTES[self.device]
            if fits and top_k < experts and seconds < 2 * _SECONDS[self.device][1]:
                sizes = {"hidden": hidden, "intermediate": intermediate, "experts": experts}
                routing = self.random.choice(["even", "skewed"])
                return fields | sizes | {"tokens": tokens, "top_k": top_k, "routing": routing}

    def weight_gradient(self) -> Fields:
        sizes = {"m": self.size(64), "n": self.size(64), "k": self.routed(self.spread(8, 2048))}
        return {"operation": "grouped_gemm_fixed_nk", **sizes, "ragged": "k", "layout": "CRR"}

    def grouped(self, **sizes: int | list[int]) -> Fields:
        return {"operation": "grouped_gemm", **sizes, "layout": self.layout()}

    def like_groups(self) -> Fields:
        return self.grouped(groups=self.count(1, 200), m=self.size(8), n=self.size(), k=self.size())

    def boxes(self, groups: int, most: int) -> Fields:
        sides = {axis: [self.size(most // 6, most) for _ in range(groups)] for axis in "mnk"}
        return self.grouped(**sides)

    def unlike_groups(self) -> Fields:
        return self.boxes(self.count(2, 24), self.count(96, self.longest // 2))

    def small_groups(self) -> Fields:
        return self.boxes(self.count(8, 96), self.count(24, 400))

    def adapters(self) -> Fields:
        groups, width = range(self.count(4, 40)), self.size(256)
        ranks = [self.random.choice([8, 16, 32, 64]) for _ in groups]
        n, k = (ranks, width) if self.chance(0.5) else (width, ranks)
        return self.grouped(m=[self.count(1, 2048) for _ in groups], n=n, k=k)

    def sequences(self) -> Fields:
        """Attention's scores or values, for sequences of unlike lengths."""
        longest, head = self.count(128, self.longest // 4), self.size(32, 256)
        lengths = [self.size(longest // 8, longest) for _ in range(self.count(4, 128))]
        n, k = (lengths, head) if self.chance(0.7) else (head, lengths)
        return self.grouped(m=lengths, n=n, k=k)

    def einsum(self, specs: str, **sizes: int) -> Fields:
        spec = self.random.choice(specs.split())
        used = {index: size for index, size in sizes.items() if index in spec}
        return {"operation": "contraction", "spec": spec, "sizes": used}

    def matrices(self) -> Fields:
        specs = "mk,nk->mn mk,kn->mn km,kn->mn mk,nk->nm bmk,bnk->bmn bmk,bkn->bmn"
        return self.einsum(specs, b=self.count(2, 64), m=self.size(8), n=self.size(), k=self.size())

    def heads(self) -> dict[str, int]:
        return {"b": self.count(1, 16), "h": self.count(2, 48), "d": self.size(16, 256)}

    def projection(self) -> Fields:
        specs = "bsk,hdk->bhsd bsk,khd->bshd bhsd,hdk->bsk"
        return self.einsum(specs, **self.heads(), s=self.size(16, 4096), k=self.size(128))

    def attention(self) -> Fields:
        specs = "bshd,bthd->bhst bhsd,bhtd->bhst bhst,bthd->bshd"
        return self.einsum(specs, **self.heads(), s=self.size(8, 4096), t=self.size(32, 4096))

    def long_k(self) -> Fields:
        sizes = {"m": self.size(8, 1024), "n": self.size(8, 1024), "k": self.size(1024, 2**19)}
        specs = "mk,nk->mn km,kn->mn bkm,bkn->mn mbk,kbn->mn"
        return self.einsum(specs, **sizes, b=self.count(2, 64))

    def modes(self) -> Fields:
        """One to three indices on each axis, in any order."""
        letters = iter(string.ascii_lowercase)
        m, n, k = ([next(letters) for _ in range(self.count(1, most))] for most in (3, 3, 2))
        a, b, e = ("".join(self.random.sample(term, len(term))) for term in (m + k, n + k, m + n))
        sizes = {
            i: self.size(8, 160 if len(axis) > 1 else 1024) for axis in (m, n, k) for i in axis
        }
        return self.einsum(f"{a},{b}->{e}", **sizes)

    def anything(self) -> Fields:
        """As the search for cliffs draws them, from seeds that it never uses."""
        from benchmarks import cliffs, plain  # they need torch, as only `measure` does

        drawn = cliffs.draw(self.device, -1, self.random.getrandbits(32))
        if isinstance(drawn, plain.Experts):
            sizes = {"m": drawn.rows, "n": drawn.n, "k": drawn.k, "layout": "RCR"}
            return {"operation": "grouped_gemm_fixed_nk", "dtype": drawn.dtype, **sizes}
        storage = {
            name: {"order": order or None, "pad": margin, "offset": margin, "step": step}
            for name, (order, margin, step) in zip("ab", drawn.views, strict=True)
            if order or margin or step > 1
        }
        fields = {"spec": drawn.spec, "sizes": drawn.sizes, "storage": storage}
        return {"operation": "contraction", "dtype": drawn.dtype, **fields}

    def complex_anything(self) -> Fields:
        fields = self.anything()
        whole, part = self.random.choice([("complex64", "float32"), ("complex128", "float64")])
        dtype = self.random.choice([*[whole] * 4, {"a": whole, "b": part}, {"a": part, "b": whole}])
        if fields["dtype"] not in ("float32", "float64"):  # its sizes are for far quicker numbers
            return self.complex_anything()
        operation = fields["operation"].removesuffix("_fixed_nk")
        return fields | {"operation": operation, "dtype": dtype}

    def circuit(self) -> Fields:
        """A step of a tensor network: many indices of two, of which a few are summed."""
        most = 21 if self.device == "cpu" else 26
        summed = self.random.randint(1, 8)
        large, small = self.random.randint(12, most), self.random.randint(1, summed + 2)
        large = max(min(large, most + 6 - small, most + summed - small), summed)
        a = string.ascii_letters[:large]
        shared, new = self.random.sample(a, summed), string.ascii_letters[large : large + small]
        b = "".join(self.random.sample([*shared, *new], summed + small))
        terms = self.random.sample([a, b], 2)
        e = "".join(label for label in "".join(terms) if label not in shared)
        sizes, dtype = dict.fromkeys(a + new, 2), self.random.choice(["complex64", "complex128"])
        return self.einsum(f"{terms[0]},{terms[1]}->{e}", **sizes) | {"dtype": dtype}

    def tensor_times_matrix(self) -> Fields:
        a, e = ("".join(self.random.sample(term, 4)) for term in ("abck", "abcn"))
        return self.einsum(f"{a},kn->{e} {a},nk->{e}", **{i: self.size(8, 200) for i in "abckn"})

    def tiny_batches(self) -> Fields:
        sizes = {i: self.count(2, 48) for i in "mnk"}
        specs = "bmk,bkn->bmn bmk,bnk->bmn bkm,nk->bnm"
        return self.einsum(specs, **sizes, b=self.count(64, 2**17))

    def matrix_vector(self) -> Fields:
        specs = "mk,k->m k,km->m bmk,bk->bm bk,bkm->bm"
        return self.einsum(specs, b=self.count(4, 2**13), m=self.size(16), k=self.size(16))

    def dots(self) -> Fields:
        specs = "bk,bk->b kb,kb->b bk,bk-> bk,kb->b"
        return self.einsum(specs, b=self.size(16, 2**16), k=self.size(16))

    def no_sum(self) -> Fields:
        specs = "ij,ij->ij ij,ji->ij ij,i->ij ij,j->ij i,j->ij bi,bj->bij ib,jc->ijbc"
        sizes = {"i": self.size(16, 4096), "j": self.size(16, 4096)}
        return self.einsum(specs, **sizes, b=self.count(2, 64), c=self.count(2, 64))
