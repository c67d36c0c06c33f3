// Finds which expert a tile belongs to. Only the device knows how many rows each has.
#pragma once

#include "ckreg/cuda/tile.cuh"

namespace fused_moe {

// An expert's sorted rows.
struct Share {
  int expert = 0, begin = 0, end = 0;
};

CKREG_DEVICE Share sorted_share(const int32_t* starts, int experts, int expert) {
  return expert < experts ? Share{expert, starts[expert], starts[expert + 1]} : Share{};
}

// A warp looks at 32 shares at once, and never goes back.
struct Walk {
  int first_share = 0;
  int64_t first_tile = 0;

  // Makes `index` count from the first tile of the share that has it, and gives that share's
  // number. If there is none it gives -1, and `first_tile` has counted all the tiles.
  template <class ShareAt, class CountTiles>
  CKREG_DEVICE int find(int64_t& index, Share& found, int shares, ShareAt share_at,
                        CountTiles count_tiles) {
    using namespace ckreg::cuda;
    for (; first_share < shares; first_share += 32) {
      const Share own = share_at(first_share + threadIdx.x % 32);
      const int64_t count = count_tiles(own.end - own.begin),
                    past = first_tile + running_sum(count);
      if (const unsigned reached = __ballot_sync(kWholeWarp, index < past)) {
        const int owner = __ffs(reached) - 1;
        const auto owners = [&](auto value) { return __shfl_sync(kWholeWarp, value, owner); };
        found = {owners(own.expert), owners(own.begin), owners(own.end)};
        index -= owners(past - count);
        return first_share + owner;
      }
      first_tile = __shfl_sync(kWholeWarp, past, 31);
    }
    return -1;
  }
};

}  // namespace fused_moe
