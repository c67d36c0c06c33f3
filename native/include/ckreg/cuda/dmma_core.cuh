// Hopper's core for float64 and float32: a persistent kernel on the float64 tensor cores.
//
//   a producer warpgroup (tiles, then cp.async) -> stages -> consumer warps (mma.sync)
//
// The producers run on into the next tiles while the consumers multiply and store.
#pragma once

#include <stdexcept>

#include "ckreg/cuda/dmma_epilogue.cuh"
#include "ckreg/cuda/dmma_loader.cuh"
#include "ckreg/cuda/tiled_kernel.cuh"

namespace ckreg::cuda {

template <class Shape>
struct DmmaMemory {
  DmmaStage<Shape> stages[Shape::kStages];
  DmmaEpilogue<Shape> epilogues[Shape::kConsumers];
  DmmaWorkTile<Shape> work_tiles[Shape::kWorkTiles];
  Barrier full[Shape::kStages], empty[Shape::kStages];
  Barrier placed[Shape::kWorkTiles], done[Shape::kWorkTiles];
  int64_t words[ProblemParameter::kWords];
};

template <class Params, class T, class Scheduler>
static __global__ void __launch_bounds__(DmmaShape<Params, T>::kThreads, 1)
    dmma_kernel(const __grid_constant__ Launch<Scheduler> launch) {
  using Shape = DmmaShape<Params, T>;
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<DmmaMemory<Shape>*>(bytes);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const auto view = [&] { return launch.problem.view(Scheduler::kFlat, memory.words); };
  PipelineState<Shape::kWorkTiles> at;

  launch.scheduler.prefetch();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : memory.full) barrier.init(kWarpgroup);
    for (Barrier& barrier : memory.empty) barrier.init(Shape::kConsumers);
    for (Barrier& barrier : memory.placed) barrier.init(kWarpgroup);
    for (Barrier& barrier : memory.done) barrier.init(Shape::kConsumers);
  }
  launch.problem.template copy_words<Shape::kThreads>(memory.words);
  __syncthreads();

  if (warp >= 4) {
    // Consumers.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kConsumerRegisters));
    DmmaMainloop<Shape> mainloop{memory.stages, memory.full, memory.empty};
    for (;; at.next()) {
      memory.placed[at.index].wait(at.phase);
      const DmmaWorkTile<Shape>& work = memory.work_tiles[at.index];
      if (work.slices < 0) break;
      typename DmmaMainloop<Shape>::Sums sums = {};
      if (work.slices) mainloop.multiply(sums, work, {work.tile, warp - 4});
      DmmaEpilogue<Shape>& epilogue = memory.epilogues[warp - 4];
      const WarpTile<Shape> own(work.tile, warp - 4);
      work.plain ? epilogue.store_plain(sums, work, own)
                 : epilogue.store_general(sums, work.tile, own, view());
      __syncwarp();
      if (threadIdx.x % 32 == 0) memory.done[at.index].arrive();
    }
  } else {
    // Producers. They go back and forth over the tiles, which evens out a sorted list.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kProducerRegisters));
    Scheduler scheduler = launch.scheduler;
    const Side side = Side(warp / 2);
    DmmaLoader<Shape> loader{side, shared_address(side == kA ? memory.stages->a : memory.stages->b),
                             sizeof(DmmaStage<Shape>), memory.full, memory.empty};
    uint32_t inspected = ~0u;
    for (uint32_t round = 0;; ++round, at.next()) {
      const Problem problem = view();
      const int64_t index =
          int64_t(round) * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      Tile tile;
      if (!locate_work<Shape::kStep>(scheduler, problem, Shape::shape(problem), index, tile)) break;
      DmmaWorkTile<Shape>& work = memory.work_tiles[at.index];
      memory.done[at.index].wait(at.phase ^ 1);
      const int32_t* const listed = listed_rows(launch.scheduler);
      work.place(problem, tile, launch.partial, listed);
      if (tile.group != inspected)
        loader.inspect(problem.group(inspected = uint32_t(tile.group)), listed);
      if (threadIdx.x % loader.kThreads == 0) work.along_k[side] = loader.along_k;
      memory.placed[at.index].arrive();
      memory.placed[at.index].wait(at.phase);
      loader.load(work);
    }
    memory.done[at.index].wait(at.phase ^ 1);
    if (threadIdx.x == 0) memory.work_tiles[at.index].slices = -1;
    memory.placed[at.index].arrive();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

template <class Params, class T, class Scheduler>
class DmmaCore {
  using Shape = DmmaShape<Params, T>;

 public:
  using Acc = T;
  static constexpr bool kOnHopper = true;

  static CKREG_INLINE TileShape shape(const Problem& problem) { return Shape::shape(problem); }

  // Before a schedule divides by the height.
  static void validate(const Problem& problem) {
    const int64_t height = problem.header->family[3];
    if (height <= 0 || height > Shape::kSide || height % kBand)
      throw std::invalid_argument("the height of a tile must be a multiple of 8, up to 128");
    if (problem.group(0).modes(kA, kK).rank > Shape::kMostDepthRank)
      throw std::invalid_argument("K has too many modes");
  }

  DmmaCore(const Problem& problem, int64_t work)
      : blocks_(int(lesser<int64_t>(work, multiprocessors(problem)))) {
    allow_shared_memory(problem, dmma_kernel<Params, T, Scheduler>, kBytes);
  }

  int64_t table_bytes() const { return 0; }

  void bind(const Problem&, char*, cudaStream_t) const {}

  void launch(const Problem&, const Launch<Scheduler>& launch, const char*,
              cudaStream_t stream) const {
    dmma_kernel<Params, T><<<blocks_, Shape::kThreads, kBytes, stream>>>(launch);
  }

 private:
  static constexpr int kBytes = sizeof(DmmaMemory<Shape>);
  static_assert(kBytes + 1024 <= 228 * 1024, "too many stages for Hopper's shared memory");
  int blocks_;
};

}  // namespace ckreg::cuda
