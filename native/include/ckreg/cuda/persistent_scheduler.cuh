// Which tile each cluster of the TMA core takes next.
//
// Short tiles are scheduled statically, back and forth, which evens out a list that has the longest
// first. Long ones are scheduled dynamically: claimed from a counter as the clusters come free.
// Besides evening out the ends, that starts tiles with an operand in common together, so that L2
// serves all but the first.
#pragma once

#include "ckreg/cuda/tma_work_tile.cuh"

namespace ckreg::cuda {

using Counter = unsigned long long;

// A claim is made only as a tile nears its end, so a short tile would wait for it.
inline bool pays_to_claim(const Problem& problem, int64_t rounds, int step) {
  constexpr int kLeastRounds = 3, kLeastSteps = 12;
  const Header& header = *problem.header;
  const int64_t shares = header.k_batch * (header.ragged_k ? problem.group(0).extent(kBatch) : 1);
  double depth = 0;
  for (int64_t group = 0; group < header.groups; ++group) depth += problem.group(group).extent(kK);
  return rounds >= kLeastRounds && depth / header.groups / shares >= kLeastSteps * step;
}

// The kernel that follows starts at once, and waits for this one only before its first load.
static __global__ void clear_counter(Counter* counter) {
  let_next_kernel_start();
  *counter = 0;
}

// It lives in shared memory. Two scheduler warps take a cluster's tiles in turn.
template <int kCluster>
struct PersistentScheduler {
  Barrier wanted[2], claimed[2];
  int64_t claims[2];

  CKREG_DEVICE void init() {
    for (Barrier& barrier : wanted) barrier.init(kCluster);
    for (Barrier& barrier : claimed) barrier.init(1);
  }

  // A producer of each block calls this once for each tile, as it nears the end of it.
  CKREG_DEVICE void want(int warp) {
    kCluster > 1 ? wanted[warp].arrive_in_block(0) : wanted[warp].arrive();
  }

  // The cluster's tile of a round. A whole warp calls this.
  CKREG_DEVICE int64_t fetch_next_work(int round, Counter* counter) {
    const int clusters = gridDim.x / kCluster, own = blockIdx.x / kCluster, warp = round % 2;
    if (!counter || round == 0)
      return int64_t(round) * clusters + (warp ? clusters - 1 - own : own);
    const uint32_t phase = (round - 1) / 2 % 2;
    int64_t index = 0;
    if (threadIdx.x % 32 == 0 && blockIdx.x % kCluster == 0) {
      wanted[warp].wait(phase);
      wait_for_previous_kernel();
      index = clusters + atomicAdd(counter, 1);
      for (int rank = 1; rank < kCluster; ++rank) claimed[warp].send(rank, claims[warp], index);
    } else if (threadIdx.x % 32 == 0) {
      claimed[warp].arrive_expecting(sizeof(index));
      claimed[warp].wait(phase);
      index = claims[warp];
    }
    return __shfl_sync(kWholeWarp, index, 0);
  }
};

}  // namespace ckreg::cuda
