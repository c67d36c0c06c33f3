// ckreg/cores/cpu/_cost.py follows these decisions.
#include "cpu_shape.h"

#include <algorithm>

#include "cpu_host.h"

namespace ckreg::cpu {
namespace {

// The cycles to move one vector by copying runs of this length, by transposing them, or neither.
double copying(int64_t run, int lanes) { return 2 * std::max(1.0, double(lanes) / run); }
double transposing(int64_t run, int lanes) {
  return (lanes / 4 + 2.0) * std::max(1.0, double(lanes) / run);
}
double gathering(int lanes) { return 1.5 * lanes; }

double packing(const Modes& along, const Modes& depth, int lanes) {
  if (along.stride[0] == 1) return copying(along.extent[0], lanes);
  const int64_t run = std::max(UnitMode::of(depth).within(512), UnitMode::of(along).within(512));
  return run < kShortestRun ? gathering(lanes) : transposing(run, lanes);
}

double storing(const Shape& shape, int lanes) {
  const int64_t along = shape.e_columns.extent[0], across = shape.e_rows.extent[0];
  if (shape.e_columns.stride[0] == 1)
    return shape.e_columns.rank == 1 || along % lanes == 0 ? 1 : 2 + 1.5 * copying(along, lanes);
  if (shape.e_rows.stride[0] == 1 && across >= kShortestRun)
    return 2 + copying(across, lanes) + transposing(shape.rows, lanes);
  return 2 * gathering(lanes);
}

double cycles(const Shape& shape, const TileCore& core) {
  const int lanes = core.lanes;
  const double rows = shape.rows, vectors = ceil_div(shape.columns, lanes);
  const double words = double(shape.depth) * core.operand_bytes / core.sum_bytes;
  const double stores = rows * vectors * storing(shape, lanes);
  if (shape.streams(core)) {
    if (shape.streaming_method() == Method::scaled_vectors) return rows * vectors * words + stores;
    const double left = shape.left_depth.stride[0] == 1 ? 2 : gathering(lanes);
    return rows * (shape.columns * (0.6 * words / lanes + 4) + left * words / lanes) + stores;
  }
  double left = 0;
  if (shape.copies_left(core))
    left = shape.left_depth.stride[0] == 1 ? copying(shape.left_depth.extent[0], lanes)
                                           : packing(shape.left_rows, shape.left_depth, lanes);
  const double right = packing(shape.right_columns, shape.right_depth, lanes);
  const double products = rows * vectors * (vectors == 1 ? 0.7 : 0.5);
  return words * (products + vectors * right + left * rows / lanes * ceil_div(vectors, 16)) +
         stores;
}

}  // namespace

Shape::Shape(const MergedProblem& problem, const Slice& slice, bool transposed, bool blocked)
    : transposed(transposed), blocks(sum_blocks(problem)), blocked(blocked) {
  const MergedGroup group = problem.group(slice.group);
  const int left = problem.operand(transposed ? kB : kA);
  const int right = problem.operand(transposed ? kA : kB);
  const Axis row_axis = transposed ? kN : kM, column_axis = transposed ? kM : kN;
  rows = slice.m_end - slice.m_begin;
  columns = group.extent(kN) / blocks;
  if (transposed) std::swap(rows, columns);
  depth = slice.zero ? 0 : slice.k_end - slice.k_begin;
  left_rows = group.modes(left, row_axis);
  left_depth = group.modes(left, kK);
  right_columns = group.modes(right, column_axis);
  right_depth = group.modes(right, kK);
  e_rows = group.modes(problem.e(), row_axis);
  e_columns = group.modes(problem.e(), column_axis);
  left_bytes = size_of(problem.dtype(left));
}

Method Shape::streaming_method() const {
  const bool along_columns = right_columns.stride[0] == 1 && right_depth.stride[0] != 1;
  return along_columns && !blocked ? Method::scaled_vectors : Method::dot_products;
}

bool Shape::streams(const TileCore& core) const {
  if (!core.strip_rows) return true;
  if (rows > core.stream_rows || (blocked && rows > core.decoded_rows)) return false;
  if (streaming_method() == Method::scaled_vectors)
    return rows <= 6 && columns >= 4 * core.lanes && is_contiguous(right_columns);
  // A dot product ends in a sum across lanes, which a short K does not repay. Each pass reads the
  // left rows again, so they must stay in the cache.
  const bool gathers = left_depth.stride[0] != 1 && rows > 2 && columns < 256;
  return right_depth.stride[0] == 1 && !gathers && rows * core.lanes <= depth &&
         (rows <= 8 || rows * depth * core.operand_bytes <= l2_cache_bytes() / 2);
}

bool Shape::copies_left(const TileCore& core) const {
  if (left_bytes != core.operand_bytes || left_depth.rank > 1) return true;
  const bool any_stride = left_bytes == core.sum_bytes && columns <= 2 * core.panel_columns;
  return !any_stride && !is_contiguous(left_depth);
}

// Vectors run along the axis that E is contiguous in, unless the other saves clearly more in
// padding and packing than its stores cost.
Shape orient(const MergedProblem& problem, const Slice& slice, const TileCore& core) {
  if (core.rounds || is_blocked(problem, kA) || is_blocked(problem, kB))
    return Shape(problem, slice, false, true);
  if (problem.header->gate != Gate::none) return Shape(problem, slice, false);
  const MergedGroup group = problem.group(slice.group);
  const bool transposed =
      group.modes(problem.e(), kM).stride[0] == 1 && group.modes(problem.e(), kN).stride[0] != 1;
  const Shape natural(problem, slice, transposed);
  const bool narrow = natural.columns * 2 <= core.lanes && natural.rows > natural.columns;
  if (!natural.depth) return natural;
  if (!core.strip_rows) return narrow ? Shape(problem, slice, !transposed) : natural;
  constexpr double kWorthComparing = 1 << 18;  // multiply-adds
  const double batches = slice.batch_end - slice.batch_begin;
  if (!narrow && batches * natural.rows * natural.columns * natural.depth < kWorthComparing)
    return natural;
  const Shape other(problem, slice, !transposed);
  return cycles(other, core) < 0.92 * cycles(natural, core) ? other : natural;
}

}  // namespace ckreg::cpu
