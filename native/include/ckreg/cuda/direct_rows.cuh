// Moves a box's rows between global and shared memory, in aligned chunks.
#pragma once

#include "ckreg/cuda/direct_instructions.cuh"

namespace ckreg::cuda::direct {

// The last threads come first, since the first ones describe the visits.
CKREG_DEVICE void write_rows(const Rows& rows) {
#pragma unroll 1
  for (uint32_t index = kThreads - 1 - threadIdx.x; index < rows.count; index += kThreads) {
    Row row = {};
    uint32_t rest = index;
#pragma unroll 1
    for (int i = 0; i < rows.rank; ++i) {
      const Rows::Digit& digit = rows.digits[i];
      const uint32_t at = digit.extent.take(rest);
      row.global += at * digit.global;
      row.shared += at * digit.shared, row.coordinates += at * digit.coordinates;
    }
    shared<Row>(rows.table + index * sizeof(Row)) = row;
  }
}

// In one instruction.
CKREG_DEVICE Row row_at(Place table, uint32_t index) {
  const uint4 words = (table + index * sizeof(Row)).as<uint4>();
  return {int64_t(words.x | uint64_t(words.y) << 32), words.z, words.w};
}

// Calls `move(place, address, left, step)` for each of this thread's rows that is inside the
// tensor. Its first chunk there starts `left` bytes before the row's end, and maybe before the
// row's start. The next ones are `step` apart.
CKREG_DEVICE void for_each_row(const Plan& plan, const Visit& visit, int tensor, uint32_t corner,
                               auto move) {
  const Rows& rows = plan.rows[tensor];
  const int step = kChunkBytes << rows.lane_bits, own = threadIdx.x * kChunkBytes & (step - 1);
  if (threadIdx.x >> rows.lane_bits >= rows.count) return;
  const uint64_t address = visit.address[tensor] + own;
  const Place place = Place::of(corner + own), table = Place::of(rows.table);
  const uint32_t bias = visit.bias;
  const int left = visit.length[tensor] - own;
#pragma unroll 1
  for (uint32_t index = threadIdx.x >> rows.lane_bits; index < rows.count;
       index += kThreads >> rows.lane_bits) {
    const Row row = row_at(table, index);
    const uint64_t first = address + row.global;
    const int before = first % kChunkBytes;
    move(place + (row.shared - before), first - before,
         (row.coordinates + bias) & plan.guards ? 0 : left + before, step);
  }
}

CKREG_DEVICE void fetch_rows(const Plan& plan, const Visit& visit, int side, uint32_t corner) {
  for_each_row(plan, visit, side, corner, [](Place place, uint64_t address, int left, int step) {
#pragma unroll 1
    for (; left >= kChunkBytes; left -= step, place = place + step, address += step)
      start_chunk(place, address);
    if (left > 0) start_chunk(place, address, left);
  });
}

// L2 must read a sector before it can take a part of one.
CKREG_DEVICE void prefetch_row_ends(const Plan& plan, const Visit& visit) {
  const Rows& rows = plan.rows[kResult];
  const bool end = threadIdx.x % 2;
  if (visit.flags & (end ? Visit::kLeavesEnd : Visit::kLeavesStart)) return;
#pragma unroll 1
  for (uint32_t index = threadIdx.x / 2; index < rows.count; index += kThreads / 2) {
    const Row row = row_at(Place::of(rows.table), index);
    const uint64_t edge = visit.address[kResult] + row.global + (end ? visit.length[kResult] : 0);
    if (edge % kSectorBytes && !((row.coordinates + visit.bias) & plan.guards))
      prefetch_to_l2(edge - end);
  }
}

// The parts of chunks at the rows' ends. Neighbouring lanes store one together, as one request.
template <class Element>
CKREG_DEVICE void store_row_ends(const Plan& plan, const Visit& visit, uint32_t corner) {
  constexpr int kLanes = kChunkBytes / sizeof(Element);
  const Rows& rows = plan.rows[kResult];
  const bool end = threadIdx.x / kLanes % 2;
  if (visit.flags & (end ? Visit::kLeavesEnd : Visit::kLeavesStart)) return;
  const uint32_t length = visit.length[kResult], bias = visit.bias, edge = end ? length : 0;
  const uint64_t address = visit.address[kResult];
  const Place table = Place::of(rows.table), place = Place::of(corner);
#pragma unroll 2
  for (uint32_t index = threadIdx.x / (2 * kLanes); index < rows.count;
       index += kThreads / (2 * kLanes)) {
    const Row row = row_at(table, index);
    const uint32_t within = (corner + row.shared + edge) % kChunkBytes;
    const uint32_t along = edge - within + threadIdx.x % kLanes * sizeof(Element);
    if (within && along < length && !((row.coordinates + bias) & plan.guards))
      global<Element>(address + row.global + along) =
          (place + (row.shared + along)).template as<Element>();
  }
}

// For a tile that shared memory holds in the result's dtype, whose size is a multiple of Element's.
template <class Element>
CKREG_DEVICE void store_rows(const Plan& plan, const Visit& visit, uint32_t corner) {
  const int length = visit.length[kResult];
  const int least = visit.flags & Visit::kLeavesEnd ? kSectorBytes : kChunkBytes;
  const int most = visit.flags & Visit::kLeavesStart ? length - kChunkBytes : length;
  for_each_row(plan, visit, kResult, corner, [&](Place place, uint64_t to, int left, int step) {
    const bool second = to & kChunkBytes;  // of its sector, as all of this thread's are
    if (left > (second ? most : length)) left -= step, place = place + step, to += step;
#pragma unroll 1
    for (; left >= (second ? kChunkBytes : least); left -= step, place = place + step, to += step)
      global<uint4>(to) = place.as<uint4>();
  });
  if (plan.ragged_chunks) store_row_ends<Element>(plan, visit, corner);
}

}  // namespace ckreg::cuda::direct
