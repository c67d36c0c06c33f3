// The register tiles of the CPU's complex core. Vectors hold whole complex numbers of B. They are
// multiplied by the real and the imaginary part of A apart, and the two sums meet once, at the end.
#pragma once

#include "ckreg/cpu/complex_routines.h"
#include "ckreg/cpu/vector.h"

namespace ckreg::cpu::complex::inline CKREG_ISA {

// x + i y
template <class T>
CKREG_INLINE Vec<T> combined(Vec<T> x, Vec<T> y) {
  Vec<T> turned;
  CKREG_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) turned[lane] = y[lane ^ 1];
  Vec<T> signs;
  CKREG_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) signs[lane] = lane % 2 ? 1 : -1;
  return multiply_add(turned, signs, x);
}

// An element of A has `kParts`. A real one leaves registers for a panel twice as wide.
template <int kParts>
inline constexpr int kPanelVectors = (CKREG_VECTOR_BYTES == 64 ? 4 : 2) / kParts;

template <class T, int kParts, int kRows>
void multiply(const void* strip, const void* panel, int64_t depth, char* sums, int64_t pitch,
              bool add) {
  constexpr int kVectors = kPanelVectors<kParts>;
  const T *a = static_cast<const T*>(strip), *b = static_cast<const T*>(panel);
  Vec<T> total[kRows * kParts][kVectors] = {};
  for (; depth > 0; --depth, a += kRows * kParts, b += kVectors * kLanes<T>) {
    Vec<T> columns[kVectors];
    CKREG_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = in_register(load(b + v * kLanes<T>));
    CKREG_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      const Vec<T> part = splat(a[i]);
      CKREG_UNROLL
      for (int v = 0; v < kVectors; ++v) total[i][v] = multiply_add(part, columns[v], total[i][v]);
    }
  }
  CKREG_UNROLL
  for (int row = 0; row < kRows; ++row) {
    CKREG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* const to = reinterpret_cast<T*>(sums + row * pitch) + v * kLanes<T>;
      Vec<T> sum = total[row * kParts][v];
      if constexpr (kParts == 2) sum = combined<T>(sum, total[row * 2 + 1][v]);
      store(to, add ? sum + load(to) : sum);
    }
  }
}

template <class T, int kParts>
inline constexpr Routines kRoutines = {
    kPanelVectors<kParts> * CKREG_VECTOR_BYTES,
    {multiply<T, kParts, 1>, multiply<T, kParts, 2>, multiply<T, kParts, 3>, multiply<T, kParts, 4>,
     multiply<T, kParts, 5>, multiply<T, kParts, 6>}};

// A template, so that a target with no row of this core compiles none of it.
template <class Single = float, class Double = double>
Kernel* make_kernel(const Problem& problem) {
  const bool real = !is_complex(problem.dtype(0));
  if (problem.dtype(problem.e()) == DType::c128)
    return complex::make_kernel(problem, real ? kRoutines<Double, 1> : kRoutines<Double, 2>);
  return complex::make_kernel(problem, real ? kRoutines<Single, 1> : kRoutines<Single, 2>);
}

}  // namespace ckreg::cpu::complex::inline CKREG_ISA
