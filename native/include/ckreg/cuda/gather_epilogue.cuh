// The gather core's hot epilogue, for 16-bit results with at most a bias and an activation.
//
// Each row's and column's place in E is found once for a tile. The arithmetic stays in registers,
// and the results change order in shared memory, so that they leave 16 bytes at a time.
#pragma once

#include "ckreg/cuda/epilogue.cuh"
#include "ckreg/cuda/gather_loader.cuh"

namespace ckreg::cuda {

// It lives in shared memory. The block's threads call each function together.
template <class T, int kTileM, int kTileN>
struct GatherEpilogue {
  static constexpr int kRun = StoreOrder::kRun, kPitch = kTileN + kRun;

  int spacing;  // of StoreOrder, or zero if the group's epilogue is not hot
  Op activation;
  int64_t known_group;
  int64_t row_offset[kTileM];
  T* column_start[kTileN];
  float scale[kTileN], bias[kTileN];

  // One thread calls this before `prepare`.
  CKREG_DEVICE void decide(const Problem& problem, const Tile& tile) {
    if (tile.group == known_group) return;
    known_group = tile.group;
    spacing = 0;
    const Group group = problem.group(tile.group);
    const int e = problem.e();
    if (problem.header->k_batch > 1 || problem.header->d_count > 1 || Columns(group).gated() ||
        problem.dtype(e) != problem.dtype(0) || !folds_into_columns(problem, group))
      return;
    const Modes n = group.modes(e, kN);
    const int mode = n.rank > 1 && n.stride[1] == 1;
    const int64_t apart = mode ? n.extent[0] : 1;
    const int64_t bits = uintptr_t(group.base(e)) / sizeof(T) | n.extent[mode] |
                         stride_bits(n, mode) | stride_bits(group.modes(e, kM)) |
                         stride_bits(group.modes(e, kBatch));
    if (n.stride[mode] == 1 && bits % kRun == 0 && apart * kRun <= kTileN &&
        (apart & (apart - 1)) == 0)
      spacing = int(apart);
  }

  CKREG_DEVICE void prepare(const Problem& problem, const Tile& tile) {
    const Group group = problem.group(tile.group);
    const int e = problem.e(), d = problem.first_d();  // which is E too, if there is no D
    const int row = kGatherThreads - 1 - threadIdx.x, column = threadIdx.x;
    if (row < tile.rows)
      row_offset[row] =
          group.modes(e, kBatch).offset(tile.batch) + group.modes(e, kM).offset(tile.m + row);
    if (column >= tile.columns) return;

    const Modes of_e = group.modes(e, kN), of_d = group.modes(d, kN);
    int64_t index = tile.n + column, e_offset = 0,
            d_offset = group.modes(d, kBatch).offset(tile.batch);
#pragma unroll 1
    for (int i = 0; i < of_e.rank; ++i) {
      const int64_t coordinate = i + 1 < of_e.rank ? take_coordinate(index, of_e.extent[i]) : index;
      e_offset += coordinate * of_e.stride[i], d_offset += coordinate * of_d.stride[i];
    }
    column_start[column] = reinterpret_cast<T*>(group.base(e)) + e_offset;

    Affine affine;
    Op last = Op::add;
#pragma unroll 1
    for (int i = 0; i < (tile.zero ? 0 : problem.step_count()); ++i) {
      const Step step = problem.epilogue()[i];
      float value[1] = {};
      if (step.reads_tensor()) load_run(value, problem.dtype(d), group.base(d), d_offset, 1, 1);
      is_affine(step.op) ? affine.fold(step, value[0]) : void(last = step.op);
    }
    scale[column] = affine.scale, bias[column] = affine.bias;
    if (column == 0) activation = last;
  }

  // A run's eight results are `spacing` columns apart, and become neighbours in `results`.
  template <class Multiplier>
  CKREG_DEVICE void store(const Multiplier& multiplier, const Tile& tile, T* results) const {
    const int bits = __ffs(spacing) - 1, within = spacing - 1, lane = threadIdx.x % 32;
    const Op op = activation;
    const SigmoidGate gate = SigmoidGate::of(op);
    const auto write = [&](auto activate) {
#pragma unroll
      for (int block = 0; block < Multiplier::kBlocks; ++block) {
        T* places[2];
        Affine affine[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int column = Multiplier::first_column(block) + lane / 4 + 8 * half;
          const int run = (column >> 3 & ~within) + (column & within);
          places[half] =
              results + Multiplier::first_row() * kPitch + run * kRun + (column >> bits & 7);
          affine[half] = {scale[column], bias[column]};
        }
        for_each_sum<0, Multiplier::kRows>(
            multiplier.sums[block], [&](int row, int, int half, float sum) {
              places[half][row * kPitch] =
                  T(activate(fmaf(sum, affine[half].scale, affine[half].bias)));
            });
      }
    };
    if (op == Op::add) {
      write([](float x) { return x; });
    } else {
      write([&](float x) { return op == Op::relu ? relu(x) : gate(x); });
    }
    __syncthreads();

    // Neighbouring threads take runs that are neighbours in E.
    constexpr int kRuns = kTileN / kRun;
    const int blocks = kRuns >> bits, own = threadIdx.x % kRuns;
    const int block = own & (blocks - 1), phase = own >> (__ffs(blocks) - 1);
    const int column = (block * kRun << bits) + phase, rows = column < tile.columns ? tile.rows : 0;
    T* const start = column_start[column];
    results += ((block << bits) + phase) * kRun;
#pragma unroll 4
    for (int row = threadIdx.x / kRuns; row < rows; row += kGatherThreads / kRuns)
      __stwb(reinterpret_cast<uint4*>(start + row_offset[row]),
             *reinterpret_cast<const uint4*>(results + row * kPitch));
  }
};

}  // namespace ckreg::cuda
