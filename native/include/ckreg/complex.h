// What the complex cores of the CPU and of CUDA share: the problems that they take, and the
// epilogue. B and E are complex. A may be real, and is then multiplied as it is.
#pragma once

#include "ckreg/validate.h"

namespace ckreg {

inline constexpr int kMostComplexDs = 4;

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

// Whether every result is a sum of its own, with nothing to share in a tile.
CKREG_INLINE bool has_no_reuse(const Group& group) {
  return group.extent(kM) == 1 && group.extent(kN) == 1;
}

// `element_of(tensor)` gives the address of this element in a D.
template <class T, class ElementOf>
CKREG_INLINE Complex<T> apply_epilogue(const Problem& problem, Complex<T> x, ElementOf element_of) {
  for (int i = 0, tensor = problem.first_d(); i < problem.step_count(); ++i) {
    const Step& step = problem.epilogue()[i];
    const T alpha = T(step.alpha), beta = T(step.beta);
    if (step.op == Op::scale) {
      x = {alpha * x.re, alpha * x.im};
      continue;
    }
    const T* const d = reinterpret_cast<const T*>(element_of(tensor));
    const bool real = !is_complex(problem.dtype(tensor++));
    if (step.op != Op::multiply)
      x = {alpha * x.re + beta * d[0], real ? alpha * x.im : alpha * x.im + beta * d[1]};
    else if (real)
      x = {x.re * d[0], x.im * d[0]};
    else
      x = {x.re * d[0] - x.im * d[1], x.re * d[1] + x.im * d[0]};
  }
  return x;
}

inline void validate_for_complex_cores(const Problem& problem) {
  const Header& header = *problem.header;
  if (problem.first_d() != 2 || header.k_batch != 1 || header.gate != Gate::none ||
      header.d_count > kMostComplexDs)
    throw std::invalid_argument("the complex cores take no members, gate, split K or fifth D");
  const DType whole = problem.dtype(problem.e());
  const DType part = whole == DType::c64 ? DType::f32 : DType::f64;
  require(is_complex(whole), "the complex cores give no result of dtype code ", whole);
  for (int tensor = 0; tensor < problem.e(); ++tensor)
    require(problem.dtype(tensor) == whole || (tensor != kB && problem.dtype(tensor) == part),
            "in this place the complex cores take no input of dtype code ", problem.dtype(tensor));
  for (int i = 0; i < problem.step_count(); ++i)
    require(is_affine(problem.epilogue()[i].op), "the complex cores take no step of code ",
            problem.epilogue()[i].op);
}

}  // namespace ckreg
