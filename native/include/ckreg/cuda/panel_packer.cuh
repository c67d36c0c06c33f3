// Copies a panel of a 16-bit operand of any strides into a buffer, in which each row has a line of
// `pitch` elements with K in order. A block fits in what the TMA kernel leaves of a multiprocessor.
#pragma once

#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/cuda/runtime.h"

namespace ckreg::cuda {

// The next product waits only for this kernel, and must not start beside the one before.
CKREG_DEVICE void outlast_previous_kernel() {
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
}

constexpr int kPackRows = 64, kPackSteps = 3;

template <class T>
static __global__ void __launch_bounds__(kGatherThreads, 4)
    pack_gathered(const __grid_constant__ ProblemParameter parameter, Tile panel, Side side,
                  T* buffer, int64_t pitch) {
  using Loader = GatherLoader<T, kPackRows>;
  __shared__ __align__(1024) char steps[kPackSteps][kPackRows * kLineBytes];
  __shared__ int64_t words[ProblemParameter::kWords];
  __shared__ Loader loader;
  let_next_kernel_start();
  parameter.copy_words<kGatherThreads>(words);
  loader.known_group = -1;
  __syncthreads();
  const Problem problem = parameter.view(false, words);
  const int first = blockIdx.y * kPackRows, line = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const Tile tile =
      panel.part(side == kA ? first : 0, kPackRows, side == kB ? first : 0, kPackRows);
  loader.prepare(problem, tile, side);
  __syncthreads();
  // The buffer is contiguous along K, so a transposed tile is of no use.
  const Access how = loader.access == Access::along_rows ? Access::elements : loader.access;

  constexpr int kDepth = kPackSteps * Loader::kStep;
  for (int64_t k = blockIdx.x * kDepth; k < pitch; k += gridDim.x * kDepth) {
    const int count = int(lesser<int64_t>(kDepth, pitch - k)) / Loader::kStep;
    int64_t offsets = 0;
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      if (how == Access::elements) {
        loader.load_elements(k + step * Loader::kStep, tile.k_end, steps[step]);
      } else {
        loader.load_vectors(threadIdx.x, how, step, k + step * Loader::kStep, tile.k_end,
                            steps[step], offsets);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    for (int step = 0; step < count; ++step) loader.settle(threadIdx.x, how, steps[step]);
    __syncthreads();
    for (int row = line; row < loader.rows; row += Loader::kLinesAtOnce)
      for (int step = 0; step < count; ++step)
        reinterpret_cast<uint4*>(buffer + (first + row) * pitch + k + step * Loader::kStep)[chunk] =
            *reinterpret_cast<const uint4*>(steps[step] + chunk_offset(row, chunk));
    __syncthreads();
  }
  outlast_previous_kernel();
}

// When A and B are contiguous along different indices of K, a step of K is a square of eight of
// each. The squares that are neighbours in an operand come in runs, which may be steps apart.
struct Squares {
  static constexpr int kSide = 8, kWarps = 6;

  bool apply, transposed;
  uint32_t steps, run = 1, spacing = 1;

  Squares(const Group& group, Side side) : steps(group.extent(kK) / (kSide * kSide)) {
    const Modes k = group.modes(side, kK);
    transposed = k.rank > 1 && k.stride[1] == 1;
    const int64_t bits = uintptr_t(group.base(side)) / 2 | stride_bits(k, transposed) |
                         stride_bits(group.modes(side, kBatch)) |
                         stride_bits(group.modes(side, side == kA ? kM : kN));
    apply = k.rank > 1 && k.extent[0] == kSide && k.extent[1] == kSide &&
            k.stride[transposed] == 1 && bits % kSide == 0;
    for (int mode = 2, below = 1; mode < k.rank; below *= k.extent[mode++])
      if (k.stride[mode] == kSide) run = k.extent[mode], spacing = below;
  }
};

// A lane loads a square and its neighbours the rest of the run, so that loads are long. That spares
// L2 and shared memory, which the product needs. The warp then stores square after square.
template <class T>
static __global__ void __launch_bounds__(32 * Squares::kWarps, 5)
    pack_squares(const __grid_constant__ ProblemParameter parameter, Tile panel, Side side,
                 T* buffer, Squares squares) {
  constexpr int kSide = Squares::kSide;
  __shared__ uint4 chunks[Squares::kWarps][kSide][32 + 1];
  __shared__ int64_t words[ProblemParameter::kWords];
  let_next_kernel_start();
  parameter.copy_words<32 * Squares::kWarps>(words);
  __syncthreads();
  const Group group = parameter.view(false, words).group(0);
  const int lane = threadIdx.x % 32;
  auto& own = chunks[threadIdx.x / 32];

  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t row = index / squares.steps, within = index % squares.steps;
  const uint32_t runs = within / squares.run, across = runs % squares.spacing;
  const uint32_t step =
      (runs - across) * squares.run + within % squares.run * squares.spacing + across;
  const bool inside = row < (side == kA ? panel.rows : panel.columns);
  if (inside) {
    const Modes k = group.modes(side, kK);
    const T* source =
        reinterpret_cast<const T*>(group.base(side)) +
        group.modes(side, kBatch).offset(panel.batch) + k.offset(step * kSide * kSide) +
        group.modes(side, side == kA ? kM : kN).offset((side == kA ? panel.m : panel.n) + row);
    const int64_t stride = k.stride[!squares.transposed];
#pragma unroll
    for (int i = 0; i < kSide; ++i) copy_chunk_async(&own[i][lane], source + i * stride);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  const int count = __popc(__ballot_sync(kWholeWarp, inside));
  __syncwarp();

  const uint32_t line = row * squares.steps + step;
#pragma unroll 2
  for (int first = 0; first < count; first += 4) {
    uint32_t pairs[4];
    const char* place = reinterpret_cast<const char*>(&own[lane % kSide][first + lane / kSide]);
    squares.transposed ? load_matrices<true>(pairs, place) : load_matrices<false>(pairs, place);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = __shfl_sync(kWholeWarp, line, first + i) * 32 + lane;
      if (first + i < count) reinterpret_cast<uint32_t*>(buffer)[word] = pairs[i];
    }
  }
  outlast_previous_kernel();
}

// `panel` says which rows. With `overlaps`, the kernel before may still be running.
template <class T>
void pack_panel(const Problem& problem, const Tile& panel, Side side, T* buffer, int64_t pitch,
                cudaStream_t stream, bool overlaps) {
  const ProblemParameter parameter(problem, problem.tensors(), nullptr);
  const int rows = side == kA ? panel.rows : panel.columns;
  cudaLaunchAttribute attributes[] = {may_overlap(overlaps),
                                      {cudaLaunchAttributePreferredSharedMemoryCarveout}};
  attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  cudaLaunchConfig_t config{{}, {}, 0, stream, attributes, 2};
  if (const Squares squares(problem.group(0), side); squares.apply) {
    config.blockDim = 32 * Squares::kWarps;
    config.gridDim = ceil_div(rows * squares.steps, config.blockDim.x);
    check(cudaLaunchKernelEx(&config, pack_squares<T>, parameter, panel, side, buffer, squares));
  } else {
    const int64_t down = ceil_div(rows, kPackRows);
    config.blockDim = kGatherThreads;
    config.gridDim = dim3(lesser(ceil_div(pitch, kPackSteps * GatherLoader<T, kPackRows>::kStep),
                                 ceil_div(4 * multiprocessors(problem), down)),
                          down);
    check(cudaLaunchKernelEx(&config, pack_gathered<T>, parameter, panel, side, buffer, pitch));
  }
}

}  // namespace ckreg::cuda
