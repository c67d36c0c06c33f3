// Every size is known on the host, so the schedule is a list of tiles made there.
#pragma once

#include "ckreg/cuda/core.cuh"
#include "ckreg/cuda/tile_scheduler.cuh"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  return ckreg::cuda::make_kernel<ckreg::cuda::GroupedSchedule, Params>(problem);
}
