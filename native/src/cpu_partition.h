// How one slice is cut into tiles.
#pragma once

#include "cpu_modes.h"

namespace ckreg::cpu {

// Whatever orders an element's sum (method, splits, depth step) follows from the slice alone. Only
// the batches, rows and columns of a tile depend on the threads, so their number never changes a
// result.
struct Partition {
  Method method;
  bool transposed;                          // the rows are N
  int loaded[2];                            // members of A and of B
  int64_t splits, split_depth, depth_step;  // the second is that of the longest split
  int64_t depth_unit;                       // of which splits and K tiles start at multiples
  bool across_batches;                      // see Tile
  bool keeps_right;  // it is packed whole, so tiles that differ only in their rows share it
  int64_t tile_batches, tile_rows, tile_columns;
  int64_t row_tiles, column_tiles;
  int64_t tiles;  // over all batches; none if the slice is empty
};

// The time that a slice takes, roughly, in multiply-adds of float32.
double work_of(const MergedProblem& problem, const Slice& slice, const TileCore& core);

// How many tiles would let the threads finish together, and how many threads will come for them.
struct Demand {
  int64_t pieces, threads;
};

Partition partition(const MergedProblem& problem, const Slice& slice, const TileCore& core,
                    Demand demand);

// The tile over all of the slice's K.
Tile tile_at(const MergedProblem& problem, const Slice& slice, const Partition& cut, int64_t index);

}  // namespace ckreg::cpu
