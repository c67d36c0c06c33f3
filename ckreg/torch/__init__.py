"""ckreg in PyTorch: operations with gradients, and the expert layers that are built on them."""

import torch.fx

from ckreg.torch._einsum import einsum
from ckreg.torch._functions import contract, grouped_gemm, grouped_gemm_fixed_nk, grouped_mm
from ckreg.torch._packings import from_awq, from_gptq
from ckreg.torch._parallel import ExpertParallel
from ckreg.torch._transformers import (
    convert,
    dequantize_experts,
    quantize_experts,
    register_transformers,
)

__all__ = [
    "ExpertParallel",
    "contract",
    "convert",
    "dequantize_experts",
    "einsum",
    "from_awq",
    "from_gptq",
    "grouped_gemm",
    "grouped_gemm_fixed_nk",
    "grouped_mm",
    "quantize_experts",
    "register_transformers",
]

# So that torch.fx.symbolic_trace records each call as one node.
for _name in "contract", "einsum", "grouped_gemm", "grouped_gemm_fixed_nk", "grouped_mm":
    torch.fx.wrap(_name)
