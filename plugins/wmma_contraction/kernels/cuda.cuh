// A contraction is one batched product.
#pragma once

#include "ckreg/cuda/box_core.cuh"
#include "ckreg/cuda/core.cuh"
#include "ckreg/cuda/direct_core.cuh"
#include "ckreg/cuda/tile_scheduler.cuh"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  if constexpr (Params::core == "direct") {
    return new ckreg::cuda::direct::DirectKernel<Params>(problem);
  } else if constexpr (Params::core == "box") {
    return ckreg::cuda::box::make_kernel<Params>(problem);
  } else {
    return ckreg::cuda::make_kernel<ckreg::cuda::BatchedSchedule, Params>(problem);
  }
}
