// The epilogue as data: any steps, dtypes and strides, applied to sums in shared memory.
#pragma once

#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/runtime.h"

namespace ckreg::cuda {

// How threads walk a tile so that neighbours store neighbours: in runs along one mode of E.
struct StoreOrder {
  static constexpr int kRun = 8;

  bool down = false;  // along M, and not N
  int mode = 0;
  int length = kRun;  // of a run, which never crosses the end of its mode
  int spacing = 1;    // between a run's elements in the tile

  CKREG_DEVICE StoreOrder(const Group& group, int e, const Tile& tile) {
    const Modes m = group.modes(e, kM), n = group.modes(e, kN);
    if (Columns(group).gated()) return;
    // When B and E are contiguous along different modes, the tile holds a short run of each.
    if (n.rank > 1 && n.stride[1] == 1 && n.extent[1] % kRun == 0 && n.extent[0] <= tile.columns) {
      const int block = int(n.extent[0]) * kRun;
      if ((block & (block - 1)) == 0 && ((tile.columns | tile.n) & (block - 1)) == 0) {
        mode = 1, spacing = int(n.extent[0]);
        return;
      }
    }
    down = m.stride[0] != 0 && (n.stride[0] == 0 ? tile.columns < kRun
                                                 : magnitude(m.stride[0]) < magnitude(n.stride[0]));
    const Modes modes = down ? m : n;
    const int bits =
        modes.rank == 1 ? kRun : int(modes.extent[0] | (down ? tile.m : tile.n) | kRun);
    length = bits & -bits;
  }
};

// `sums[row * pitch + column]` is a tile's sum. kThreads threads, no fewer than the tile has rows
// or columns, call this together. Each keeps to one run, and takes it in line after line.
template <int kThreads, class Acc>
CKREG_DEVICE void store_tile(const Problem& problem, const Tile& tile, const Acc* sums, int pitch) {
  constexpr int kRun = StoreOrder::kRun;
  const Group group = problem.group(tile.group);
  const StoreOrder order(group, problem.e(), tile);
  const Axis along = order.down ? kM : kN, across = order.down ? kN : kM;
  const int width = order.down ? tile.rows : tile.columns,
            lines = order.down ? tile.columns : tile.rows;
  const int64_t first_run = order.down ? tile.m : tile.n, first_line = order.down ? tile.n : tile.m;

  const int last_run = (width - 1) >> (__ffs(order.length) - 1), run_bits = 32 - __clz(last_run);
  const int thread = threadIdx.x % kThreads, run = thread & ((1 << run_bits) - 1);
  if (run > last_run) return;
  int start = run * order.length, count = lesser(order.length, width - start);
  if (order.spacing > 1) {
    const int blocks = (last_run + 1) / order.spacing;
    start = run % blocks * kRun * order.spacing + run / blocks, count = kRun;
  }
  const int run_step = order.down ? pitch : order.spacing, line_step = order.down ? 1 : pitch;
  sums += start * (order.down ? pitch : 1);
  const Columns columns(group);
  if (columns.gated() && run % 2) return;  // the gate columns' thread takes the up columns too
  const int64_t place = first_run + start;
  if (columns.gated()) count = int(lesser<int64_t>(kRun, columns.n / 2 - columns.result(place)));

  // Where the run starts in a tensor's line zero. E's is kept, and so is that of a lone D.
  const auto run_offset = [&](int tensor, int64_t index) {
    return group.modes(tensor, kBatch).offset(tile.batch) +
           group.modes(tensor, along).offset(index);
  };
  const int e = problem.e(), first_d = problem.first_d(),
            steps = tile.zero ? 0 : problem.step_count();
  const int64_t e_offset = run_offset(e, columns.result(place));
  const int64_t e_stride = group.modes(e, along).stride[order.mode];
  int64_t d_offset = 0;
  int known_d = -1;
#pragma unroll 1
  for (int line = thread >> run_bits; line < lines; line += kThreads >> run_bits) {
    Acc x[kRun], d[kRun] = {}, up[kRun] = {};
#pragma unroll 1
    for (int shift = columns.gated() ? kRun : 0;; shift = 0) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        x[i] = i < count && !tile.zero ? sums[line * line_step + i * run_step + shift] : Acc(0);
#pragma unroll 1
      for (int i = 0, tensor = first_d; i < steps - (shift > 0); ++i) {
        const Step step = problem.epilogue()[i];
        if (step.reads_tensor()) {
          if (tensor != known_d || columns.gated())
            d_offset = run_offset(known_d = tensor, columns.source(place + shift));
          load_run(d, problem.dtype(tensor), group.base(tensor),
                   d_offset + group.modes(tensor, across).offset(first_line + line),
                   group.modes(tensor, along).stride[order.mode] * columns.spacing(), count);
          ++tensor;
        }
        apply(step.op, Acc(step.alpha), Acc(step.beta), x, d);
      }
      if (shift == 0) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) up[i] = x[i];
    }
    if (columns.gated()) apply(Op::multiply, Acc(1), Acc(1), x, up);

    const int64_t offset = e_offset + group.modes(e, across).offset(first_line + line);
    visit_dtype<true>(problem.dtype(e), [&]<class T>(T) {
      if constexpr (!std::is_integral_v<T> || std::is_same_v<T, Acc>)
        store_run(x, reinterpret_cast<T*>(group.base(e)) + offset, e_stride, count);
    });
  }
}

// A tile's sums go to E or, under split-K, to the partial sums.
template <int kThreads, class Acc>
CKREG_DEVICE void finish_tile(const Problem& problem, const Tile& tile, const PartialSums& partial,
                              const Acc* sums, int pitch) {
  if (!partial.data) return store_tile<kThreads>(problem, tile, sums, pitch);
  if (tile.zero) return;
  const int64_t row_length = Columns(problem.group(tile.group)).count();
  Acc* destination = partial.of<Acc>(tile, row_length);
#pragma unroll 1
  for (int column = threadIdx.x % 32; column < tile.columns; column += 32)
#pragma unroll 4
    for (int row = threadIdx.x % kThreads / 32; row < tile.rows; row += kThreads / 32)
      destination[row * row_length + column] = sums[row * pitch + column];
}

constexpr int kReduceThreads = 256, kReduceBlocks = 2, kReduceRows = 16, kReduceColumns = 128;
constexpr int kReducePitch = kReduceColumns + 1, kReduceLines = kReduceThreads / kReduceColumns;

// A thread's share of a column. It waits for many loads at once: of `kRows` rows, and some splits.
template <int kRows, class Acc>
CKREG_DEVICE void add_splits(Acc* sums, const Acc* source, int rows, int64_t row_length, int splits,
                             int64_t elements) {
  constexpr int kSplits = 128 / sizeof(Acc) / kRows;
#pragma unroll 1
  for (int row = threadIdx.x / kReduceColumns; row < rows; row += kRows * kReduceLines) {
    Acc totals[kRows] = {};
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

// Split-K's second pass adds the splits in order, so the bits never vary, and applies the epilogue
// once. Along y the grid covers the parts of a tile, each of `rows` rows.
template <class Acc, class Scheduler>
static __global__ void __launch_bounds__(kReduceThreads, kReduceBlocks)
    reduce_splits(const __grid_constant__ ProblemParameter parameter, Scheduler scheduler,
                  TileShape shape, PartialSums partial, int rows) {
  __shared__ Acc sums[kReduceRows * kReducePitch];
  __shared__ int64_t words[ProblemParameter::kWords];
  parameter.copy_words<kReduceThreads>(words);
  __syncthreads();
  const Problem problem = parameter.view(Scheduler::kFlat, words);
  const int across = (shape.n + kReduceColumns - 1) / kReduceColumns,
            column = threadIdx.x % kReduceColumns;
  Tile whole;
  for (int64_t index = blockIdx.x; scheduler.locate(problem, shape, index, whole);
       index += gridDim.x) {
    whole.split = 0;
    const Tile tile = whole.part(blockIdx.y / across * rows, rows,
                                 blockIdx.y % across * kReduceColumns, kReduceColumns);
    if (tile.rows <= 0 || tile.columns <= 0) continue;
    const int64_t row_length = Columns(problem.group(tile.group)).count();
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

}  // namespace ckreg::cuda
