// The tile schedulers of problems whose sizes the host knows. tile.cuh has their interface.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "ckreg/cuda/runtime.h"
#include "ckreg/cuda/tile.cuh"

namespace ckreg::cuda {

// Every batch has the same tiles, so a tile's place follows from its number.
struct BatchedScheduler {
  static constexpr bool kFlat = false, kRagged = false;
  int64_t tiles, tiles_in_batch, m, n, k;

  static BatchedScheduler of(int64_t batches, int64_t m, int64_t n, int64_t k, TileShape shape) {
    return {batches * shape.count(m, n), shape.count(m, n), m, n, k};
  }

  CKREG_DEVICE void prefetch() const {}

  CKREG_INLINE Tile tile(TileShape shape, int64_t index) const {
    const int64_t within = take_coordinate(index, tiles_in_batch);
    Tile tile = {.batch = index, .k_end = k, .element = index * m * n};
    tile.cut(0, m, n, shape, within);
    return tile;
  }

  CKREG_INLINE bool locate(const Problem&, TileShape shape, int64_t index, Tile& found) const {
    if (index >= tiles) return false;
    found = tile(shape, index);
    return true;
  }
};

// The same within a part of the problem that starts at a batch, a row and a column. It has no
// split-K.
struct WindowScheduler {
  static constexpr bool kFlat = false, kRagged = false;
  BatchedScheduler within;
  int64_t batch, m, n;

  static WindowScheduler of(const Tile& window, TileShape shape) {
    return {BatchedScheduler::of(1, window.rows, window.columns, window.k_end, shape), window.batch,
            window.m, window.n};
  }

  CKREG_DEVICE void prefetch() const {}

  CKREG_INLINE bool locate(const Problem& problem, TileShape shape, int64_t index,
                           Tile& tile) const {
    if (!within.locate(problem, shape, index, tile)) return false;
    tile.batch = batch, tile.m += m, tile.n += n, tile.element = 0;
    return true;
  }
};

// Of a problem with one group.
class BatchedSchedule {
 public:
  using Scheduler = BatchedScheduler;

  static constexpr int kAddresses = 0;
  int64_t tiles, elements, table_bytes = 0;

  BatchedSchedule(const Problem& problem, TileShape shape) {
    const Group group = problem.group(0);
    const int64_t batches = group.extent(kBatch), m = group.extent(kM), n = group.extent(kN);
    scheduler_ = Scheduler::of(batches, m, n, group.extent(kK), shape);
    tiles = scheduler_.tiles;
    elements = batches * m * n;
  }

  void bind(char*, cudaStream_t) const {}
  Scheduler scheduler(const Problem&, char*, cudaStream_t) const { return scheduler_; }

 private:
  Scheduler scheduler_;
};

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

struct GroupedScheduler {
  static constexpr bool kFlat = true, kRagged = false;
  const ListedTile* entries;
  int64_t count;

  CKREG_DEVICE void prefetch() const { cuda::prefetch(entries, count * sizeof(ListedTile)); }

  CKREG_INLINE bool locate(const Problem& problem, TileShape shape, int64_t index,
                           Tile& tile) const {
    if (index >= count) return false;
    tile = ListedTile(entries[index]).in(problem, shape);
    return true;
  }
};

// Of groups of plain matrices: a list of tiles, made on the host.
class GroupedSchedule {
 public:
  using Scheduler = GroupedScheduler;

  static constexpr int kAddresses = 0;
  int64_t tiles, elements = 0, table_bytes;

  GroupedSchedule(const Problem& problem, TileShape shape) : entries_(list_tiles(problem, shape)) {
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

  // For a core that locates its tiles before the launch. It needs no table.
  Scheduler on_host() const { return {entries_.data(), tiles}; }

 private:
  std::vector<ListedTile> entries_;
};

}  // namespace ckreg::cuda
