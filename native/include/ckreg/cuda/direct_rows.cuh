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

// Calls `move(place, address, left, step)` for each of this thread's rows that is inside the
// tensor. Its first chunk there starts `left` bytes before the row's end, and maybe before the
// row's start. The next ones are `step` apart.
CKREG_DEVICE void for_each_row(const Plan& plan, const Visit& visit, int tensor, uint32_t corner,
                               auto move) {
  const Rows& rows = plan.rows[tensor];
  const int step = kChunkBytes << rows.lane_bits, own = threadIdx.x * kChunkBytes & (step - 1);
  const uint64_t address = visit.address[tensor] + own;
  const Place place = Place::of(corner + own), table = Place::of(rows.table);
  const uint32_t bias = visit.bias;
  const int left = visit.length[tensor] - own;
#pragma unroll 1
  for (uint32_t index = threadIdx.x >> rows.lane_bits; index < rows.count;
       index += kThreads >> rows.lane_bits) {
    const uint4 words = (table + index * sizeof(Row)).as<uint4>();
    const Row row = {int64_t(words.x | uint64_t(words.y) << 32), words.z, words.w};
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

// For a tile that shared memory holds in the result's dtype, whose size is a multiple of Element's.
template <class Element>
CKREG_DEVICE void store_rows(const Plan& plan, const Visit& visit, uint32_t corner) {
  const int length = visit.length[kResult];
  for_each_row(plan, visit, kResult, corner, [&](Place place, uint64_t to, int left, int step) {
#pragma unroll 1
    for (; left > 0; left -= step, place = place + step, to += step) {
      const uint4 chunk = place.as<uint4>();
      if (left >= kChunkBytes && left <= length) {
        global<uint4>(to) = chunk;
        continue;
      }
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int at = 0; at < kChunkBytes; at += sizeof(Element))
        if (uint32_t(left - 1 - at) < uint32_t(length))
          global<Element>(to + at) = Element(words[at / 4] >> at % 4 * 8);
    }
  });
}

}  // namespace ckreg::cuda::direct
