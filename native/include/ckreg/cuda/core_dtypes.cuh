// The element types for which a catalog row's core is compiled.
#pragma once

#include <stdexcept>

#include "ckreg/cuda/elements.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda {

// Calls `make<T>()` with the type of a floating-point dtype.
template <class Params, class Make>
Kernel* with_element(DType dtype, Make make) {
  if constexpr (Params::core != "dmma") {
    if (dtype == DType::f16) return make.template operator()<Half>();
    if (dtype == DType::bf16) return make.template operator()<BFloat>();
  }
  if constexpr (Params::core == "dmma" || Params::core == "skinny") {
    if (dtype == DType::f32) return make.template operator()<float>();
    if (dtype == DType::f64) return make.template operator()<double>();
  } else if constexpr (Params::core == "gather") {
    if constexpr (Params::dtypes != "half")
      if (dtype == DType::f32) return make.template operator()<float>();
    if constexpr (Params::dtypes == "all")
      if (dtype == DType::f64) return make.template operator()<double>();
  }
  throw std::invalid_argument("this instance was not compiled for the first operand's dtype");
}

}  // namespace ckreg::cuda
