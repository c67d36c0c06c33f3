// A problem as the direct core sees it: one set of modes, each kept or summed.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "ckreg/cuda/direct_plan.h"

namespace ckreg::cuda::direct {

// Of the family's first word. The next three say whether A, B and E are aligned to 16 bytes.
constexpr int64_t kBIsOne = 1;

struct Mode {
  int64_t extent;
  bool summed;
  int64_t stride[3 + kMostDs];  // in elements of A, B, E and each D

  bool continues(const Mode& inner) const {
    for (int tensor = 0; tensor < 3 + kMostDs; ++tensor)
      if (stride[tensor] != inner.stride[tensor] * inner.extent) return false;
    return summed == inner.summed;
  }
};

struct Shape {
  std::vector<Mode> modes;  // the kept ones in E's order, then the summed in the larger operand's
  int kept = 0;
  int slot[3];  // among the problem's tensors
  DType dtype[3];
  bool aligned[3], b_is_one, empty_sum = false;
  int step_count, d_count;
  std::vector<int> order[3];  // the modes that each tensor has, the fastest first
  double bytes[3];
  int64_t results = 1;
  bool adds;         // whether the epilogue does no more than add a D
  bool paired_sums;  // whether K starts with aligned pairs of 16 bits, in A and in B

  explicit Shape(const Problem& problem)
      : slot{0, 1, problem.e()},
        b_is_one(problem.header->family[0] & kBIsOne),
        step_count(problem.step_count()),
        d_count(int(problem.header->d_count)) {
    if (d_count > kMostDs || step_count > kMostSteps || problem.first_d() != 2)
      throw std::invalid_argument(
          "the direct core takes no more steps or tensors than it declares");
    for (int tensor = 0; tensor < 3; ++tensor) {
      dtype[tensor] = problem.dtype(slot[tensor]);
      aligned[tensor] = problem.header->family[1 + tensor];
    }
    read_modes(problem);
    merge_modes();
    if (rank() > kMostRank) throw std::invalid_argument("the direct core has too many indices");
    sort_modes();
    if (size(kA) > size(kB)) exchange_operands();
    adds = step_count == 1 && (problem.last_op() == Op::add || problem.last_op() == Op::bilinear);
    paired_sums = kept < rank() && is_paired(kA) && (b_is_one || is_paired(kB));
  }

  int rank() const { return int(modes.size()); }
  int size(int tensor) const { return size_of(dtype[tensor]); }
  int sum_size() const { return greater(size(kA), 4); }
  int larger_operand() const { return bytes[kB] > bytes[kA] ? kB : kA; }

  // Whether an operand's registers can lie along a mode while the other's stay the same.
  bool owns(int side, int mode) const {
    const int64_t* stride = modes[mode].stride;
    return mode < kept && !stride[1 - side] && (stride[side] || side == kA);
  }

  // Whether sums become results by no more than an addition, and rounding to A's dtype.
  bool is_plain() const {
    const DType sums = size(kA) == 8 ? DType::f64 : DType::f32;
    return (adds || !step_count) && (dtype[kResult] == dtype[kA] || dtype[kResult] == sums);
  }

  void exchange_operands() {
    for (Mode& mode : modes) std::swap(mode.stride[kA], mode.stride[kB]);
    const auto exchange = [](auto&... lists) { (std::swap(lists[kA], lists[kB]), ...); };
    exchange(slot, dtype, aligned, order, bytes);
  }

 private:
  bool is_paired(int side) const {
    const auto odd = [&](const Mode& mode) { return mode.stride[side] % 2 != 0; };
    return size(side) == 2 && aligned[side] && modes[kept].stride[side] == 1 &&
           modes[kept].extent % 2 == 0 && std::ranges::count_if(modes, odd) == 1;
  }
  void read_modes(const Problem& problem) {
    const Group group = problem.group(0);
    const auto stride = [&](int tensor, int i) { return group.modes(tensor, kBatch).stride[i]; };
    for (int i = 0; i < group.first_mode(4); ++i) {
      Mode mode = {group.words[i], i >= group.first_mode(kK), {}};
      for (int tensor = 0; tensor < 3; ++tensor) mode.stride[tensor] = stride(slot[tensor], i);
      for (int d = 0; d < d_count; ++d) mode.stride[3 + d] = stride(2 + d, i);
      if (mode.summed && !mode.extent) empty_sum = true;
      if (!mode.summed) results *= mode.extent;
      if (mode.extent > 1) modes.push_back(mode);
    }
    if (empty_sum) std::erase_if(modes, [](const Mode& mode) { return mode.summed; });
  }

  void merge_modes() {
    for (int inner = 0; inner < rank(); ++inner) {
      for (int outer = 0; outer < rank(); ++outer) {
        if (outer == inner || !modes[outer].continues(modes[inner])) continue;
        modes[inner].extent *= modes[outer].extent;
        modes.erase(modes.begin() + outer);
        return merge_modes();
      }
    }
  }

  void sort_modes() {
    for (int tensor = 0; tensor < 3; ++tensor) {
      bytes[tensor] = size(tensor);
      for (const Mode& mode : modes) bytes[tensor] *= mode.stride[tensor] ? mode.extent : 1;
    }
    // A stride of zero goes last.
    const auto pace = [](int64_t stride) { return uint64_t(magnitude(stride) - 1); };
    std::ranges::stable_sort(modes, {}, [&](const Mode& mode) {
      return std::pair(mode.summed, pace(mode.stride[mode.summed ? larger_operand() : kResult]));
    });
    kept = int(std::ranges::count(modes, false, &Mode::summed));
    // A vector is a matrix of one column, to an mma.
    if (kept < rank() && rank() < kMostRank) modes.insert(modes.begin() + kept++, Mode{1});
    for (int tensor = 0; tensor < 3; ++tensor) {
      for (int i = 0; i < rank(); ++i)
        if (tensor == kResult ? i < kept : modes[i].stride[tensor] != 0) order[tensor].push_back(i);
      std::ranges::stable_sort(order[tensor], {},
                               [&](int i) { return pace(modes[i].stride[tensor]); });
    }
  }
};

}  // namespace ckreg::cuda::direct
