// Joins a catalog row to the layer on its core.
#pragma once

#include "ckreg/cuda/core_dtypes.cuh"
#include "cuda_general.cuh"
#include "tma_layer.cuh"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& up) {
  using namespace fused_moe;
  const Trailer rest = read_chain(up);
  return ckreg::cuda::with_element<Params>(up.dtype(0), [&]<class T>() -> ckreg::Kernel* {
    if constexpr (Params::core == "tma" || Params::core == "tma_fp8")
      return new TmaLayer<Params, T>(up, rest);
    else
      return make_general<Params, T>(up, rest);
  });
}
