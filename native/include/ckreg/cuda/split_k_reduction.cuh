// The split-K reduction adds the splits in order, so the bits never vary, and applies the epilogue
// once.
#pragma once

#include "ckreg/cuda/epilogue.cuh"

namespace ckreg::cuda {

constexpr int kReduceThreads = 256, kReduceBlocks = 2, kReduceRows = 16, kReduceColumns = 128;
constexpr int kReducePitch = kReduceColumns + 1, kReduceLines = kReduceThreads / kReduceColumns;

// A thread's share of a column. It waits for many loads at once: of `kRows` rows, and some splits.
template <int kRows, class Total, class Acc>
CKREG_DEVICE void add_splits(Total* sums, const Acc* source, int rows, int64_t row_length,
                             int splits, int64_t elements) {
  constexpr int kSplits = 128 / sizeof(Acc) / kRows;
#pragma unroll 1
  for (int row = threadIdx.x / kReduceColumns; row < rows; row += kRows * kReduceLines) {
    Total totals[kRows] = {};
#pragma unroll 1
    for (int split = 0; split < splits; split += kSplits) {
      Acc loaded[kRows][kSplits];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Acc* next = source + (row + i * kReduceLines) * row_length + split * elements;
        const int count = row + i * kReduceLines < rows ? splits - split : 0;
#pragma unroll
        for (int j = 0; j < kSplits; ++j, next += elements)
          loaded[i][j] = j < count ? *next : Acc(0);
      }
#pragma unroll
      for (int i = 0; i < kRows * kSplits; ++i)
        totals[i / kSplits] += loaded[i / kSplits][i % kSplits];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      if (row + i * kReduceLines < rows) sums[(row + i * kReduceLines) * kReducePitch] = totals[i];
  }
}

// Along y the grid shares the parts of a tile, each of `rows` rows.
template <class Core, class Scheduler>
static __global__ void __launch_bounds__(kReduceThreads, kReduceBlocks)
    reduce_splits(const __grid_constant__ ProblemParameter parameter, Scheduler scheduler,
                  PartialSums partial, int rows) {
  using Acc = typename Core::Acc;
  using Total = std::conditional_t<std::is_integral_v<Acc>, int64_t, Acc>;
  __shared__ Total sums[kReduceRows * kReducePitch];
  __shared__ int64_t words[ProblemParameter::kWords];
  parameter.copy_words<kReduceThreads>(words);
  __syncthreads();
  const Problem problem = parameter.view(Scheduler::kFlat, words);
  const TileShape shape = Core::shape(problem);
  const int across = (shape.n + kReduceColumns - 1) / kReduceColumns,
            column = threadIdx.x % kReduceColumns;
  Tile whole;
  for (int64_t index = blockIdx.x; scheduler.locate(problem, shape, index, whole);
       index += gridDim.x) {
    whole.split = 0;
    for (int part = blockIdx.y; part / across * rows < whole.rows; part += gridDim.y) {
      const Tile tile =
          whole.part(part / across * rows, rows, part % across * kReduceColumns, kReduceColumns);
      if (tile.columns <= 0) continue;
      const int64_t row_length = Columns(problem.group(tile.group)).count();
      wait_for_previous_kernel();
      if (column < tile.columns && !tile.zero) {
        const Acc* source = partial.of<Acc>(tile, row_length) + column;
        const int splits = int(problem.header->k_batch);
        rows > kReduceLines
            ? add_splits<4>(sums + column, source, tile.rows, row_length, splits, partial.elements)
            : add_splits<1>(sums + column, source, tile.rows, row_length, splits, partial.elements);
      }
      __syncthreads();
      store_tile<kReduceThreads>(problem, tile, sums, kReducePitch);
      __syncthreads();
    }
  }
  wait_for_previous_kernel();  // or with no tile, what follows could overtake it
}

}  // namespace ckreg::cuda
