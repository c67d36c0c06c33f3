// The tiles of groups whose sizes the host knows.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "ckreg/cuda/tile.cuh"

namespace ckreg::cuda {

struct alignas(16) ListedTile {
  uint32_t group, place;
  int64_t element;  // as in Tile

  CKREG_INLINE Tile in(const Problem& problem, TileShape shape) const {
    const Group own = problem.group(group);
    Tile tile = {.group = group, .k_end = own.extent(kK), .element = element};
    tile.cut(0, own.extent(kM), own.extent(kN), shape, place);
    return tile;
  }
};

// The longest come first, so that the multiprocessors finish together. A large group's tiles stay
// side by side all the same, to share its operands in L2.
inline std::vector<ListedTile> list_tiles(const Problem& problem, TileShape shape) {
  constexpr int kFewTiles = 8;
  std::vector<std::pair<double, ListedTile>> costed;
  int64_t elements = 0;
  for (uint32_t index = 0; index < problem.header->groups; ++index) {
    const Group group = problem.group(index);
    const int64_t count = shape.count(group.extent(kM), group.extent(kN));
    for (uint32_t place = 0; place < count; ++place) {
      const ListedTile listed{index, place, elements};
      const Tile tile = listed.in(problem, shape);
      const int rows = count > kFewTiles ? shape.m : tile.rows;
      const int columns = count > kFewTiles ? shape.n : tile.columns;
      const double loaded = double(rows + columns) * group.extent(kK);
      costed.push_back({loaded + rows * columns, listed});
    }
    elements += group.extent(kM) * group.extent(kN);
  }
  std::ranges::stable_sort(costed, std::greater(), &decltype(costed)::value_type::first);
  std::vector<ListedTile> tiles;
  for (const auto& [cost, listed] : costed) tiles.push_back(listed);
  return tiles;
}

}  // namespace ckreg::cuda
