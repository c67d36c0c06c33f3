// A contraction is one batched product.
#pragma once

#include "ckreg/cuda/core.cuh"
#include "ckreg/cuda/tile_scheduler.cuh"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  return ckreg::cuda::make_kernel<ckreg::cuda::BatchedSchedule, Params>(problem);
}
