// Cuts a strided copy into boxes that are contiguous, in runs, at the source and the destination.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "ckreg/problem.h"

namespace ckreg::cuda {

constexpr int kCopyThreads = 256, kRowRounds = 4;
CKREG_INLINE constexpr int copy_rounds(int width) { return lesser(16, 64 / width); }
// Padding adds at most a half.
CKREG_INLINE constexpr int copy_capacity(int width) {
  return kCopyThreads * copy_rounds(width) * 3 / 2;
}

enum End { kSource, kDestination };

struct CopyMode {
  int64_t extent, stride[2];  // in bytes, at each end
  int64_t box = 1;
};

template <int kRank>
struct CopyPlan {
  static constexpr int kBoxRank = lesser(kRank, 6);

  // Element i of a box, in one end's order, lies at the sum of step[m] * (i / volume of the modes
  // before m). The sums wrap, and are right as signed numbers.
  struct Walk {
    uint32_t reciprocal[kBoxRank], global_step[kBoxRank], shared_step[kBoxRank];
  };
  // A mode's last box starts early, so that every box is whole. It copies some elements again.
  struct Cut {
    int64_t count, box, last, stride[2];
  };

  uint64_t address[2];
  int64_t first_block, blocks, boxes, chunks;
  int volume, box_rank, cut_rank;
  Walk walk[2];
  Cut cuts[kRank];
};

// Every mode of A and E, merged where both allow it, and in the destination's order.
inline std::vector<CopyMode> copy_modes(const Problem& problem, int64_t index) {
  const Group group = problem.group(index);
  const Modes from = group.modes(0, kBatch), to = group.modes(problem.e(), kBatch);
  const int size = size_of(problem.dtype(0));
  std::vector<CopyMode> all, merged;
  for (int i = 0; i < group.first_mode(4); ++i)
    if (from.extent[i] != 1)
      all.push_back({from.extent[i], {from.stride[i] * size, to.stride[i] * size}});
  std::ranges::stable_sort(all, {},
                           [](auto& mode) { return magnitude(mode.stride[kDestination]); });
  for (const CopyMode& mode : all) {
    const auto follows = [&](End end) {
      return mode.stride[end] == merged.back().stride[end] * merged.back().extent;
    };
    if (!merged.empty() && follows(kSource) && follows(kDestination)) {
      merged.back().extent *= mode.extent;
    } else {
      merged.push_back(mode);
    }
  }
  if (merged.empty()) merged.push_back({1, {size, size}});
  return merged;
}

// The most bytes, up to `width`, that can move as one element.
inline int copy_width(const std::vector<CopyMode>& modes, int size, int width) {
  if (modes[0].stride[kSource] != size || modes[0].stride[kDestination] != size) return size;
  int64_t bits = width | modes[0].extent * size;
  for (size_t i = 1; i < modes.size(); ++i)
    bits |= modes[i].stride[kSource] | modes[i].stride[kDestination];
  return int(bits & -bits);
}

// Whether the copy is of rows that are long and contiguous at both ends.
inline bool has_long_rows(const std::vector<CopyMode>& modes, int size) {
  return modes[0].stride[kSource] == size && modes[0].stride[kDestination] == size &&
         modes[0].extent * size >= 128;
}

// A box is then kCopyThreads * kRowRounds chunks of the destination. The first cut counts a row's
// chunks, and its `last` is the row's bytes.
template <int kRank>
CopyPlan<kRank> plan_rows(const std::vector<CopyMode>& modes, int size) {
  CopyPlan<kRank> plan = {};
  if (modes.size() > kRank) throw std::invalid_argument("a copy has too many indices");
  const int64_t bytes = modes[0].extent * size;
  int64_t chunks = ceil_div(bytes + 16 - size, 16);
  plan.cuts[plan.cut_rank++] = {chunks, 1, bytes, {}};
  for (size_t i = 1; i < modes.size(); ++i) {
    plan.cuts[plan.cut_rank++] = {modes[i].extent, 1, 0, {modes[i].stride[0], modes[i].stride[1]}};
    chunks *= modes[i].extent;
  }
  plan.chunks = chunks, plan.boxes = ceil_div(chunks, kCopyThreads * kRowRounds);
  return plan;
}

// Doubles the box along whichever end has the shorter runs, until a block is full.
inline void grow_box(std::vector<CopyMode>& modes, const std::vector<int> (&orders)[2],
                     int64_t most_volume, int most_rank) {
  int64_t volume = 1, span = 0;  // a walk counts the span's bytes in 32 bits
  int rank = 0;
  const auto run = [&](End end) {
    int64_t length = 1;
    for (const int i : orders[end]) {
      length *= modes[i].box;
      if (modes[i].box < modes[i].extent) break;
    }
    return length;
  };
  const auto grow = [&](End end) {
    for (const int i : orders[end]) {
      CopyMode& mode = modes[i];
      if (mode.box == mode.extent) continue;
      const int64_t others = volume / mode.box;
      const int64_t box = std::min({mode.extent, 2 * mode.box, most_volume / others});
      const int64_t stride = greater(magnitude(mode.stride[0]), magnitude(mode.stride[1]));
      const int64_t wider = span + (box - mode.box) * stride;
      if (box == mode.box || wider >> 31 || (mode.box == 1 && rank == most_rank)) return false;
      rank += mode.box == 1, volume = others * box, span = wider, mode.box = box;
      return true;
    }
    return false;
  };
  for (bool grown = true; grown;) {
    const End shorter = run(kSource) < run(kDestination) ? kSource : kDestination;
    grown = grow(shorter) || grow(End(1 - shorter));
  }
  // With few boxes along a mode, the last one would repeat too much.
  for (CopyMode& mode : modes)
    if (const int64_t count = ceil_div(mode.extent, mode.box); count < 8)
      mode.box = ceil_div(mode.extent, count);
}

// In elements. Shared memory has the source's order, padded so that the destination's is spread
// over the banks.
inline std::vector<int64_t> shared_strides(const std::vector<CopyMode>& modes,
                                           const std::vector<int> (&orders)[2], int width) {
  const auto turn = std::ranges::mismatch(orders[kDestination], orders[kSource]).in1;
  const int64_t bank = greater(1, 4 / width), banks = 128 / width;
  std::vector<int64_t> strides(modes.size());
  int64_t stride = 1, common = 1;
  for (auto i = orders[kDestination].begin(); i != turn; ++i) common *= modes[*i].box;
  for (const int i : orders[kSource]) {
    if (turn != orders[kDestination].end() && i == *turn && common < banks) {
      // Steps of the common run, or of one bank, in an odd multiple.
      const int64_t unit = round_up(common, bank), padded = (ceil_div(stride, unit) | 1) * unit;
      if (2 * padded <= 3 * stride) stride = padded;
    }
    strides[i] = stride;
    stride *= modes[i].box;
  }
  return strides;
}

template <int kRank>
CopyPlan<kRank> plan_copy(std::vector<CopyMode> modes, int size, int width) {
  CopyPlan<kRank> plan = {};
  if (std::ranges::any_of(modes, [](auto& mode) { return !mode.extent; })) return plan;
  if (modes.size() > kRank) throw std::invalid_argument("a copy has too many indices");
  if (width > size) modes[0] = {modes[0].extent * size / width, {width, width}};

  std::vector<int> orders[2];
  orders[kDestination].resize(modes.size());
  std::iota(orders[kDestination].begin(), orders[kDestination].end(), 0);
  orders[kSource] = orders[kDestination];
  std::ranges::stable_sort(orders[kSource], {}, [&](int i) {
    return uint64_t(magnitude(modes[i].stride[kSource]) - 1);  // a broadcast mode goes last
  });
  grow_box(modes, orders, kCopyThreads * copy_rounds(width), plan.kBoxRank);

  // Boxes that share a sector at either end run close together, so that L2 joins their parts.
  std::vector<int> cut;
  const auto add_cuts = [&](End end, size_t most) {
    for (const int i : orders[end])
      if (modes[i].box < modes[i].extent && cut.size() < most && !std::ranges::count(cut, i))
        cut.push_back(i);
  };
  add_cuts(kDestination, 1), add_cuts(kSource, 2), add_cuts(kDestination, kRank);
  plan.boxes = 1;
  for (const int i : cut) {
    const auto& [extent, stride, box] = modes[i];
    plan.cuts[plan.cut_rank++] = {ceil_div(extent, box), box, extent - box, {stride[0], stride[1]}};
    plan.boxes *= ceil_div(extent, box);
  }

  for (auto& order : orders) std::erase_if(order, [&](int i) { return modes[i].box == 1; });
  const std::vector<int64_t> shared = shared_strides(modes, orders, width);
  for (const End end : {kSource, kDestination}) {
    auto& walk = plan.walk[end];
    int64_t volume = 1, global_span = 0, shared_span = 0;
    plan.box_rank = 0;
    for (const int i : orders[end]) {
      const int m = plan.box_rank++;
      walk.reciprocal[m] = m ? uint32_t(ceil_div(int64_t(1) << 32, volume)) : 0;
      walk.global_step[m] = uint32_t(modes[i].stride[end] - global_span);
      walk.shared_step[m] = uint32_t(shared[i] * width - shared_span);
      global_span = modes[i].stride[end] * modes[i].box;
      shared_span = shared[i] * width * modes[i].box;
      volume *= modes[i].box;
    }
    plan.volume = int(volume);
  }
  return plan;
}

}  // namespace ckreg::cuda
