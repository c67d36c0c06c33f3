// Chooses the box core's tile: how much of each mode it spans.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "ckreg/problem.h"

namespace ckreg::cuda::box {

constexpr int kThreads = 256, kWarps = kThreads / 32, kMostModes = 12, kMostSpan = 256;
constexpr int kUnit = 32;       // the rows and the columns that a warp multiplies at once
constexpr int kMostRagged = 2;  // modes of K that their spans do not divide
constexpr int kResult = 2;      // the tensors are kA, kB and this

CKREG_INLINE constexpr int blocks_for(int size, bool chunked) {
  return size == 2 && !chunked ? 3 : 2;
}
CKREG_INLINE constexpr int depth_step(int size) { return size == 2 ? 16 : 4; }

struct Mode {
  int axis;
  int64_t extent, stride[3];  // in elements
  int64_t span = 1;           // of the box

  bool in(int tensor) const { return axis != (tensor == kA ? kN : tensor == kB ? kM : kK); }
  int64_t count() const { return ceil_div(extent, span); }
};

// What the spans do not change.
struct Shape {
  int size, sizes[3];  // of an operand's element, and of each tensor's
  std::vector<Mode> modes;
  std::vector<int> order[3];  // each tensor's modes, by its strides
  std::vector<int> axes[4];   // each axis's modes, in the order of shared memory
  bool along_k[2];            // an operand's lines in shared memory
  int widest[3];              // the elements that a tensor's alignment lets move at once

  // `alignments` are those of the addresses, in bytes.
  Shape(const Problem& problem, const int64_t* alignments) : size(size_of(problem.dtype(0))) {
    for (int tensor = 0; tensor < 3; ++tensor) sizes[tensor] = size_of(problem.dtype(tensor));
    gather_modes(problem.group(0));
    double elements[3];
    for (int tensor = 0; tensor < 3; ++tensor) {
      elements[tensor] = 1;
      for (size_t i = 0; i < modes.size(); ++i)
        if (modes[i].in(tensor)) order[tensor].push_back(i), elements[tensor] *= modes[i].extent;
      std::ranges::stable_sort(order[tensor], {}, [&](int i) {
        return uint64_t(magnitude(modes[i].stride[tensor]) - 1);  // a broadcast mode goes last
      });
    }
    for (const int side : {kA, kB}) {
      const auto first =
          std::ranges::find_if(order[side], [&](int i) { return modes[i].axis != kBatch; });
      along_k[side] = first == order[side].end() || modes[*first].axis == kK;
    }
    const bool by_a = along_k[kA] && (!along_k[kB] || elements[kA] >= elements[kB]);
    const int leaders[4] = {kResult, along_k[kA] ? kResult : kA, along_k[kB] ? kResult : kB,
                            by_a ? kA : kB};
    for (int axis = 0; axis < 4; ++axis)
      for (const int i : order[leaders[axis]])
        if (modes[i].axis == axis) axes[axis].push_back(i);
    for (int tensor = 0; tensor < 3; ++tensor) widest[tensor] = find_widest(tensor, alignments);
  }

  int64_t span(int axis) const {
    int64_t product = 1;
    for (const int i : axes[axis]) product *= modes[i].span;
    return product;
  }

  int width(int tensor) const {
    const int64_t bits = widest[tensor] | (widest[tensor] > 1 ? modes[order[tensor][0]].span : 1);
    return int(bits & -bits);
  }

  // How many of E's modes form a contiguous run that is worth storing in aligned chunks, though it
  // is not aligned itself. It is zero if none do.
  int run_modes() const {
    int count = 0;
    int64_t run = 1;
    for (const int i : order[kResult]) {
      if (modes[i].stride[kResult] != run ||
          run * modes[i].span * sizes[kResult] > 16 * (kThreads - 1))
        break;
      run *= modes[i].span, ++count;
    }
    return width(kResult) * sizes[kResult] <= 4 && run * sizes[kResult] >= 96 ? count : 0;
  }

  // In bytes, from one line of an operand to the next. Odd multiples spread over the banks.
  int64_t pitch(int side) const {
    const int unit = size == 2 || (size == 4 && along_k[side]) ? 16 : 32;
    const int64_t line = along_k[side] ? round_up(span(kK), depth_step(size)) : span(kM + side);
    return (ceil_div(line * size, unit) | 1) * unit;
  }

  int64_t batch_bytes(int side) const {
    const int64_t lines = along_k[side] ? span(kM + side) : round_up(span(kK), depth_step(size));
    return lines * pitch(side) | 16;
  }

 private:
  void gather_modes(const Group& group) {
    for (int axis = 0; axis < 4; ++axis) {
      const Modes of[3] = {group.modes(0, Axis(axis)), group.modes(1, Axis(axis)),
                           group.modes(2, Axis(axis))};
      for (int i = 0; i < of[0].rank; ++i)
        if (of[0].extent[i] > 1)
          modes.push_back(
              {axis, of[0].extent[i], {of[0].stride[i], of[1].stride[i], of[2].stride[i]}});
    }
    // The lowering splits modes for the other cores.
    for (size_t i = 0; i < modes.size(); ++i)
      for (size_t j = i + 1; j < modes.size(); ++j) {
        bool follows = modes[j].axis == modes[i].axis;
        for (int tensor = 0; tensor < 3; ++tensor)
          follows &= modes[j].stride[tensor] == modes[i].stride[tensor] * modes[i].extent;
        if (follows) modes[i].extent *= modes[j].extent, modes.erase(modes.begin() + j), j = i;
      }
  }

  int find_widest(int tensor, const int64_t* alignments) const {
    if (order[tensor].empty()) return 1;
    const Mode& first = modes[order[tensor][0]];
    const bool leads = first.axis != kBatch && axes[first.axis][0] == order[tensor][0];
    if (first.stride[tensor] != 1 || (tensor != kResult && !leads)) return 1;
    int64_t bits = alignments[tensor] / sizes[tensor] | first.extent;
    for (size_t i = 1; i < order[tensor].size(); ++i)
      bits |= modes[order[tensor][i]].stride[tensor];
    return int(bits & -bits);
  }
};

// In cycles of a multiprocessor. They only rank one problem's boxes, and are set by hand.
struct Costs {
  double tile = 200, chunk = 500, unit = 40, cached_bytes = 4e6;
  double move = 0.08, narrow_move = 0.13, shifted_move = 0.3, shifted_run = 5;
  // For a tensor that stays in L2, one that is loaded, and one that is stored.
  double run[3] = {1, 3, 5}, byte[3] = {0.02, 0.04, 0.07}, split_sector = 1;
  double half_block = 2, wide_block = 6, unit_step = 2, round_step = 20, tail = 0.5, waiting = 1;
  // Narrow loads pass through L1, of which the largest boxes leave almost nothing.
  double starved_move = 0.1, starved_run = 2;
};

// Infinity for a box that does not fit.
inline double cost(const Shape& shape, int multiprocessors, const Costs& c) {
  double tiles = 1, chunks = 1;
  int ragged = 0;
  for (const Mode& mode : shape.modes) {
    (mode.axis == kK ? chunks : tiles) *= mode.count();
    ragged += mode.axis == kK && mode.extent % mode.span;
  }
  const int64_t batches = shape.span(kBatch), m = shape.span(kM), n = shape.span(kN);
  if (double(batches) * m * n > 65536 || shape.span(kK) > 4096) return INFINITY;
  const int64_t units = batches * ceil_div(m, kUnit) * ceil_div(n, kUnit);
  if (ragged > kMostRagged || (chunks > 1 && units > kWarps)) return INFINITY;

  double moving[3], narrow = 0, bytes = 4 * (batches + m + n + 2 * kUnit);
  for (int tensor = 0; tensor < 3; ++tensor) {
    const int size = shape.sizes[tensor], width = shape.width(tensor) * size;
    double volume = size, run = size, reach = 0, whole = size;
    bool contiguous = true, stays = tensor != kResult;
    int64_t alignment = 32;
    for (const int i : shape.order[tensor]) {
      const Mode& mode = shape.modes[i];
      const int64_t stride = magnitude(mode.stride[tensor]) * size;
      contiguous &= stride <= 2 * run;
      if (contiguous && stride) run = stride * mode.span;
      alignment |= contiguous ? (mode.span < mode.extent) * int64_t(run) : stride;
      contiguous &= mode.span == mode.extent, stays &= mode.span == mode.extent;
      volume *= mode.span, reach += double(mode.span - 1) * stride;
      if (stride) whole *= mode.extent;
    }
    if (reach >= 0x1p31) return INFINITY;
    const bool shifts = tensor == kResult && shape.run_modes();
    const double moves = volume / (shifts ? 16 : width), runs = volume / lesser(run, volume);
    bytes += moves / 6 + (tensor == kResult ? 1.1 * volume : batches * shape.batch_bytes(tensor));
    // Short runs waste sectors, and pages too if they come from beyond L2.
    const int kind = tensor == kResult ? 2 : whole > c.cached_bytes;
    const double each_run = c.run[kind] + (kind == 2 && alignment % 32 ? c.split_sector : 0);
    const double each_move = shifts ? c.shifted_move : width == 2 ? c.narrow_move : c.move;
    moving[tensor] = stays ? 0
                           : moves * each_move + runs * (each_run + shifts * c.shifted_run) +
                                 volume * c.byte[kind];
    if (tensor != kResult && !stays && width < 16)
      narrow += moves * c.starved_move + runs * c.starved_run;
  }
  const int resident = blocks_for(shape.size, chunks > 1);
  if (bytes > 225 * 1024 / resident - 2048) return INFINITY;

  if (bytes > 196 * 1024 / resident - 2048) moving[kA] += narrow;

  const double blocks = batches * ceil_div(m, 16) * ceil_div(n, 16);  // of 16 x 16
  const double steps = ceil_div(shape.span(kK), depth_step(shape.size));
  const double multiplying = steps * (blocks * (shape.size == 2 ? c.half_block : c.wide_block) +
                                      units * c.unit_step + ceil_div(units, kWarps) * c.round_step);
  const double latency = (c.tile + chunks * c.chunk) * (resident == 2 ? c.waiting : 1);
  const double each =
      latency + moving[kResult] + units * c.unit + chunks * (moving[kA] + moving[kB] + multiplying);
  return (tiles + c.tail * multiprocessors * resident) * each;
}

// The spans that leave a mode's last box little to repeat.
inline std::vector<int64_t> candidates(int64_t extent) {
  std::vector<int64_t> spans = {1};
  for (const int64_t near : {2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256})
    for (const int64_t unit : {1, 2, 4, 8}) {
      const int64_t even = round_up(ceil_div(extent, ceil_div(extent, near)), unit);
      if (even <= lesser<int64_t>(extent, kMostSpan) && extent % unit == 0) spans.push_back(even);
    }
  std::ranges::sort(spans);
  spans.erase(std::unique(spans.begin(), spans.end()), spans.end());
  return spans;
}

// By annealing, since padding and alignment give the cost many local minima. The seed is fixed.
inline void choose_spans(Shape& shape, int multiprocessors, const Costs& costs = {}) {
  const int count = shape.modes.size(), trials = 500 * count;
  std::vector<std::vector<int64_t>> spans;
  for (const Mode& mode : shape.modes) spans.push_back(candidates(mode.extent));
  std::vector<int> current(count), best = current, next;
  const auto cost_of = [&](const std::vector<int>& choice) {
    for (int i = 0; i < count; ++i) shape.modes[i].span = spans[i][choice[i]];
    return cost(shape, multiprocessors, costs);
  };
  double current_cost = cost_of(current), best_cost = current_cost;
  std::minstd_rand random;
  for (int trial = 0; trial < trials; ++trial) {
    next = current;
    for (int moves = 1 + random() % 3; moves; --moves) {
      const int i = random() % count, last = spans[i].size() - 1;
      next[i] = random() % 4 ? std::clamp(next[i] + int(random() % 7) - 3, 0, last)
                             : random() % (last + 1);
    }
    const double next_cost = cost_of(next), heat = 0.3 * (trials - trial) / trials;
    if (next_cost < current_cost * (1 + heat * heat * (random() % 64) / 16))
      current = next, current_cost = next_cost;
    if (current_cost < best_cost) best = current, best_cost = current_cost;
  }
  cost_of(best);
}

}  // namespace ckreg::cuda::box
