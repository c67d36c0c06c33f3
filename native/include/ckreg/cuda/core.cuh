// Joins a family's schedule to the CUDA core that a catalog row names. The cores that take
// only problems of one kind use that kind's schedule, from tile_scheduler.cuh.
#pragma once

#include <stdexcept>

#include "ckreg/cuda/complex_core.cuh"
#include "ckreg/cuda/copy_core.cuh"
#include "ckreg/cuda/core_dtypes.cuh"
#include "ckreg/cuda/dmma_core.cuh"
#include "ckreg/cuda/gather_core.cuh"
#include "ckreg/cuda/panel_core.cuh"
#include "ckreg/cuda/skinny_core.cuh"
#include "ckreg/cuda/small_core.cuh"
#include "ckreg/cuda/stack_core.cuh"
#include "ckreg/cuda/tma_core.cuh"
#include "ckreg/validate.h"

namespace ckreg::cuda {

template <class Schedule, class Params, class T>
Kernel* make_typed(const Problem& problem) {
  using Scheduler = typename Schedule::Scheduler;
  if constexpr (Params::core == "tma" || Params::core == "tma_s8" || Params::core == "tma_fp8") {
    return new TiledKernel<Schedule, TmaCore<Params, T, Scheduler>>(problem);
  } else if constexpr (Params::core == "dmma") {
    DmmaCore<Params, T, Scheduler>::validate(problem);
    return new TiledKernel<Schedule, DmmaCore<Params, T, Scheduler>>(problem);
  } else if constexpr (Params::core == "skinny") {
    return new TiledKernel<Schedule, skinny::Core<Params, T, Scheduler>>(problem);
  } else if constexpr (Params::core == "panels") {
    return new PanelKernel<Params, T>(problem);
  } else if constexpr (Params::core == "stacks") {
    return new StackKernel<Params, T>(problem);
  } else if constexpr (Params::core == "small") {
    return new SmallKernel<Params, T>(problem);
  } else {
    static_assert(Params::core == "gather");
    return new TiledKernel<Schedule, GatherCore<Params, T, Scheduler>>(problem);
  }
}

template <class Schedule, class Params>
Kernel* make_product(const Problem& problem) {
  validate_for_cores(problem);
  const DType dtype = problem.multiplied_as();
  const auto make = [&]<class T>() { return make_typed<Schedule, Params, T>(problem); };
  if constexpr (Params::core == "tma_s8") {
    if (dtype == DType::i8) return make.template operator()<int8_t>();
    throw std::invalid_argument("this instance multiplies only int8");
  } else if constexpr (Params::core == "tma_fp8") {
    const bool half = problem.dtype(problem.e()) == DType::f16;
    return with_element<Params>(half ? DType::f16 : DType::bf16, make);
  } else {
    if constexpr (Params::core == "gather")
      if constexpr (Params::dtypes == "all")
        if (dtype == DType::i8) return make.template operator()<int8_t>();
    return with_element<Params>(dtype, make);
  }
}

template <class Schedule, class Params>
Kernel* make_kernel(const Problem& problem) {
  if constexpr (Params::core == "staged") {
    return new CopyKernel<Params>(problem);
  } else if constexpr (Params::core == "complex_tiles") {
    return complex::make_kernel<Schedule>(problem);
  } else {
    return make_product<Schedule, Params>(problem);
  }
}

}  // namespace ckreg::cuda
