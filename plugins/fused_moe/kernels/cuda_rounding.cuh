// Rounds rows to fp8, with a scale for each 128 of K.
#pragma once

#include "ckreg/cuda/weight_blocks.cuh"

namespace fused_moe {

// Each block's scales are together, so a tile reads few sectors of them.
struct Fp8Rows {
  char* values;
  float* scales;
  int64_t pitch, rows;

  // Sixteen lanes hold a block, eight values each, and a whole warp calls this.
  template <class T>
  CKREG_DEVICE void store(uint4 eight, int64_t row, int column, bool inside) const {
    using namespace ckreg::cuda;
    const uint32_t words[4] = {eight.x, eight.y, eight.z, eight.w};
    Pair<T> both = {};
#pragma unroll
    for (const uint32_t word : words) both = __hmax2(both, __habs2(as_pair<T>(word)));
    // A NaN is passed over here, and stays one below. The floor keeps the factor finite.
    float largest = fmaxf(inside ? float(__hmax(both.x, both.y)) : 0, 0x1p-117f);
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    const float scale = largest * (1.f / 448), factor = reciprocal(scale);
    uint16_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair<T> pair = as_pair<T>(words[i]);
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
          : "=h"(pairs[i])
          : "f"(float(pair.x) * factor), "f"(float(pair.y) * factor));
    }
    if (!inside) return;
    __stwb(reinterpret_cast<uint2*>(values + row * pitch + column),
           {pairs[0] | uint32_t(pairs[1]) << 16, pairs[2] | uint32_t(pairs[3]) << 16});
    if (column % kScaleStep == 0) __stwb(scales + column / kScaleStep * rows + row, scale);
  }
};

// It starts beside the sort, and outlasts it for the sake of the kernel that waits for both.
template <class T>
static __global__ void __launch_bounds__(256)
    round_tokens(const T* x, int64_t pitch, int columns, const Fp8Rows to) {
  using namespace ckreg::cuda;
  constexpr int kAtOnce = 4;
  let_next_kernel_start();
  const int64_t across = ckreg::ceil_div(columns, kScaleStep);
  int64_t first = (blockIdx.x * int64_t(blockDim.x) + threadIdx.x) / 16;
  const int column = int(ckreg::take_coordinate(first, across)) * kScaleStep + threadIdx.x % 16 * 8;
  first *= kAtOnce;
  const auto inside = [&](int i) { return first + i < to.rows && column < columns; };
  uint4 loaded[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    loaded[i] = inside(i) ? __ldg(reinterpret_cast<const uint4*>(x + (first + i) * pitch + column))
                          : uint4{};
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) to.store<T>(loaded[i], first + i, column, inside(i));
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <class T>
void launch_rounding(const T* x, int64_t pitch, int columns, const Fp8Rows& to,
                     cudaStream_t stream) {
  using namespace ckreg;
  const int64_t blocks = ceil_div(to.rows, 4) * ceil_div(columns, cuda::kScaleStep);
  cudaLaunchAttribute overlap = cuda::may_overlap(true);
  const cudaLaunchConfig_t config = {dim3(ceil_div(blocks, 16)), dim3(256), 0, stream, &overlap, 1};
  cuda::check(cudaLaunchKernelEx(&config, round_tokens<T>, x, pitch, columns, to));
}

}  // namespace fused_moe
