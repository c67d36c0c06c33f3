#pragma once

#include "ckreg/cpu/complex.h"
#include "ckreg/cpu/core.h"
#include "ckreg/cpu/direct.h"
#include "ckreg/cpu/kernel.h"

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  using namespace ckreg;
  if constexpr (Params::core == "loops" || Params::core == "staged")
    return cpu::direct::make_kernel(problem);
  else if constexpr (Params::core == "complex")
    return cpu::complex::make_kernel(problem);
  else
    return cpu::make_kernel(problem, cpu::whole_groups, problem.header->groups,
                            cpu::run<Params, false>);
}
