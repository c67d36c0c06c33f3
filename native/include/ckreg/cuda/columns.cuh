// Which of B's columns a tile's columns are, and whether the epilogue depends on them alone.
//
// Under a gate the cores take eight gate columns, then their eight up columns, and so on. A pair is
// then in one thread's sums. The last eight may be partly copies of the last pair.
#pragma once

#include "ckreg/problem.h"

namespace ckreg::cuda {

struct Columns {
  Gate gate;
  int64_t n;

  CKREG_INLINE explicit Columns(const Group& group)
      : gate(group.flat ? group.header->gate : Gate::none), n(group.extent(kN)) {}

  CKREG_INLINE bool gated() const { return gate != Gate::none; }
  CKREG_INLINE int64_t count() const { return gated() ? (n + 15) & -16 : n; }

  // The column of E.
  CKREG_INLINE int64_t result(int64_t column) const {
    return gated() ? lesser((column >> 4 << 3) + (column & 7), (n >> 1) - 1) : column;
  }

  // The column of B and of the Ds.
  CKREG_INLINE int64_t source(int64_t column) const {
    if (!gated()) return column;
    return result(column) * spacing() + (column & 8 ? up_distance() : 0);
  }
  CKREG_INLINE int spacing() const { return gate == Gate::interleaved ? 2 : 1; }
  CKREG_INLINE int64_t up_distance() const { return gate == Gate::interleaved ? 1 : n >> 1; }
};

// The activations that are x times a sigmoid.
CKREG_INLINE constexpr bool is_sigmoid(Op op) { return op == Op::silu || op == Op::fast_gelu; }
// Those that may end a hot epilogue.
CKREG_INLINE constexpr bool is_cheap(Op op) { return op == Op::relu || is_sigmoid(op); }

// Whether the epilogue is affine in each column, until one last activation that is cheap.
CKREG_INLINE bool folds_into_columns(const Problem& problem, const Group& group) {
  int tensor = problem.first_d();
  for (int i = 0; i < problem.step_count(); ++i) {
    const Step& step = problem.epilogue()[i];
    if (step.reads_tensor() && !group.modes(tensor++, kM).broadcast()) return false;
    if (!is_affine(step.op) && !(is_cheap(step.op) && i + 1 == problem.step_count())) return false;
  }
  return true;
}

}  // namespace ckreg::cuda
