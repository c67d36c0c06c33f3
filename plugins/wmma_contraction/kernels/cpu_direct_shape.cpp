#include "cpu_direct_shape.h"

#include <algorithm>

namespace ckreg::cpu::direct {
namespace {

// Calls `body(begin, end, size)` for the whole blocks, and then for one that takes the rest.
template <class Body>
void cut(int64_t count, int64_t whole, int block, Body body) {
  if (whole) body(0, whole, block);
  if (whole < count) body(whole, count, count - whole);
}

}  // namespace

Shape::Shape(const Nest& nest, const Routines& routines, const Scheme& scheme,
             const Extents& tile) {
  const int size = size_of(routines.own);
  std::vector<int64_t> strides[3];
  for (int tensor = 0; tensor <= nest.e(); ++tensor) {
    const int buffer = std::min(tensor, kSums);
    const Box box = box_of(nest, scheme, tile, tensor);
    strides[buffer].assign(tile.size(), 0);
    for (size_t i = 0; i < box.size(); ++i)
      strides[buffer][scheme.layouts[buffer][i]] =
          scheme.in_place[buffer] ? size_of(nest.dtypes[tensor]) * box[i].memory
                                  : size * box[i].buffer;
    moves.emplace_back();
    if (!scheme.in_place[buffer])
      moves.back().emplace(box, nest.dtypes[tensor], tensor == nest.e(), routines);
  }
  for (int mode : scheme.layouts[kSums]) sums *= tile[mode];

  const auto list = [&](Role role) {
    std::vector<Offsets> all{{0, 0, 0}};
    for (size_t mode = 0; mode < tile.size(); ++mode) {
      if (scheme.roles[mode] != role) continue;
      const size_t period = all.size();
      all.resize(period * tile[mode]);
      for (size_t i = period; i < all.size(); ++i) {
        const auto [x, y, at] = all[i - period];
        all[i] = {x + strides[scheme.x][mode], y + strides[scheme.y][mode],
                  at + strides[kSums][mode]};
      }
    }
    const int64_t count = all.size();
    return Table{offsets_.keep(std::move(all)), count};
  };
  const Table repeats = list(Role::repeats), rows = list(Role::rows), depth = list(Role::depth);

  const Blocking b(nest, routines, scheme, tile);
  const int edge = b.lanes - (b.vectors - 1) * routines.lanes;
  if (scheme.runs) {
    const Patch::Routine* runs = scheme.streams ? routines.streams.runs : routines.runs;
    if (scheme.halves)
      runs = nest.dtypes[scheme.x] == DType::f16 ? routines.float16_runs : routines.bfloat16_runs;
    patches.push_back({runs[scheme.pairs], repeats, rows, depth, 0, b.vectors, edge});
    return;
  }
  if (scheme.sweeps()) {
    patches.push_back({scheme.pairs ? routines.streams.paired : routines.streams.scaled[b.rows - 1],
                       repeats, rows, depth, 0, b.vectors, edge});
    return;
  }
  const auto* const dots = scheme.streams ? routines.streams.dots : routines.dots;
  const auto add_dots = [&](Table some_rows, int height) {
    const int64_t whole = scheme.streams && !b.shares_y ? 0 : b.repeats - b.repeats % kDotRepeats;
    cut(b.repeats, whole, kDotRepeats, [&](int64_t begin, int64_t end, int) {
      const Table some{repeats.entries + begin, end - begin};
      patches.push_back(
          {dots[height - 1][end <= whole], some, some_rows, depth, 0, b.vectors, edge});
    });
  };
  const auto add_lanes = [&](Table some_rows, int height) {
    const Patch::Routine* const widths =
        scheme.pairs ? routines.paired : routines.scaled[height - 1];
    const int64_t whole = b.lanes / routines.lanes / b.block_vectors * b.block_vectors;
    cut(b.vectors, whole, b.block_vectors, [&](int64_t begin, int64_t end, int width) {
      patches.push_back({widths[width - 1], repeats, some_rows, depth, begin, end,
                         end == b.vectors ? edge : routines.lanes});
    });
  };
  cut(b.rows, b.rows - b.rows % b.block_rows, b.block_rows,
      [&](int64_t begin, int64_t end, int height) {
        const Table some{rows.entries + begin, end - begin};
        scheme.dots ? add_dots(some, height) : add_lanes(some, height);
      });
}

}  // namespace ckreg::cpu::direct
