// Where the TMA core finds the scales and zeros of a quantized operand. They are too small and too
// loosely aligned for the copy engine.
#pragma once

#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

constexpr int kScaleStep = 128;  // of K, in a stage of quantized weights

struct ScaleLayout {
  const char *scales, *zeros;  // the zeros, if any, have the scales' strides
  Op format;
  DType type;
  int64_t batch;
  uint32_t row, k;  // strides
  int row_shift, k_shift;

  // A block is 1, 32, 64 or 128 long.
  static CKREG_INLINE ScaleLayout of(const Problem& problem, const Group& group, Side side,
                                     const uint64_t* scales_and_zeros) {
    const Format format = problem.format(side);
    const int tensor = problem.operand(side) + 1;
    const auto stride = [&](Axis axis) { return group.modes(tensor, axis).stride[0]; };
    const auto shift = [](int64_t size) { return size == 1 ? 0 : 5 + int(size) / 64; };
    return {reinterpret_cast<const char*>(scales_and_zeros[0]),
            format.has_zeros ? reinterpret_cast<const char*>(scales_and_zeros[1]) : nullptr,
            format.op,
            problem.dtype(tensor),
            stride(kBatch),
            uint32_t(stride(side == kA ? kM : kN)),
            uint32_t(stride(kK)),
            shift(format.rows),
            shift(format.depth)};
  }

  CKREG_INLINE bool is_packed() const { return Format{format}.is_packed(); }
  CKREG_DEVICE const float* floats_at(int depth) const {
    return reinterpret_cast<const float*>(scales) + uint32_t(depth) / kScaleStep * k;
  }
};

// For the `kLines` lines of a tile's boxes. It lives in shared memory.
template <int kLines>
struct BlockScales {
  ScaleLayout layout;  // of the tile's batch
  int k_begin, k_last;
  bool in_boxes;  // whether each 64 lines share their scales
  uint32_t first[kLines];

  // A whole warp calls this, and `prefetch`. `source` says which of the operand's rows a line
  // holds.
  template <class Source>
  CKREG_DEVICE void place(ScaleLayout whole, int64_t batch, int begin, int end, Source source) {
    const int lane = threadIdx.x % 32;
    bool alike = true;
    uint32_t of_box = 0;
#pragma unroll
    for (int i = 0; i < kLines; i += 32) {
      const uint32_t own = (uint32_t(source(i + lane)) >> whole.row_shift) * whole.row;
      if (i % 64 == 0) of_box = __shfl_sync(kWholeWarp, own, 0);
      first[i + lane] = own, alike &= own == of_box;
    }
    alike = __all_sync(kWholeWarp, alike);
    whole.scales += batch * whole.batch * size_of(whole.type);
    if (whole.zeros) whole.zeros += batch * whole.batch;
    if (lane == 0) layout = whole, k_begin = begin, k_last = end - 1, in_boxes = alike;
    __syncwarp();
  }

  // A step cannot wait for the memory, so L2 is asked while the tile before is still multiplied.
  CKREG_DEVICE void prefetch() const {
    constexpr int kFetched = 64;  // bytes at a time
    const int size = size_of(layout.type), last = k_last >> layout.k_shift;
    const int apart = layout.k == 1 ? kFetched / size : 1;
#pragma unroll 1
    for (int block = k_begin >> layout.k_shift; block < last + apart; block += apart) {
#pragma unroll 1
      for (int line = threadIdx.x % 32; line < kLines; line += 32) {
        const uint64_t at = first[line] + lesser(block, last) * layout.k;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(layout.scales + at * size));
        if (layout.zeros) asm volatile("prefetch.global.L2 [%0];" ::"l"(layout.zeros + at));
      }
    }
  }
};

template <>
struct BlockScales<0> {};

}  // namespace ckreg::cuda
