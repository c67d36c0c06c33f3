"""Everyday products, in every dtype of a device. The tccg_ rows are cut down from the tensor
contraction benchmark of Springer and Bientinesi."""

import re
from collections.abc import Sequence

from benchmarks import plain
from benchmarks.workloads import routed

# Each spec, with its sizes on a GPU and on a CPU.
_CONTRACTIONS = {
    "large": ("mk,nk->mn", "m=6144 n=3072 k=5120", "m=1024 n=640 k=896"),
    "odd": ("km,kn->mn", "m=3001 n=1501 k=2503", "m=701 n=301 k=603"),
    "vector_matrix": ("k,kn->n", "k=12288 n=12288", "k=3072 n=3072"),
    "batched_matrix_vector": ("bij,bj->bi", "b=32768 i=48 j=48", "b=4096 i=48 j=48"),
    "inner_product": ("ij,ij->", "i=6000 j=6000", "i=2000 j=2000"),
    "column_dots": ("kb,kb->b", "k=200 b=200000", "k=200 b=20000"),
    "scaled_rows": ("ij,i->ij", "i=8192 j=3000", "i=2048 j=1000"),
    "times_transpose": ("ij,ji->ij", "i=3000 j=3000", "i=1000 j=1000"),
    "kronecker": ("ij,kl->ikjl", "i=96 j=96 k=64 l=64", "i=48 j=48 k=32 l=32"),
    "batched_4x4": ("bij,bkj->bik", "b=200000 i=4 j=4 k=4", "b=40000 i=4 j=4 k=4"),
    "batched_small": ("bij,bjk->bik", "b=20000 i=24 j=16 k=40", "b=2000 i=24 j=16 k=40"),
    "summed_first": ("ij,jk->i", "i=4096 j=4096 k=4096", "i=512 j=512 k=512"),
    "long_k": ("ik,jk->ij", "i=200 j=120 k=300000", "i=100 j=60 k=30000"),
    "one_qubit_gate": ("aib,ji->ajb", "a=1048576 b=16 i=2 j=2", "a=65536 b=16 i=2 j=2"),
    "tccg_short_k": (
        "bged,cafg->fedcba",
        "a=24 b=24 c=18 d=18 e=18 f=18 g=24",
        "a=12 b=12 c=10 d=10 e=10 f=10 g=24",
    ),
    "tccg_thin": (
        "dabfe,fc->edcba",
        "a=48 b=20 c=24 d=20 e=48 f=36",
        "a=24 b=10 c=24 d=10 e=24 f=36",
    ),
    "tccg_transform": ("ae,dcbe->dcba", "a=92 b=76 c=76 d=76 e=92", "a=46 b=38 c=38 d=38 e=46"),
    "tccg_two_k": ("ceda,dbe->cba", "a=96 b=84 c=84 d=84 e=96", "a=40 b=36 c=36 d=36 e=40"),
    "tccg_crossed_k": ("cad,dcb->ab", "a=312 b=296 c=300 d=330", "a=104 b=100 c=100 d=110"),
}
_FLOATS = {"cuda": ("bfloat16", "float32", "float64"), "cpu": ("float32", "float64")}


def contractions(device: str, dtypes: Sequence[str]) -> list[plain.Workload]:
    on_gpu = device == "cuda"
    listed: list[plain.Workload] = []
    for name, (spec, gpu_sizes, cpu_sizes) in _CONTRACTIONS.items():
        pairs = (pair.split("=") for pair in (gpu_sizes if on_gpu else cpu_sizes).split())
        sizes = {index: int(size) for index, size in pairs}
        listed += [plain.Einsum(name, dtype, spec, sizes) for dtype in dtypes]
    return listed


def workloads(device: str) -> list[plain.Workload]:
    on_gpu, listed = device == "cuda", contractions(device, _FLOATS[device])
    square = dict.fromkeys("mnk", 4096 if on_gpu else 768)
    listed.append(plain.Einsum("square", "int8", "mk,nk->mn", square))
    rows, n, k = (routed(16, 4096, 2), 2048, 2048) if on_gpu else (routed(8, 256, 2), 512, 512)
    for dtype in *_FLOATS[device], "int8":
        listed.append(plain.Experts("experts", dtype, rows, n, k))
        listed.append(plain.Experts("odd_experts", dtype, rows, n - 47, k - 45))
    return listed


def main(device: str, listed: list[plain.Workload], only: str, instances: bool) -> None:
    print(f"\nEveryday products on {device}\n\n{plain.HEADING}")
    results = []
    for workload in listed:
        if re.search(only, f"{workload.name} {workload.dtype}"):
            results.append(plain.contest(workload, device, instances))
            print(plain.row(results[-1], workload.name), flush=True)
    if results:
        print(f"\n{plain.summary(results)}")
