// Hopper's fast core: a persistent kernel whose warps each keep to one role.
//
//   scheduler warps -> work tiles -> producers (TMA) -> stages -> two consumers (wgmma)
#pragma once

#include <vector>

#include "ckreg/cuda/persistent_scheduler.cuh"
#include "ckreg/cuda/tiled_kernel.cuh"
#include "ckreg/cuda/tma_epilogue.cuh"
#include "ckreg/cuda/tma_scaled_mainloop.cuh"

namespace ckreg::cuda {

template <class Shape>
struct TmaMemory {
  Stage<Shape> stages[Shape::kStages];
  char staging[2][TmaEpilogue<Shape>::kStagingBytes];
  typename Shape::Scales scales[Shape::kStages];
  WorkTile<Shape> work_tiles[Shape::kWorkTiles];
  Barrier full[Shape::kStages], empty[Shape::kStages];
  Barrier placed[Shape::kWorkTiles], folded[Shape::kWorkTiles], done[Shape::kWorkTiles];
  Barrier turn[2];
  PersistentScheduler<Shape::kCluster> persistent;
  Dimensions dimensions;
  uint32_t acquired;  // a group whose maps the block may use
  static constexpr bool kHasRoom = (Shape::kFp8 ? Shape::kTileN : Shape::kTileM) < 256;
  static constexpr int kWords = kHasRoom ? ProblemParameter::kWords : 0;
  int64_t words[greater(kWords, 1)];
};

// One group's maps are a parameter. Several groups' are a table.
struct MapSource {
  GroupMaps only;
  const GroupMaps* table;
  Dimensions dimensions;

  CKREG_DEVICE const CUtensorMap* maps(const Tile& tile) const {
    return table ? table[tile.group].of : only.of;
  }
};

// A warp reads different parameters one after another, so several warps share them.
CKREG_DEVICE void copy_dimensions(Dimensions& copy, const Dimensions& parameter) {
  const uint32_t own = (kTmaThreads - 1 - threadIdx.x) / 4;
  if (own < 3 * 5) copy.of[own / 5][own % 5] = parameter.of[own / 5][own % 5];
}

template <class Params, class T, class Scheduler>
static __global__ void __launch_bounds__(TmaShape<Params, T, Scheduler>::kBoundThreads,
                                         Params::blocks)
    tma_kernel(const __grid_constant__ MapSource source,
               const __grid_constant__ Launch<Scheduler> launch, Counter* const counter) {
  using Shape = TmaShape<Params, T, Scheduler>;
  constexpr int kCluster = Shape::kCluster;
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<TmaMemory<Shape>*>(bytes);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int rank = blockIdx.x % kCluster;
  Mainloop<Shape> mainloop{memory.stages, memory.full, memory.empty, memory.scales};
  PipelineState<Shape::kWorkTiles> at;
  const Header& header = launch.problem.header;
  const auto view = [&] {
    return launch.problem.view(Shape::kFlat, memory.kWords ? memory.words : nullptr);
  };

  launch.scheduler.prefetch();
  if (source.table) {
    prefetch(source.table, header.groups * sizeof(GroupMaps));
    if (launch.problem.table)
      prefetch(launch.problem.table, launch.problem.word_count * sizeof(int64_t));
  }
  if (threadIdx.x == 0) {
    for (Barrier& barrier : memory.full) barrier.init(2 + 32 * Shape::kFp8);
    for (Barrier& barrier : memory.empty) barrier.init((Shape::kPingpong ? 4 : 8) * kCluster);
    for (Barrier& barrier : memory.placed) barrier.init(32);
    for (Barrier& barrier : memory.folded) barrier.init(32);
    for (Barrier& barrier : memory.done) barrier.init(8 + 2);
    for (Barrier& barrier : memory.turn) barrier.init(4);
    memory.persistent.init();
    memory.acquired = ~0u;
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (memory.kWords) launch.problem.template copy_words<kTmaThreads>(memory.words);
  if (!Shape::kFlat) copy_dimensions(memory.dimensions, source.dimensions);
  __syncthreads();
  arrive_at_cluster<kCluster>();

  // In this order the assembler puts the scheduler warps first, in code that a launch prefetches.
  if (warp >= 4) {
    // Consumers.
    if constexpr (Params::blocks == 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kConsumerRegisters));
    wait_for_cluster<kCluster>();
    const int consumer = warp / 4 - 1, first_box = Shape::kPingpong ? 0 : consumer * Shape::kBlocks;
    TmaEpilogue<Shape> epilogue{memory.staging[consumer], consumer, warp % 4, first_box};
    uint32_t turn_phase = consumer ^ 1;  // the first consumer starts
    if constexpr (Shape::kFp8) Fp8Mainloop<Shape>{mainloop, first_box}.begin_turns();
    for (;; at.next()) {
      memory.placed[at.index].wait(at.phase);
      const WorkTile<Shape>& work = memory.work_tiles[at.index];
      if (work.steps < 0) break;
      if (Shape::kPingpong && at.index % 2 != consumer) {
        mainloop.at.skip(work.steps);
      } else {
        typename Mainloop<Shape>::Sums sums = {};
        const auto pass_turn = [&] {
          if (Shape::kPingpong && lane == 0) memory.turn[consumer ^ 1].arrive();
        };
        pin(sums);
        if (Shape::kPingpong) memory.turn[consumer].wait(turn_phase), turn_phase ^= 1;
        if constexpr (Shape::kScaled) {
          if (work.steps)
            ScaledMainloop<Shape>{mainloop}.multiply(sums, work.tile.rows, work.steps, first_box,
                                                     work.b_scales, true);
          pass_turn();
        } else {
          work.steps ? mainloop.multiply(sums, work, first_box, pass_turn) : pass_turn();
        }
        pin(sums);
        memory.folded[at.index].wait(at.phase);
        const CUtensorMap* map = source.maps(work.tile) + kE;
        if constexpr (Shape::kIntegers) {
          epilogue.store_sums(sums, work, view(), launch.partial);
        } else if (Shape::kFp8 && !work.facts.store_width) {
          epilogue.store_sums(sums, work, view(), launch.partial);
        } else if (!work.facts.store_width) {
          launch.partial.data ? epilogue.store_partial(sums, work, view(), launch.partial)
                              : epilogue.store_general(sums, work, view());
        } else if (work.facts.store_width == GroupMaps::kUnaligned) {
          epilogue.store_unaligned(sums, work, view());
        } else {
          epilogue.store_hot(sums, work, map, header.gate != Gate::none);
        }
      }
      __syncwarp();
      if (lane == 0) memory.done[at.index].arrive();
    }
    if constexpr (Shape::kFp8) Fp8Mainloop<Shape>{mainloop, first_box}.end_turns();
    wait_for_stores<0>();
  } else {
    if constexpr (Params::blocks == 1)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kProducerRegisters));
    if (warp < 2) {
      // Producers.
      const bool ragged_k = Shape::kRagged && header.ragged_k;
      if (!source.table && elect_one()) prefetch_map(source.only.of + warp);
      wait_for_cluster<kCluster>();
      wait_for_previous_kernel();
      let_next_kernel_start();
      const auto want_next = [&] {
        if (counter) memory.persistent.want(at.index % Shape::kSchedulerWarps);
      };
      if (Shape::kFp8 && warp == kA) {
        for (;;) {
          __syncwarp();
          if (lane == 0) memory.done[at.index].arrive();  // first with the rehearsal
          at.next();
          memory.placed[at.index].wait(at.phase);
          const WorkTile<Shape>& work = memory.work_tiles[at.index];
          if (work.steps < 0) break;
          mainloop.template load<kA>(work, source.maps(work.tile) + kA, false, rank, [] {});
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
      }
      const bool elected = elect_one() && !(Shape::kFp8 && warp == kA);
      if (elected) memory.done[at.index].arrive();  // with the rehearsal
      for (at.next(); elected; at.next()) {
        memory.placed[at.index].wait(at.phase);
        const WorkTile<Shape>& work = memory.work_tiles[at.index];
        if (work.steps < 0) {
          if (warp == kB) want_next();  // or the other scheduler warp would never learn it
          break;
        }
        if (!Shape::kFp8 && warp == kA) {
          mainloop.template load<kA>(work, source.maps(work.tile) + kA, ragged_k, rank, [] {});
        } else {
          mainloop.template load<kB>(work, source.maps(work.tile) + kB, ragged_k, rank, want_next);
        }
        memory.done[at.index].arrive();
      }
    } else {
      // Scheduler warps. They take the block's tiles in turn, since each waits mostly on memory.
      const Problem problem = view();
      Scheduler scheduler = launch.scheduler;
      constexpr TileShape kShape = Shape::kShape;
      if (warp == 3) {
        if (lane == 0) plan_rehearsal(memory.work_tiles[0], problem);
        memory.placed[0].arrive(), memory.folded[0].arrive();
      }
      at.skip(warp - 1);
      for (int round = warp - 2;;
           round += Shape::kSchedulerWarps, at.skip(Shape::kSchedulerWarps)) {
        const int64_t index = memory.persistent.fetch_next_work(round, counter);
        Tile whole;
        if (!locate_work<Shape::kStep>(scheduler, problem, kShape, index, whole)) break;
        const Tile tile = whole.part(0, Shape::kTileM, rank * Shape::kTileN, Shape::kTileN);

        const GroupMaps::Facts facts =
            source.table ? source.table[tile.group].facts : source.only.facts;
        if (source.table) acquire_maps(source.maps(tile), uint32_t(tile.group), memory.acquired);

        WorkTile<Shape>& work = memory.work_tiles[at.index];
        memory.done[at.index].wait(at.phase ^ 1);
        place_boxes(work, tile, facts, header, memory.dimensions);
        if constexpr (Shape::kScaled) place_scales(work, tile, problem);
        if (lane == 0) {
          work.tile = tile, work.facts = facts, work.skipped = 0;
          work.steps = int(tile.k_end - tile.k_begin + Shape::kStep - 1) / Shape::kStep;
        }
        memory.placed[at.index].arrive();
        if (tile.k_begin < tile.k_end) {
          if constexpr (Shape::kScaled) work.b_scales.prefetch();
          if constexpr (Shape::kFp8) work.a_scales.prefetch();
        }
        if constexpr (!Shape::kIntegers)
          work.epilogue.fold(problem, tile, Shape::kWeightScale, facts.store_width, Shape::kScaled);
        memory.folded[at.index].arrive();
      }
      memory.done[at.index].wait(at.phase ^ 1);
      if (lane == 0) memory.work_tiles[at.index].steps = -1;
      memory.placed[at.index].arrive();
      wait_for_cluster<kCluster>();  // only now, since they signal a block only once it has asked
    }
  }
  // A block's barriers must outlive the signals that the others send to them.
  arrive_at_cluster<kCluster>(), wait_for_cluster<kCluster>();
}

template <class Params, class T, class Scheduler>
class TmaCore {
  using Shape = TmaShape<Params, T, Scheduler>;

 public:
  using Acc = Accumulator<T>;
  static constexpr bool kOnHopper = true;

  static constexpr TileShape kShape = Shape::kShape;

  static CKREG_INLINE TileShape shape(const Problem&) {
    return {kShape.m, kShape.n, kShape.granule};
  }

  TmaCore(const Problem& problem, int64_t work)
      : map_bytes_(problem.header->groups > 1 ? problem.header->groups * sizeof(GroupMaps) : 0) {
    Shape::validate(problem);
    const DeviceScope scope(problem, true);  // the grid is for the whole device
    allow_shared_memory(problem, kKernel, kBytes);
    set_attribute(problem, reinterpret_cast<const void*>(kKernel),
                  CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                  CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {Shape::kCluster, 1, 1};
    config_ = {dim3(Shape::kCluster), dim3(kTmaThreads), kBytes, nullptr, &cluster_,
               Shape::kCluster > 1};
    int resident = multiprocessors(problem) * Params::blocks;
    if (Shape::kCluster > 1) check(cudaOccupancyMaxActiveClusters(&resident, kKernel, &config_));
    config_.gridDim.x *= lesser<int64_t>(work, resident);
    claims_ = Params::blocks == 1 && !Shape::kBesidePacker &&
              pays_to_claim(problem, work / resident, Shape::kStep);
  }
  TmaCore(const TmaCore&) = delete;

  int64_t table_bytes() const { return map_bytes_ + claims_ * sizeof(Counter); }

  void bind(const Problem& problem, char* table, cudaStream_t stream) const {
    if (!map_bytes_) return;
    std::vector<GroupMaps> all(problem.header->groups);
    Dimensions unused;
    for (size_t group = 0; group < all.size(); ++group)
      all[group] = describe_group(problem, group, Shape::kARows, unused);
    upload(table, all.data(), map_bytes_, stream);
  }

  // With `overlaps`, only the loads wait for the kernel before.
  void launch(const Problem& problem, const Launch<Scheduler>& launch, char* table,
              cudaStream_t stream, bool overlaps = false) const {
    MapSource source = {};
    if (map_bytes_) {
      source.table = reinterpret_cast<const GroupMaps*>(table);
    } else {
      source.only = describe_group(problem, 0, Shape::kARows, source.dimensions);
    }
    cudaLaunchConfig_t config = config_;
    config.stream = stream;
    Counter* const counter = claims_ ? reinterpret_cast<Counter*>(table + map_bytes_) : nullptr;
    if (counter) clear_counter<<<1, 1, 0, stream>>>(counter);
    cudaLaunchAttribute attributes[] = {may_overlap(overlaps || counter), cluster_};
    config.attrs = attributes, ++config.numAttrs;
    check(cudaLaunchKernelEx(&config, kKernel, source, launch, counter));
  }

 private:
  static constexpr auto kKernel = tma_kernel<Params, T, Scheduler>;
  static constexpr size_t kBytes = sizeof(TmaMemory<Shape>);
  static_assert(kBytes + 1024 <= 228 * 1024 / Params::blocks,
                "too many stages for Hopper's shared memory");

  int64_t map_bytes_;
  bool claims_;
  cudaLaunchAttribute cluster_;
  cudaLaunchConfig_t config_;
};

}  // namespace ckreg::cuda
