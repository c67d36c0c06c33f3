// Joins a catalog row to the layer on its core.
#pragma once

#include "cuda_general.cuh"
#include "tma_layer.cuh"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& up) {
  using namespace fused_moe;
  const Trailer rest = read_chain(up);
  const DType dtype = up.dtype(0);
  if constexpr (Params::core == "tma" || Params::core == "tma_fp8") {
    if (dtype == DType::f16) return new TmaLayer<Params, Half>(up, rest);
    if (dtype == DType::bf16) return new TmaLayer<Params, BFloat>(up, rest);
  } else if constexpr (Params::core != "dmma") {
    if (dtype == DType::f16) return make_general<Params, Half>(up, rest);
    if (dtype == DType::bf16) return make_general<Params, BFloat>(up, rest);
  }
  if constexpr (Params::core == "dmma" || Params::core == "skinny") {
    if (dtype == DType::f32) return make_general<Params, float>(up, rest);
    if (dtype == DType::f64) return make_general<Params, double>(up, rest);
  } else if constexpr (Params::core == "gather") {
    if constexpr (Params::dtypes != "half")
      if (dtype == DType::f32) return make_general<Params, float>(up, rest);
    if constexpr (Params::dtypes == "all")
      if (dtype == DType::f64) return make_general<Params, double>(up, rest);
  }
  throw std::invalid_argument("this instance was not compiled for x's dtype");
}
