// Every size is known on the host, so the schedule is a list of tiles made there.
#pragma once

#include <vector>

#include "ckreg/cuda/core.cuh"
#include "ckreg/cuda/tile_list.cuh"

namespace grouped {

using namespace ckreg;
using namespace ckreg::cuda;

class Schedule {
 public:
  struct Scheduler {
    static constexpr bool kFlat = true, kRagged = false;
    const ListedTile* entries;
    int64_t count;

    CKREG_DEVICE void prefetch() const { cuda::prefetch(entries, count * sizeof(ListedTile)); }

    CKREG_DEVICE bool locate(const Problem& problem, TileShape shape, int64_t index,
                             Tile& tile) const {
      if (index >= count) return false;
      tile = ListedTile(entries[index]).in(problem, shape);
      return true;
    }
  };

  static constexpr int kAddresses = 0;
  int64_t tiles, elements = 0, table_bytes;

  Schedule(const Problem& problem, TileShape shape) : entries_(list_tiles(problem, shape)) {
    for (int64_t index = 0; index < problem.header->groups; ++index)
      elements += problem.group(index).extent(kM) * problem.group(index).extent(kN);
    tiles = entries_.size();
    table_bytes = tiles * sizeof(ListedTile);
  }

  void bind(char* table, cudaStream_t stream) const {
    upload(table, entries_.data(), table_bytes, stream);
  }

  Scheduler scheduler(const Problem&, char* table, cudaStream_t) const {
    return {reinterpret_cast<const ListedTile*>(table), tiles};
  }

 private:
  std::vector<ListedTile> entries_;
};

}  // namespace grouped

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  return ckreg::cuda::make_kernel<grouped::Schedule, Params>(problem);
}
