// A slice as the tile code sees it, and which way round it is best seen.
#pragma once

#include "cpu_modes.h"

namespace ckreg::cpu {

struct Shape {
  bool transposed;  // the rows are N
  int blocks;       // of sums, in a tile
  bool blocked;     // an operand is quantized in blocks
  int64_t rows, columns, depth;
  Modes left_rows, left_depth, right_columns, right_depth, e_rows, e_columns;
  int left_bytes;  // of an element

  Shape(const MergedProblem& problem, const Slice& slice, bool transposed, bool blocked = false);

  Method streaming_method() const;
  bool streams(const TileCore& core) const;
  bool copies_left(const TileCore& core) const;
};

Shape orient(const MergedProblem& problem, const Slice& slice, const TileCore& core);

}  // namespace ckreg::cpu
