// From finished sums to E. A strip of rows goes through every step while it is in the L1 cache.
#pragma once

#include "ckreg/cpu/elementwise.h"
#include "ckreg/cpu/lines.h"
#include "ckreg/cpu/shuffle.h"
#include "ckreg/cpu/store.h"

namespace ckreg::cpu::inline CKREG_ISA {

CKREG_INLINE int all_members(const Tile& tile, const Operand& operand) {
  return tile.problem->members(operand.axis == kM ? kA : kB);
}

// Whether sums may go from registers to E: they need at most one row added to them and no
// conversion but a quick one, and each vector of them is contiguous there.
template <class T>
CKREG_INLINE bool can_store_directly(const Tile& tile, const Matrix& e) {
  const Problem& problem = *tile.problem;
  const bool only_bias = problem.step_count() == 1 && problem.epilogue()->op == Op::add &&
                         tile.group.modes(problem.first_d(), tile.left.axis).broadcast();
  const bool typed = e.type == kOwnType<T> || (kPaired && e.type == DType::bf16);
  return (problem.step_count() == 0 || only_bias) && typed &&
         tile.left.members + tile.right.members == problem.first_d() &&
         (is_contiguous(e.columns) ||
          (e.columns.stride[0] == 1 && e.columns.extent[0] % kLanes<T> == 0));
}

// Some rows of a tile's sums, and the columns of the product that they stand for.
template <class T>
struct Strip {
  Range rows, columns;
  Block<T> sums;
};

template <class T>
void fold_tensor(const Tile& tile, int tensor, const Step& step, const Strip<T>& strip,
                 const Scratch& scratch) {
  const Matrix d = tile.over_result(tensor);
  const bool one_row = d.rows.broadcast();
  const int64_t pitch = strip.sums.pitch;
  int64_t offsets[kMaxStripRows];
  list_offsets(d.rows, strip.rows, offsets);
  T* loaded = static_cast<T*>(scratch.member);
  load_lines<T>({d, offsets, one_row ? 1 : strip.rows.size(), strip.columns}, loaded, pitch);
  apply_step<T>(step, strip.sums, loaded, one_row ? 0 : pitch);
}

// The scales that the loads left out, then the epilogue up to any gate's activation.
template <class T>
void apply_steps(const Tile& tile, const Strip<T>& strip, const Scratch& scratch) {
  if (tile.method == Method::zero) return;
  const Problem& problem = *tile.problem;
  const auto apply_scales = [&](const Operand& operand) {
    for (int i = operand.members; i < all_members(tile, operand); ++i)
      fold_tensor(tile, operand.first + i, operand.steps[i - 1], strip, scratch);
  };
  if (tile.depth.size()) {
    apply_scales(tile.left);
    apply_scales(tile.right);
  }
  const int steps = problem.step_count() - (tile.gate() != Gate::none);
  for (int i = 0, d = problem.first_d(); i < steps; ++i) {
    const Step& step = problem.epilogue()[i];
    if (step.reads_tensor())
      fold_tensor(tile, d++, step, strip, scratch);
    else
      apply_step(step, strip.sums);
  }
}

// Gathers the even columns at the start of each row, and moves the odd ones to `odd`.
template <class T>
void deinterleave(Block<T> x, T* odd) {
  for (int64_t row = 0; row < x.rows; ++row, odd += x.pitch) {
    T* const line = x.data + row * x.pitch;
    for (int64_t i = 0; i < x.columns; i += 2 * kLanes<T>) {
      const Vec<T> a = load(line + i);
      const Vec<T> b = i + kLanes<T> < x.columns ? load(line + i + kLanes<T>) : Vec<T>{};
      store(line + i / 2, shuffle<every_other<0>>(a, b));
      store(odd + i / 2, shuffle<every_other<1>>(a, b));
    }
  }
}

// Only an integer result wraps, so a floating-point one has its integer sums finished in float64.
CKREG_INLINE bool widens(const Tile& tile) {
  return tile.problem->dtype(tile.problem->e()) != DType::i32;
}

// The total of a strip's splits, which are `stride` apart. It lies past any strip of a D.
inline double* widened(Block<Wrapping> strip, int64_t splits, int64_t stride,
                       const Scratch& scratch) {
  constexpr int64_t kStrip = kMaxStripRows * kMaxColumns;
  static_assert(2 * kStrip * sizeof(double) <= kMaxBlockBytes);
  double* const totals = static_cast<double*>(scratch.member) + kStrip;
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t i = 0, at = row * strip.pitch; i < strip.columns; i += kLanes<double>) {
      Vec<double> total{};
      for (int64_t split = 0; split < splits; ++split)
        total +=
            load_widened<double, DType::i32>(own_storage(strip.data + split * stride + at + i));
      store(totals + at + i, total);
    }
  }
  return totals;
}

// Leaves the values of E at the start of each row. `ups` is used only with gates in halves.
template <class T>
void apply_epilogue(const Tile& tile, Range rows, T* first, const Scratch& scratch,
                    T* first_ups = nullptr) {
  const Problem& problem = *tile.problem;
  if (!problem.step_count() && tile.left.members + tile.right.members == problem.first_d()) return;
  for (int64_t row = rows.begin, at = 0; row < rows.end;
       row += kMaxStripRows, at += kMaxStripRows * tile.pitch()) {
    const Range strip = rows.from(row, kMaxStripRows);
    Block<T> sums{first + at, strip.size(), tile.columns.size(), tile.pitch()};
    apply_steps<T>(tile, {strip, tile.columns, sums}, scratch);
    if (tile.gate() == Gate::none) continue;
    T* const ups = tile.gate() == Gate::halves ? first_ups + at : static_cast<T*>(scratch.member);
    if (tile.gate() == Gate::halves) {
      apply_steps<T>(tile, {strip, tile.up_columns(), {ups, sums.rows, sums.columns, sums.pitch}},
                     scratch);
    } else {
      deinterleave(sums, ups);
      sums.columns /= 2;
    }
    apply_step(problem.epilogue()[problem.step_count() - 1], sums);
    apply_step<T>({Op::multiply, 1, 1}, sums, ups, sums.pitch);
  }
}

// Rows of every D are read before those of E are written, so E may be one of them.
template <class T>
void finish_rows(const Tile& tile, Range rows, T* sums, const Scratch& scratch, T* ups = nullptr) {
  const Matrix e = tile.over_result(tile.problem->e());
  const bool widening = kSame<T, Wrapping> && widens(tile);
  const int64_t pitch = tile.pitch();
  const bool tall = !widening && (stores_transposed<T>(e) || pitch <= 128);
  const int64_t height = tall ? kBandRows : kMaxStripRows;
  for (int64_t row = rows.begin, at = 0; row < rows.end; row += height, at += height * pitch) {
    const Range part = rows.from(row, height);
    if constexpr (kSame<T, Wrapping>) {
      if (widening) {
        const Block<T> strip{sums + at, part.size(), tile.columns.size(), pitch};
        finish_rows(tile, part, widened(strip, 1, 0, scratch), scratch);
        continue;
      }
    }
    apply_epilogue(tile, part, sums + at, scratch, ups ? ups + at : ups);
    store_block(e, part, tile.e_columns(), sums + at, pitch);
  }
}

// For a tile whose sums are all in memory.
template <class T>
void finish_tile(const Tile& tile, T* sums, const Scratch& scratch) {
  finish_rows(tile, tile.rows, sums, scratch, sums + tile.rows.size() * tile.pitch());
}

// For a tile with nothing to sum.
template <class T>
void finish_zeros(const Tile& tile, const Scratch& scratch) {
  T* strip = static_cast<T*>(scratch.sums);
  for (int64_t row = tile.rows.begin; row < tile.rows.end; row += kMaxStripRows) {
    const Range rows = tile.rows.from(row, kMaxStripRows);
    clear<T>({strip, rows.size() * sum_blocks(*tile.problem), tile.columns.size(), tile.pitch()});
    finish_rows(tile, rows, strip, scratch, strip + rows.size() * tile.pitch());
  }
}

template <class T>
void reduce_splits(const Tile& tile, int64_t splits, int64_t stride, const Scratch& scratch) {
  const Block<T> sums{static_cast<T*>(tile.split_sums),
                      tile.rows.size() * sum_blocks(*tile.problem), tile.columns.size(),
                      tile.pitch()};
  if constexpr (kSame<T, Wrapping>) {
    if (widens(tile)) {
      for (int64_t row = 0; row < sums.rows; row += kMaxStripRows) {
        const Range rows = tile.rows.from(tile.rows.begin + row, kMaxStripRows);
        const Block<T> strip{sums.data + row * sums.pitch, rows.size(), sums.columns, sums.pitch};
        finish_rows(tile, rows, widened(strip, splits, stride, scratch), scratch);
      }
      return;
    }
  }
  for (int64_t split = 1; split < splits; ++split)
    apply_step<T>({Op::add, 1, 1}, sums, sums.data + split * stride, sums.pitch);
  finish_tile(tile, sums.data, scratch);
}

}  // namespace ckreg::cpu::inline CKREG_ISA
