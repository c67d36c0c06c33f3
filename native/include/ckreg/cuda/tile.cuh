// The unit of work that a family's scheduler hands to a CUDA core.
//
// A family's schedule is a host class with these members:
//
//   Schedule(const Problem&, TileShape)
//   static constexpr int kAddresses      how many addresses it adds to the groups'
//   int64_t tiles, elements              at most how many tiles; how many elements E has
//   int64_t table_bytes                  the workspace that it needs
//   void bind(char* table, cudaStream_t) const
//   Scheduler scheduler(const Problem&, char* table, cudaStream_t) const
//
// The scheduler is a kernel parameter. Its kFlat says whether every axis has one mode, and kRagged
// whether a problem may have a gate or a ragged K. A whole warp calls its
//
//   bool locate(const Problem&, TileShape, int64_t index, Tile&)
//
// with indices that never decrease, until it answers false. Before that, all of a grid may call its
// `prefetch()`, which asks L2 for whatever `locate` reads.
//
// For the gather, DMMA and skinny cores it may have a `const int32_t* a_rows`. Unless that is null,
// row m of the product is made of row a_rows[m] of A.
#pragma once

#include "ckreg/problem.h"

#define CKREG_DEVICE __device__ __forceinline__
// For a long lambda. Across a call the assembler would wait for every wgmma.
#define CKREG_INLINED __attribute__((always_inline))

namespace ckreg::cuda {

constexpr unsigned kWholeWarp = 0xffffffff;

// The assembler would rather work a value out again from slow special registers at each use. It
// cannot see through a shuffle. A whole warp calls this.
CKREG_DEVICE uint32_t remembered(uint32_t value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(value));
  return value;
}

// Of the lanes up to this one.
CKREG_DEVICE int64_t running_sum(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// Asks L2 for the first of these bytes, a sector for each thread of the grid.
CKREG_DEVICE void prefetch(const void* first, int64_t bytes) {
  const uint32_t own = 32 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (own < bytes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(first) + own));
}

// For a kernel that was launched with `may_overlap`, and the one before it.
CKREG_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
CKREG_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The cores give it as a constant, which turns the divisions into shifts.
struct TileShape {
  int m, n;
  int granule;  // every tile but a slice's last has a multiple of this many rows

  CKREG_INLINE int64_t count(int64_t rows, int64_t columns) const {
    return across(rows, m) * across(columns, n);
  }
  static CKREG_INLINE int64_t across(int64_t extent, int size) {
    return uint64_t(extent + size - 1) / uint32_t(size);
  }
};

struct Tile {
  int64_t group, batch;
  int64_t m, n;
  int64_t k_begin, k_end;
  int64_t element;  // the place of (0, 0) of this group and batch, if E were one packed array
  int rows, columns;
  int split;
  bool zero;  // write zeros: no product and no epilogue

  // Becomes tile `index` of the rows from `m_begin` to `m_end`.
  CKREG_INLINE void cut(int64_t m_begin, int64_t m_end, int64_t n_end, TileShape shape,
                        int64_t index) {
    // Tiles that run together form a square, whose operands stay in L2.
    constexpr int kBandRows = 2048;
    const int64_t down = TileShape::across(m_end - m_begin, shape.m);
    const int band = kBandRows / shape.m;
    int64_t within = take_coordinate(index, band * TileShape::across(n_end, shape.n));
    const int64_t first = index * band;
    const int64_t row = first + take_coordinate(within, lesser<int64_t>(band, down - first));
    // Equal tiles waste less than full ones followed by a sliver.
    const int64_t share = quotient(m_end - m_begin + down - 1, down);
    const int64_t height = TileShape::across(share, shape.granule) * shape.granule;
    m = m_begin + row * height;
    n = within * shape.n;
    rows = int(lesser(height, m_end - m));
    columns = int(lesser<int64_t>(shape.n, n_end - n));
  }

  CKREG_DEVICE Tile part(int first_row, int most_rows, int first_column, int most_columns) const {
    Tile tile = *this;
    tile.m += first_row;
    tile.n += first_column;
    tile.rows = lesser(most_rows, rows - first_row);
    tile.columns = lesser(most_columns, columns - first_column);
    return tile;
  }
};

template <class Scheduler>
CKREG_DEVICE const int32_t* listed_rows(const Scheduler& scheduler) {
  if constexpr (requires { scheduler.a_rows; }) return scheduler.a_rows;
  return nullptr;
}

// Finds a unit of work: a tile, and under split-K one share of its steps of `kStep`.
template <int kStep, class Scheduler>
CKREG_DEVICE bool locate_work(Scheduler& scheduler, const Problem& problem, TileShape shape,
                              int64_t index, Tile& tile) {
  const int64_t splits = problem.header->k_batch;
  const int64_t split = splits > 1 ? take_coordinate(index, splits) : 0;
  if (!scheduler.locate(problem, shape, index, tile)) return false;
  tile.split = int(split);
  if (splits > 1) {
    int64_t each = ceil_div(tile.k_end - tile.k_begin, kStep);
    const int64_t spare = take_coordinate(each, splits);
    tile.k_begin += (split * each + lesser(split, spare)) * kStep;
    tile.k_end = lesser(tile.k_end, tile.k_begin + (each + (split < spare)) * kStep);
    tile.k_begin = lesser(tile.k_begin, tile.k_end);
  }
  return true;
}

// Split-K's partial sums: a packed copy of E for each split.
struct PartialSums {
  char* data;
  int64_t elements;

  template <class Acc>
  CKREG_DEVICE Acc* of(const Tile& tile, int64_t row_length) const {
    return reinterpret_cast<Acc*>(data) + tile.split * elements + tile.element +
           tile.m * row_length + tile.n;
  }
};

}  // namespace ckreg::cuda
