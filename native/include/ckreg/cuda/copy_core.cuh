// Staging's copy of A to E, for any strides. A block reads a box in A's order and writes it in E's.
#pragma once

#include "ckreg/cuda/copy_plan.h"
#include "ckreg/cuda/runtime.h"
#include "ckreg/cuda/tile.cuh"
#include "ckreg/cuda/unaligned.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda {

constexpr int kMatrixRank = 3, kMostCopyRank = 12, kCopyBlocks = 3;

// Where a thread's elements lie, in bytes from the box's corner and in shared memory.
template <int kRounds, class Plan>
CKREG_DEVICE void walk_box(const Plan& plan, End end, uint32_t (&global)[kRounds],
                           uint32_t (&shared)[kRounds]) {
  const auto& walk = plan.walk[end];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const uint32_t index = threadIdx.x + round * kCopyThreads;
    global[round] = index * walk.global_step[0], shared[round] = index * walk.shared_step[0];
  }
#pragma unroll 1
  for (int mode = 1; mode < plan.box_rank; ++mode) {
    const uint32_t reciprocal = walk.reciprocal[mode], global_step = walk.global_step[mode],
                   shared_step = walk.shared_step[mode];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t outer = __umulhi(threadIdx.x + round * kCopyThreads, reciprocal);
      global[round] += outer * global_step, shared[round] += outer * shared_step;
    }
  }
}

// Each box is read while the one before it is written.
template <class Element, class Plan>
CKREG_DEVICE void copy_boxes(const Plan& plan, int64_t first, int64_t step, char* memory) {
  constexpr int kRounds = copy_rounds(sizeof(Element));
  uint32_t source[kRounds], destination[kRounds], shared[kRounds], read[kRounds];
  walk_box(plan, kSource, source, shared);
  walk_box(plan, kDestination, destination, read);
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    shared[round] = __byte_perm(shared[round], read[round], 0x5410);
  const int left = plan.volume - threadIdx.x;

  char* written = nullptr;
  for (int64_t box = first; box < plan.boxes || written; box += step) {
    char* corners[2] = {reinterpret_cast<char*>(plan.address[kSource]),
                        reinterpret_cast<char*>(plan.address[kDestination])};
    int64_t index = box;
#pragma unroll 1
    for (int mode = 0; mode < plan.cut_rank; ++mode) {
      const auto& cut = plan.cuts[mode];
      const int64_t start = lesser(take_coordinate(index, cut.count) * cut.box, cut.last);
      for (const End end : {kSource, kDestination}) corners[end] += start * cut.stride[end];
    }
    const int loading = box < plan.boxes ? left : 0, storing = written ? left : 0;
    Element elements[kRounds];
    // Or the compiler would keep each offset in its widened form, and spill.
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      asm volatile("" : "+r"(source[round]), "+r"(destination[round]), "+r"(shared[round]));
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (round * kCopyThreads < loading)
        elements[round] =
            __ldg(reinterpret_cast<const Element*>(corners[kSource] + int32_t(source[round])));
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (round * kCopyThreads < storing)
        __stwb(reinterpret_cast<Element*>(written + int32_t(destination[round])),
               *reinterpret_cast<const Element*>(memory + (shared[round] >> 16)));
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (round * kCopyThreads < loading)
        *reinterpret_cast<Element*>(memory + (shared[round] & 0xffff)) = elements[round];
    __syncthreads();
    written = box < plan.boxes ? corners[kDestination] : nullptr;
  }
}

// No byte outside a row is read.
template <class Element, class Plan>
CKREG_DEVICE void copy_rows(const Plan& plan, int64_t box) {
  constexpr int kSize = sizeof(Element);
  const int64_t first = box * kCopyThreads * kRowRounds, bytes = plan.cuts[0].last;
  int64_t first_row = first;
  const int64_t first_chunk = take_coordinate(first_row, plan.cuts[0].count);
  Chunk low[kRowRounds], high[kRowRounds];
  char* destination[kRowRounds];
  int begin[kRowRounds], end[kRowRounds], shift[kRowRounds];
#pragma unroll
  for (int round = 0; round < kRowRounds; ++round) {
    const int own = threadIdx.x + round * kCopyThreads;
    int64_t row = first_chunk + own;
    const int64_t chunk = take_coordinate(row, plan.cuts[0].count);
    row += first_row;
    uint64_t starts[2] = {plan.address[kSource], plan.address[kDestination]};
#pragma unroll 1
    for (int mode = 1; mode < plan.cut_rank; ++mode) {
      const auto& cut = plan.cuts[mode];
      const int64_t at = mode + 1 < plan.cut_rank ? take_coordinate(row, cut.count) : row;
      for (const End end : {kSource, kDestination}) starts[end] += at * cut.stride[end];
    }
    const int64_t offset = 16 * chunk - starts[kDestination] % 16;
    const char* source = reinterpret_cast<const char*>(starts[kSource] + offset);
    destination[round] = reinterpret_cast<char*>(starts[kDestination] + offset);
    begin[round] = greater<int64_t>(-offset, -16);
    end[round] = first + own < plan.chunks ? lesser<int64_t>(bytes - offset, 32) : 0;
    shift[round] = (starts[kSource] + offset) % 16;
    low[round] = high[round] = {};
    if (begin[round] <= -shift[round] && end[round] >= 32 - shift[round]) {
      const auto* aligned = reinterpret_cast<const uint4*>(source - shift[round]);
      reinterpret_cast<uint4&>(low[round]) = __ldg(aligned);
      reinterpret_cast<uint4&>(high[round]) = __ldg(aligned + 1);
    } else {
      shift[round] = 0;
#pragma unroll
      for (int at = 0; at < 16; at += kSize)
        if (begin[round] <= at && at < end[round])
          low[round].words[at / 4] |= __ldg(reinterpret_cast<const Element*>(source + at))
                                      << at % 4 * 8;
    }
  }
#pragma unroll
  for (int round = 0; round < kRowRounds; ++round)
    store_part<Element>(destination[round], shifted(low[round], high[round], shift[round]),
                        begin[round], end[round]);
}

template <class Element, bool kRows, class Plan>
CKREG_DEVICE void copy(const Plan& plan, int64_t box, int64_t step) {
  if constexpr (kRows) {
    copy_rows<Element>(plan, box);
  } else {
    __shared__ Element memory[copy_capacity(sizeof(Element))];
    copy_boxes<Element>(plan, box, step, reinterpret_cast<char*>(memory));
  }
}

template <class Element, bool kRows>
static __global__ void __launch_bounds__(kCopyThreads, kCopyBlocks)
    copy_tensor(const __grid_constant__ CopyPlan<kMostCopyRank> plan) {
  copy<Element, kRows>(plan, blockIdx.x, gridDim.x);
}

template <class Element, bool kRows>
static __global__ void __launch_bounds__(kCopyThreads, kRows ? kCopyBlocks : 2)
    copy_matrices(const CopyPlan<kMatrixRank>* __restrict__ plans, int count) {
  int started = 0;
  for (int first = 0; first < count; first += kCopyThreads) {
    const int own = first + threadIdx.x;
    started += __syncthreads_count(own < count && plans[own].first_block <= blockIdx.x);
  }
  const auto& plan = plans[started - 1];
  copy<Element, kRows>(plan, blockIdx.x - plan.first_block, plan.blocks);
}

// The first of the family's words is the alignment that all addresses have, up to 16 bytes. Being
// a template, it is compiled only for the row that names it.
template <class Params>
class CopyKernel final : public Kernel {
 public:
  explicit CopyKernel(const Problem& problem) : problem_(problem) {
    const int size = size_of(problem.dtype(0));
    if (problem.dtype(0) != problem.dtype(problem.e()))
      throw std::invalid_argument("a copy does not change the dtype");
    std::vector<std::vector<CopyMode>> groups;
    width_ = int(problem.header->family[0]);
    for (int64_t group = 0; group < problem.header->groups; ++group) {
      groups.push_back(copy_modes(problem, group));
      width_ = copy_width(groups.back(), size, width_);
    }
    const auto long_rows = [&](const auto& modes) { return has_long_rows(modes, size); };
    rows_ = width_ < 8 && std::ranges::all_of(groups, long_rows);
    const auto plan = [&]<int kRank>(CopyPlan<kRank>& own, const auto& modes) {
      own = rows_ ? plan_rows<kRank>(modes, size) : plan_copy<kRank>(modes, size, width_);
      // A matrix's blocks take a few boxes each, and a lone tensor's stay to the end.
      const int64_t resident = kCopyBlocks * multiprocessors(problem);
      own.blocks = rows_ ? own.boxes
                         : lesser(groups.size() > 1 ? ceil_div(own.boxes, 4) : own.boxes, resident);
      own.first_block = blocks_, blocks_ += own.blocks;
    };
    for (const auto& modes : groups)
      groups.size() == 1 ? plan(tensor_, modes) : plan(matrices_.emplace_back(), modes);
    if (blocks_ >> 31) throw std::bad_alloc();
  }

  int64_t workspace_bytes() const override { return matrices_.size() * sizeof(matrices_[0]); }

  void bind(const Buffers& buffers) const override {
    if (matrices_.empty()) return;
    auto plans = matrices_;
    for (size_t group = 0; group < plans.size(); ++group) place(plans[group], buffers, group);
    const DeviceScope scope(problem_);
    upload(buffers.workspace, plans.data(), workspace_bytes(), cudaStream_t(buffers.stream));
  }

  void launch(const Buffers& buffers) const override {
    if (!blocks_) return;
    const DeviceScope scope(problem_);
    if (width_ == 1) rows_ ? start<uint8_t, true>(buffers) : start<uint8_t, false>(buffers);
    if (width_ == 2) rows_ ? start<uint16_t, true>(buffers) : start<uint16_t, false>(buffers);
    if (width_ == 4) rows_ ? start<uint32_t, true>(buffers) : start<uint32_t, false>(buffers);
    if (width_ == 8) start<uint2, false>(buffers);
    if (width_ == 16) start<uint4, false>(buffers);
    check(cudaGetLastError());
  }

 private:
  void place(auto& plan, const Buffers& buffers, int64_t index) const {
    const Group group = problem_.at(buffers.addresses).group(index);
    plan.address[kSource] = group.addresses[0];
    plan.address[kDestination] = group.addresses[problem_.e()];
  }

  template <class Element, bool kRows>
  void start(const Buffers& buffers) const {
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    if (matrices_.empty()) {
      auto plan = tensor_;
      place(plan, buffers, 0);
      copy_tensor<Element, kRows><<<blocks_, kCopyThreads, 0, stream>>>(plan);
    } else {
      copy_matrices<Element, kRows><<<blocks_, kCopyThreads, 0, stream>>>(
          reinterpret_cast<const CopyPlan<kMatrixRank>*>(buffers.workspace), matrices_.size());
    }
  }

  Problem problem_;
  int width_;
  bool rows_;
  int64_t blocks_ = 0;
  CopyPlan<kMostCopyRank> tensor_ = {};
  std::vector<CopyPlan<kMatrixRank>> matrices_;
};

}  // namespace ckreg::cuda
