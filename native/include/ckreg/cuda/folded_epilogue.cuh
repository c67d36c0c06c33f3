// An epilogue that has been reduced to a scale and a bias for each column, and an activation.
#pragma once

#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

// It lives in shared memory.
template <int kColumns>
struct FoldedEpilogue {
  uint8_t activation;  // Op::add for none
  float scale[kColumns], bias[kColumns];

  // Unless B is `quantized`, its later members are constant along K, so they scale the sums, as
  // `factor` does. If the epilogue is hot, its affine steps fold into the same scale and one bias.
  // A whole warp calls this.
  CKREG_DEVICE void fold(const Problem& problem, const Tile& tile, float factor, bool hot,
                         bool quantized = false) {
    constexpr int kEach = kColumns / 32;
    const int lane = threadIdx.x % 32;
    Affine affine[kEach];
#pragma unroll
    for (Affine& each : affine) each.scale = factor;
    Op last = Op::add;
    const int unused = quantized || tile.k_begin == tile.k_end ? problem.members(kB) - 1 : 0;
    int tensor = problem.operand(kB) + 1 + unused;
    const int steps = problem.members(kB) - 1 + (hot ? problem.step_count() : 0);
#pragma unroll 1
    for (int i = unused; i < (tile.zero || tile.columns <= 0 ? 0 : steps); ++i) {
      const Step step = problem.combine(kB)[i];  // the epilogue's steps follow B's
      if (!is_affine(step.op)) {
        last = step.op;
        break;
      }
      float d[kEach] = {};
      if (step.reads_tensor()) {
        const Group group = problem.group(tile.group);
        const Modes columns = group.modes(tensor, kN);
        int64_t offsets[kEach];
#pragma unroll
        for (int j = 0; j < kEach; ++j)
          offsets[j] = columns.offset(
              Columns(group).source(tile.n + lesser(lane + 32 * j, tile.columns - 1)));
        const int64_t batch = group.modes(tensor, kBatch).offset(tile.batch);
        visit_dtype<true>(problem.dtype(tensor), [&]<class D>(D) {
#pragma unroll
          for (int j = 0; j < kEach; ++j)
            d[j] =
                convert<float>(reinterpret_cast<const D*>(group.base(tensor))[batch + offsets[j]]);
        });
        ++tensor;
      }
#pragma unroll
      for (int j = 0; j < kEach; ++j) affine[j].fold(step, d[j]);
    }
#pragma unroll
    for (int j = 0; j < kEach; ++j)
      scale[lane + 32 * j] = affine[j].scale, bias[lane + 32 * j] = affine[j].bias;
    if (lane == 0) activation = uint8_t(last);
  }

  // To the sums of a warpgroup that has the whole tile.
  template <int kBlocks, int kSize>
  CKREG_DEVICE void apply(float (&sums)[kBlocks][kSize]) const {
    const int first = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const auto each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kBlocks * kSize; ++i)
        function(sums[i / kSize][i % kSize], first + i / kSize * kBoxRows + i / 2 % 2 * 8);
    };
    each([&](float& x, int column) { x = fmaf(x, scale[column], bias[column]); });
    if (Op(activation) == Op::relu) {
      each([](float& x, int) { x = relu(x); });
    } else if (is_sigmoid(Op(activation))) {
      each([gate = SigmoidGate::of(Op(activation))](float& x, int) { x = gate(x); });
    }
  }
};

}  // namespace ckreg::cuda
