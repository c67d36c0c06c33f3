// The direct core's kernel. Blocks are persistent, and fetch one box while they work on another.
#pragma once

#include "ckreg/cuda/direct_items.cuh"
#include "ckreg/cuda/direct_results.cuh"
#include "ckreg/cuda/direct_rows.cuh"

namespace ckreg::cuda::direct {

CKREG_DEVICE Visit& visit_at(const Plan& plan, int64_t turn) {
  return shared<Visit>(plan.ring + uint32_t(turn) % Visit::kRing * sizeof(Visit));
}

// Finds the box of this block's `turn`th visit. One past the end of K or of the units is void.
CKREG_DEVICE void describe(const Plan& plan, int64_t turn) {
  Visit& visit = visit_at(plan, turn);
  int64_t index = turn;
  const int64_t step = take_coordinate(index, plan.visits);
  int64_t split = blockIdx.x + index * gridDim.x;
  index = take_coordinate(split, plan.tiles);
  const int64_t k_box = split + step * plan.splits;
  uint32_t bias = plan.bias + (split < plan.splits && k_box < plan.k_boxes ? 0 : kVoid), length[3];
  uint32_t flags = step == plan.visits - 1 ? Visit::kStores : 0;
  uint64_t address[3];
#pragma unroll
  for (int t = 0; t < 3; ++t) address[t] = plan.rows[t].address, length[t] = plan.rows[t].length;
  address[kResult] += split * plan.split_stride;
#pragma unroll
  for (int d = 0; d < kMostDs; ++d) visit.d_offset[d] = 0;
#pragma unroll 1
  for (int i = 0; i < plan.cut_count; ++i) {
    const Cut& cut = plan.cuts[i];
    if (i == plan.kept_cuts) index = k_box;
    const int64_t at = take_coordinate(index, cut.count);
    const bool last = at == cut.count - 1;
    if (last) bias += cut.bias;
    if (i == plan.overlapping_cut)
      flags |= (at ? Visit::kLeavesStart : 0) | (last ? 0 : Visit::kLeavesEnd);
#pragma unroll
    for (int t = 0; t < 3; ++t)
      address[t] += at * cut.stride[t], length[t] -= last ? cut.shortfall[t] : 0;
#pragma unroll 1
    for (int d = 0; d < plan.epilogue.d_count; ++d)
      visit.d_offset[d] += at * cut.step * plan.epilogue.ds[d].stride[cut.mode];
  }
  visit.bias = bias, visit.flags = flags;
#pragma unroll
  for (int t = 0; t < 3; ++t) visit.address[t] = address[t], visit.length[t] = length[t];
}

// Where an operand's first element lies.
CKREG_DEVICE uint32_t corner(const Plan& plan, int side, int64_t turn) {
  const uint32_t shift = visit_at(plan, turn).address[side] % kChunkBytes;
  return uint32_t(turn) % 2 * plan.stage_bytes + plan.rows[side].data + shift;
}

CKREG_DEVICE void fetch(const Plan& plan, int64_t turn) {
  const Visit& visit = visit_at(plan, turn);
  if (visit.bias & kVoid) return;
  fetch_rows(plan, visit, kA, corner(plan, kA, turn));
  fetch_rows(plan, visit, kB, corner(plan, kB, turn));
  if (plan.prefetches && visit.flags & Visit::kStores) prefetch_row_ends(plan, visit);
}

template <class Params, class A, class B, int kVariant>
static __global__ void __launch_bounds__(kThreads,
                                         variant_of(kVariant).blocks(sizeof(Accumulator<A>)))
    direct_kernel(const __grid_constant__ Plan plan) {
  using Acc = Accumulator<A>;
  constexpr int kAhead = Visit::kRing / 2;

  // The tables, which serve every box.
  if (threadIdx.x < Visit::kRing) describe(plan, threadIdx.x);
#pragma unroll 1
  for (int tensor = 0; tensor < 3; ++tensor) write_rows(plan.rows[tensor]);
  __syncthreads();
  fetch(plan, 0);
  write_items(plan.items);
  if (plan.b_is_one && threadIdx.x < 4)  // a pair in each stage
    shared<B>(corner(plan, kB, threadIdx.x / 2) + threadIdx.x % 2 * sizeof(B)) = convert<B>(1.f);

  int64_t turn = -1;
  uint32_t corners[3] = {}, bias = 0;
#pragma unroll 1
  for (int64_t unit = blockIdx.x; unit < plan.units; unit += gridDim.x) {
    write_addends<Acc>(plan, visit_at(plan, turn + 1));
    // There are several items for a thread, or several visits for a unit, and never both.
#pragma unroll 1
    for (uint32_t first = 0; first < plan.items.count; first += kThreads) {
      // The vote tells the compiler that a warp keeps together, so terms stay in uniform registers.
      const auto busy = [&] {
        return __any_sync(kWholeWarp, first + threadIdx.x < plan.items.count);
      };
      Item item = {0, Item::kIdle};
      if (busy()) item = shared<Item>(plan.items.table + (first + threadIdx.x) * sizeof(Item));
      Sums<A, B, kVariant> sums;
#pragma unroll 1
      for (int64_t step = 0; step == 0 || step < plan.visits; ++step) {
        if (first == 0) {
          await_chunks();
          __syncthreads();
          fetch(plan, ++turn + 1);
          if (turn % kAhead == 0 && turn && threadIdx.x < kAhead)
            describe(plan, turn + kAhead + threadIdx.x);
          __syncwarp();
          const Visit& visit = visit_at(plan, turn);
          corners[kA] = corner(plan, kA, turn), corners[kB] = corner(plan, kB, turn);
          corners[kResult] = plan.rows[kResult].data;
          if (plan.copied) corners[kResult] += visit.address[kResult] % kChunkBytes;
          bias = visit.bias;
        }
        if (busy())
          sums.add(plan, Place::of(corners[kA] + (item.operands & 0xffff)),
                   Place::of(corners[kB] + (item.operands >> 16)), bias + item.coordinates);
      }
      if (plan.addends.count) sums.add_addends(plan, first + threadIdx.x, item.result);
      if (sizeof(A) == 2 && plan.copied && is_half(plan.epilogue.dtype)) {
        sums.template store<A>(plan, corners[kResult], item.result);
      } else {
        sums.template store<Acc>(plan, corners[kResult], item.result);
      }
    }

    __syncthreads();
    if (plan.copied) {
      using Element = std::conditional_t<sizeof(A) == 2, uint16_t, uint32_t>;
      store_rows<Element>(plan, visit_at(plan, turn), corners[kResult]);
    } else {
      fold_images<Acc>(plan);
      finish_tile<Acc>(plan, visit_at(plan, turn));
    }
  }
}

}  // namespace ckreg::cuda::direct
