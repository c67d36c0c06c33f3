// The CPU's direct core, for one group with little reuse. A tile is a box of the problem's modes.
// Vectors read and write it in place where its strides and dtypes allow, and through small buffers
// elsewhere. The cpu_direct*.cpp of wmma_contraction plan and run the tiles, with these loops.
#pragma once

#include "ckreg/cpu/direct_streams.h"
#include "ckreg/cpu/elementwise.h"

namespace ckreg::cpu::direct::inline CKREG_ISA {

inline constexpr bool kManyRegisters = CKREG_VECTOR_BYTES == 64;  // 32, where the others have 16
inline constexpr int kDotRows = kManyRegisters ? kMostDotRows : 2;

template <class T, int kRows = 1, int kVectors = 1>
constexpr void list_products(Routines& routines) {
  // The sums and a row of X leave room for an element of Y and a mask.
  if constexpr (kManyRegisters || (kRows + 1) * kVectors + 2 <= 16) {
    routines.scaled[kRows - 1][kVectors - 1] = multiply_lanes<T, kRows, kVectors, false>;
    routines.most_vectors[kRows - 1] = kVectors;
  }
  if constexpr (kRows == 1) routines.paired[kVectors - 1] = multiply_lanes<T, 1, kVectors, true>;
  if constexpr (kRows <= kDotRows && kVectors <= 2) {
    constexpr int kRepeats = kVectors == 1 ? 1 : kDotRepeats;
    routines.dots[kRows - 1][kVectors - 1] = multiply_dots<T, kRows, kRepeats>;
    if constexpr (kRows <= kStreamRows) {
      routines.streams.dots[kRows - 1][kVectors - 1] = stream_dots<T, kRows, kRepeats>;
      routines.streams.scaled[kRows - 1] = stream_lanes<T, kRows, false>;
    }
  }

  if constexpr (kVectors < kMostVectors)
    list_products<T, kRows, kVectors + 1>(routines);
  else if constexpr (kRows < kMostRows)
    list_products<T, kRows + 1>(routines);
}

template <class T>
inline constexpr Routines kRoutines = [] {
  Routines routines{};
  routines.own = kOwnType<T>;
  routines.lanes = kLanes<T>;
  routines.masks = kMaskedStores;
  routines.dot_rows = kDotRows;
  routines.pass = [](Way way, DType type, bool stores) {
    return stores ? pass_routine<T, true>(way, type) : pass_routine<T, false>(way, type);
  };
  routines.apply = [](const Step& step, char* sums, int64_t count, const char* d) {
    apply_step<T>(step, {reinterpret_cast<T*>(sums), 1, count, 0}, reinterpret_cast<const T*>(d));
  };
  routines.runs[0] = multiply_runs<T, false>, routines.runs[1] = multiply_runs<T, true>;
  routines.float16_runs[0] = multiply_halves<DType::f16, false>;
  routines.float16_runs[1] = multiply_halves<DType::f16, true>;
  routines.bfloat16_runs[0] = multiply_halves<DType::bf16, false>;
  routines.bfloat16_runs[1] = multiply_halves<DType::bf16, true>;
  routines.streams.runs[0] = stream_runs<T, false>, routines.streams.runs[1] = stream_runs<T, true>;
  routines.streams.paired = stream_lanes<T, 1, true>;
  list_products<T>(routines);
  return routines;
}();

// A template, so that a target with no row of this core compiles none of it.
template <class Single = float, class Double = double>
Kernel* make_kernel(const Problem& problem) {
  const bool doubles = problem.dtype(0) == DType::f64;
  return direct::make_kernel(problem, doubles ? kRoutines<Double> : kRoutines<Single>);
}

}  // namespace ckreg::cpu::direct::inline CKREG_ISA
