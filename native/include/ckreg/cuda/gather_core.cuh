// The core that takes any dtype, stride and alignment. All threads load, then all multiply.
#pragma once

#include <cstddef>

#include "ckreg/cuda/gather_epilogue.cuh"
#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/cuda/gather_quantized.cuh"
#include "ckreg/cuda/mma.cuh"
#include "ckreg/cuda/tiled_kernel.cuh"
#include "ckreg/cuda/wgmma.cuh"

namespace ckreg::cuda {

template <class Params>
constexpr TileShape kGatherShape{Params::tile_m, Params::tile_n,
                                 lesser<int>(Params::tile_m, kBoxRows)};

template <class Params, class T, class Scheduler>
struct GatherTile {
  static constexpr int kPitch =
      Params::tile_n + 1;  // odd, so rows and columns both spread over banks
  static_assert((Params::tile_m == 32 || Params::tile_m % kBoxRows == 0) &&
                Params::tile_n % kBoxRows == 0);
  static_assert(greater(Params::tile_m, Params::tile_n) <= kGatherThreads);

  struct Stage {
    char a[round_up(Params::tile_m, kBoxRows) * kLineBytes], b[Params::tile_n * kLineBytes];
  };
  union {
    Stage stages[Params::stages];
    Accumulator<T> sums[Params::tile_m * kPitch];
    T results[Params::tile_m * GatherEpilogue<T, Params::tile_m, Params::tile_n>::kPitch];
  };
  int64_t words[ProblemParameter::kWords];
  Scheduler scheduler;
  Tile tile;
  bool found;
};

template <class Params, class T, class Scheduler, bool kQuantized>
struct GatherMemory : GatherTile<Params, T, Scheduler> {
  GatherLoader<T, Params::tile_m> a;
  GatherLoader<T, Params::tile_n> b;
  GatherEpilogue<T, Params::tile_m, Params::tile_n> epilogue;
};

template <class Params, class T, class Scheduler>
struct GatherMemory<Params, T, Scheduler, true> : GatherTile<Params, T, Scheduler> {
  GatherLoader<T, Params::tile_m> a;  // unless A is quantized too
  QuantizedLoader<T, greater(Params::tile_m, Params::tile_n)> quantized[2];  // by side
};

// Negative steps are the prologue, which only loads. The last kAhead are the tail, which only
// multiplies. With kVectors the loop holds none of the slow loaders, which would cost it registers.
template <bool kVectors, class Memory, class Multiplier>
CKREG_DEVICE void mainloop(const Problem& problem, Memory& memory, Multiplier& multiplier) {
  constexpr int kStages = sizeof(memory.stages) / sizeof(memory.stages[0]), kAhead = kStages - 1;
  constexpr int kStep = decltype(memory.a)::kStep;
  const Access a_access = memory.a.access, b_access = memory.b.access;
  const int64_t k_end = memory.tile.k_end;
  int64_t k = memory.tile.k_begin, a_offsets = 0, b_offsets = 0;  // k is the next to load
  const int steps = int((k_end - k + kStep - 1) / kStep);
  const int thread = remembered(threadIdx.x);
  int filling = 0, draining = 0;
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step, k += kStep) {
    auto& ready = memory.stages[draining];
    const auto wait_for_step = [&] {
      wait_for_copies<greater(kAhead - 1, 0)>();
      memory.a.settle(thread, a_access, ready.a);
      memory.b.settle(thread, b_access, ready.b);
      Multiplier::publish_writes();
      __syncthreads();
    };
    const auto load = [&](const auto& loader, Side side, Access how, char* destination,
                          int64_t& offsets) {
      if (kVectors || loader.copies_vectors()) {
        loader.load_vectors(thread, how, step + kAhead, k, k_end, destination, offsets);
      } else {
        loader.load_slowly(problem, memory.tile, side, k, destination);
      }
    };
    if (kAhead == 0 && step > 0) __syncthreads();  // the only stage is still being read
    if (kAhead > 0 && step >= 0) wait_for_step();
    if (k < k_end) {
      load(memory.a, kA, a_access, memory.stages[filling].a, a_offsets);
      load(memory.b, kB, b_access, memory.stages[filling].b, b_offsets);
      filling = filling == kAhead ? 0 : filling + 1;
    }
    commit_copies();
    if (kAhead == 0) wait_for_step();
    if (step < 0) continue;
    multiplier.multiply(ready.a, a_access == Access::along_rows, ready.b,
                        b_access == Access::along_rows);
    draining = draining == kAhead ? 0 : draining + 1;
  }
}

// The same loop for a quantized B, and an A that is quantized or is one tensor.
template <class Memory, class Multiplier>
CKREG_DEVICE void quantized_mainloop(Side first_quantized, Memory& memory, Multiplier& multiplier) {
  constexpr int kStages = sizeof(memory.stages) / sizeof(memory.stages[0]), kAhead = kStages - 1;
  constexpr int kStep = decltype(memory.a)::kStep;
  const Access a_access = first_quantized == kA ? Access::converted : memory.a.access;
  const int64_t k_end = memory.tile.k_end;
  int64_t k = memory.tile.k_begin, a_offsets = 0;
  const int steps = int((k_end - k + kStep - 1) / kStep);
  const int thread = remembered(threadIdx.x);
  const auto left = [&](int64_t from) { return int(lesser<int64_t>(kStep, k_end - from)); };
  int filling = 0, draining = 0;
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step, k += kStep) {
    auto &ready = memory.stages[draining], &empty = memory.stages[filling];
    const auto wait_for_step = [&] {
      wait_for_copies<greater(kAhead - 1, 0)>();
      const int64_t landed = k - kAhead * kStep;
#pragma unroll 1
      for (int side = first_quantized; side <= kB; ++side)
        memory.quantized[side].settle(thread, landed, left(landed), side == kA ? ready.a : ready.b);
      Multiplier::publish_writes();
      __syncthreads();
    };
    if (kAhead == 0 && step > 0) __syncthreads();
    if (kAhead > 0 && step >= 0) wait_for_step();
    if (k < k_end) {
#pragma unroll 1
      for (int side = first_quantized; side <= kB; ++side)
        memory.quantized[side].load(thread, k, left(k), side == kA ? empty.a : empty.b);
      if (a_access <= Access::along_rows) {
        memory.a.load_vectors(thread, a_access, step + kAhead, k, k_end, empty.a, a_offsets);
      } else if (first_quantized == kB) {
        memory.a.load_elements(k, k_end, empty.a);
      }
      filling = filling == kAhead ? 0 : filling + 1;
    }
    commit_copies();
    if (kAhead == 0) wait_for_step();
    if (step < 0) continue;
    multiplier.multiply(ready.a, a_access == Access::along_rows, ready.b, false);
    draining = draining == kAhead ? 0 : draining + 1;
  }
}

// Quantized operands have a kernel of their own, so that they cost the others no registers.
template <class Params, class T, class Scheduler, bool kQuantized>
static __global__ void __launch_bounds__(kGatherThreads, Params::blocks)
    gather_kernel(const __grid_constant__ Launch<Scheduler> launch) {
  using Memory = GatherMemory<Params, T, Scheduler, kQuantized>;
  using Multiplier = std::conditional_t<Params::target == "sm_90a",
                                        WarpgroupMultiplier<T, Params::tile_m, Params::tile_n>,
                                        WarpMultiplier<T, Params::tile_m, Params::tile_n>>;
  constexpr int kStep = kLineBytes / sizeof(T);
  constexpr bool kMayBeHot =
      Params::target == "sm_90a" && !kQuantized;  // the catch-alls stay small
  extern __shared__ __align__(1024) char bytes[];
  Memory& memory =
      *static_cast<Memory*>(__cvta_shared_to_generic(remembered(shared_address(bytes))));
  const Tile& tile = memory.tile;
  const Problem problem = launch.problem.view(Scheduler::kFlat, memory.words);
  launch.problem.template copy_words<kGatherThreads>(memory.words);
  if (threadIdx.x == 0) {
    memory.scheduler = launch.scheduler;
    memory.a.known_group = -1;
    if constexpr (!kQuantized) memory.b.known_group = memory.epilogue.known_group = -1;
  }
  __syncthreads();

  for (int64_t index = blockIdx.x;; index += gridDim.x) {
    // Find the tile, and where its rows start.
    if (threadIdx.x < 32) {
      constexpr TileShape kShape = kGatherShape<Params>;
      Tile next = {};
      Scheduler scheduler = memory.scheduler;
      const bool found = locate_work<kStep>(scheduler, problem, kShape, index, next);
      __syncwarp();
      if (threadIdx.x == 0) memory.scheduler = scheduler, memory.tile = next, memory.found = found;
      if constexpr (kMayBeHot) {
        if (threadIdx.x == 0 && found) memory.epilogue.decide(problem, next);
      }
    }
    __syncthreads();
    if (!memory.found) return;
    const Side first_quantized = kQuantized && problem.format(kA) ? kA : kB;
    if (first_quantized == kB) memory.a.prepare(problem, tile, kA, listed_rows(launch.scheduler));
    if constexpr (kQuantized) {
#pragma unroll 1
      for (int side = first_quantized; side <= kB; ++side)
        memory.quantized[side].prepare(problem, tile, Side(side), listed_rows(launch.scheduler));
    } else {
      memory.b.prepare(problem, tile, kB);
    }
    if constexpr (kMayBeHot) {
      if (memory.epilogue.spacing) memory.epilogue.prepare(problem, tile);
    }
    __syncthreads();

    Multiplier multiplier;
    if constexpr (kQuantized) {
      quantized_mainloop(first_quantized, memory, multiplier);
    } else if (memory.a.copies_vectors() && memory.b.copies_vectors()) {
      mainloop<true>(problem, memory, multiplier);
    } else {
      mainloop<false>(problem, memory, multiplier);
    }

    // The sums take the stages' place, so that threads can store in E's order.
    __syncthreads();
    if constexpr (kMayBeHot) {
      if (memory.epilogue.spacing) {
        memory.epilogue.store(multiplier, tile, memory.results);
        __syncthreads();
        continue;
      }
    }
#pragma unroll
    for (int block = 0; block < Multiplier::kBlocks; ++block) {
      auto* corner =
          memory.sums + Multiplier::first_row() * Memory::kPitch + Multiplier::first_column(block);
      for_each_sum<0, Multiplier::kRows>(
          multiplier.sums[block],
          [&](int row, int column, int, auto sum) { corner[row * Memory::kPitch + column] = sum; });
    }
    __syncthreads();
    finish_tile<kGatherThreads>(problem, tile, launch.partial, memory.sums, Memory::kPitch);
    __syncthreads();
  }
}

template <class Params, class T, class Scheduler>
class GatherCore {
 public:
  using Acc = Accumulator<T>;
  static constexpr bool kOnHopper = Params::target == "sm_90a";

  static CKREG_INLINE TileShape shape(const Problem&) {
    constexpr TileShape kShape = kGatherShape<Params>;
    return kShape;
  }

  int64_t table_bytes() const { return 0; }

  GatherCore(const Problem& problem, int64_t work) {
    if (!problem.format(kB) && !(takes_formats() && has_scaled_int8(problem))) {
      choose<false>();
    } else if constexpr (takes_formats()) {
      if (problem.header->ragged_k || (!problem.format(kA) && problem.members(kA) > 1))
        throw std::invalid_argument("a quantized B goes with no ragged K and no a_op");
      for (const Side side : {kA, kB}) QuantizedLoader<T, kBoxRows>::validate(problem, side);
      choose<true>();
    } else {
      throw std::invalid_argument("this instance was not compiled for quantized operands");
    }
    allow_shared_memory(problem, kernel_, bytes_);
    blocks_ = int(lesser<int64_t>(work, Params::blocks * multiprocessors(problem)));
  }

  void bind(const Problem&, char*, cudaStream_t) const {}

  void launch(const Problem&, const Launch<Scheduler>& launch, const char*,
              cudaStream_t stream) const {
    kernel_<<<blocks_, kGatherThreads, bytes_, stream>>>(launch);
  }

 private:
  static constexpr bool takes_formats() {
    return Params::dtypes == "all" && Scheduler::kFlat &&
           (sizeof(T) == 2 || std::is_same_v<T, float>);
  }

  template <bool kQuantized>
  void choose() {
    using Common = GatherTile<Params, T, Scheduler>;
    constexpr int kBytes = sizeof(GatherMemory<Params, T, Scheduler, kQuantized>);
    constexpr int kRows = Params::tile_m, kColumns = Params::tile_n;
    // Gather.shared_bytes, in ckreg/cores/cuda, promises this to the support rules.
    constexpr int kTables =
        kQuantized ? 8 * kRows + 48 * greater(kRows, kColumns) : 16 * kRows + 24 * kColumns;
    static_assert(kBytes <= offsetof(Common, words) + 1536 + kTables);
    kernel_ = gather_kernel<Params, T, Scheduler, kQuantized>, bytes_ = kBytes;
  }

  void (*kernel_)(Launch<Scheduler>);
  int blocks_, bytes_;
};

}  // namespace ckreg::cuda
