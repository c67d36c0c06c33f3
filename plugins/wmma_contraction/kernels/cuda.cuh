// Every batch has the same tiles, so a tile's place follows from its number.
#pragma once

#include "ckreg/cuda/core.cuh"

namespace contraction {

using namespace ckreg;
using namespace ckreg::cuda;

class Schedule {
 public:
  struct Scheduler {
    static constexpr bool kFlat = false, kRagged = false;
    int64_t tiles, tiles_in_batch, m, n, k;

    CKREG_DEVICE void prefetch() const {}

    CKREG_DEVICE bool locate(const Problem&, TileShape shape, int64_t index, Tile& tile) const {
      if (index >= tiles) return false;
      const int64_t within = take_coordinate(index, tiles_in_batch);
      tile = {.batch = index, .k_end = k, .element = index * m * n};
      tile.cut(0, m, n, shape, within);
      return true;
    }
  };

  static constexpr int kAddresses = 0;
  int64_t tiles, elements, table_bytes = 0;

  Schedule(const Problem& problem, TileShape shape) {
    const Group group = problem.group(0);
    const int64_t batches = group.extent(kBatch), m = group.extent(kM), n = group.extent(kN);
    tiles = batches * shape.count(m, n);
    elements = batches * m * n;
    scheduler_ = {tiles, shape.count(m, n), m, n, group.extent(kK)};
  }

  void bind(char*, cudaStream_t) const {}
  Scheduler scheduler(const Problem&, char*, cudaStream_t) const { return scheduler_; }

 private:
  Scheduler scheduler_;
};

}  // namespace contraction

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  return ckreg::cuda::make_kernel<contraction::Schedule, Params>(problem);
}
