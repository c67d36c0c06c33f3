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
template <int kThreads, class Acc, class Sum>
CKREG_DEVICE void store_as(const Problem& problem, const Tile& tile, const Sum* sums, int pitch) {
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
        x[i] =
            i < count && !tile.zero ? Acc(sums[line * line_step + i * run_step + shift]) : Acc(0);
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
      if constexpr (std::is_integral_v<Acc> ? std::is_same_v<T, Acc> : !std::is_integral_v<T>)
        store_run(x, reinterpret_cast<T*>(group.base(e)) + offset, e_stride, count);
    });
  }
}

// Only an integer result wraps, so a floating-point one has its integer sums finished in float64.
template <int kThreads, class Sum>
CKREG_DEVICE void store_tile(const Problem& problem, const Tile& tile, const Sum* sums, int pitch) {
  if constexpr (!std::is_integral_v<Sum>) {
    store_as<kThreads, Sum>(problem, tile, sums, pitch);
  } else if (problem.dtype(problem.e()) == DType::i32) {
    store_as<kThreads, int32_t>(problem, tile, sums, pitch);
  } else {
    store_as<kThreads, double>(problem, tile, sums, pitch);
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

}  // namespace ckreg::cuda
