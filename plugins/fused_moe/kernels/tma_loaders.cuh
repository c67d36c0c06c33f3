// How the two producers of tma_layer.cuh fill the TMA core's ring of stages.
#pragma once

#include "ckreg/cuda/dmma_loader.cuh"
#include "tma_work.cuh"

namespace fused_moe {

// One thread calls this. It calls `nearly_done` once, in time for the next tile to be claimed.
template <class Shape, class NearlyDone>
CKREG_DEVICE void load_weights(Mainloop<Shape>& ring, const Product& product, const Work& work,
                               NearlyDone nearly_done) {
  constexpr int kLead = 6;  // steps
  const bool transposed = product.transposed, paired = product.pairing == Pairing::boxes;
  const int doubled = product.pairing == Pairing::neighbours, first = work.n << doubled;
  const int boxes = ((work.columns << doubled) + kBoxRows - 1) / kBoxRows << paired;
  const int expert = work.expert, k_end = work.k_end;
  const uint64_t policy = cache_policy(work.weights_read_once);
  int until_signal = work.steps - kLead;
  if (until_signal <= 0) nearly_done();
#pragma unroll 1
  for (int k = work.k_begin; k < k_end; k += kTmaStep, ring.at.next()) {
    Barrier& full = ring.full[ring.at.index];
    ring.empty[ring.at.index].wait(ring.at.phase ^ 1);
    full.arrive_expecting(boxes * Shape::kBBoxBytes);
#pragma unroll
    for (int box = 0; box < Shape::kBBoxes; ++box) {
      if (box >= boxes) break;
      const int column = first + (box >> paired) * kBoxRows;
      const Corner corner{transposed ? column : k, transposed ? k : column, box & paired, 0, expert};
      load_box(ring.stages[ring.at.index].b[box], &product.weights, corner, full, policy);
    }
    if (--until_signal == 0) nearly_done();
  }
}

// Only when spelt so does it become one instruction, and not three.
CKREG_DEVICE uint64_t advanced(const char* start, uint32_t rows, uint32_t pitch) {
  uint64_t address;
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %1; mad.lo.cc.u32 low, %2, %3, low;"
      "  madc.hi.u32 high, %2, %3, high; mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "l"(start), "r"(rows), "r"(pitch));
  return address;
}

// The copy engine cannot follow a list, so a warp copies A's rows by cp.async, four at a time.
// `list` is its own, in shared memory. Rows past the tile's last repeat it or keep stale values,
// which reach only sums that are never stored.
template <class Shape>
CKREG_DEVICE void load_rows(Mainloop<Shape>& ring, const Product& product, const Work& work,
                            const int32_t* tokens, uint32_t* list, bool XXX) {
  const int lane = threadIdx.x % 32, rows = XXX ? 16 : work.rows, k_end = work.k_end;
  uint32_t listed[Shape::kTileM / 32];
#pragma unroll
  for (int i = 0; i < Shape::kTileM / 32; ++i) {
    const int row = work.m + lesser(lane + 32 * i, rows - 1);
    listed[i] = work.product ? row : tokens[row];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Shape::kTileM / 32; ++i) list[lane + 32 * i] = listed[i];
  __syncwarp();

  // Every tile of the first product was claimed before this one, by a block that is running.
  for (uint32_t finished = 0; work.product && finished < work.awaited;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(work.finished) : "memory");

  const int chunk = lane % 8, line = lane / 8 * 4;
  const uint32_t pitch = product.a_pitch;
  uint32_t places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) places[i] = remembered(chunk_offset(line + i, chunk));
  const uint4* const own = reinterpret_cast<const uint4*>(list + line);
#pragma unroll 1
  for (int k = work.k_begin; k < k_end; k += kTmaStep, ring.at.next()) {
    const bool inside = k + 8 * chunk < k_end;
    const char* const from = product.a + (k / 8 + inside * chunk) * int64_t(kChunkBytes);
    uint32_t to = shared_address(ring.stages[ring.at.index].a);
    // Addresses are found a turn ahead, in a loop that stays rolled. Otherwise they would share one
    // register, and each copy would wait for the last to have read it.
    uint64_t sources[8];
    const auto find_sources = [&](const uint4& low, const uint4& high) {
      const uint32_t eight[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) sources[i] = advanced(from, eight[i], pitch);
    };
    find_sources(own[0], own[4]);
    ring.empty[ring.at.index].wait(ring.at.phase ^ 1);
#pragma unroll 1
    for (int row = 0; row < rows; row += 32, to += 32 * kLineBytes) {
      const uint4 low = own[row / 4 + 8], high = own[row / 4 + 12];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < 4 || row + 16 < rows)
          copy_if<kChunkBytes>(inside, to + places[i % 4] + i / 4 * 16 * kLineBytes, sources[i]);
      find_sources(low, high);
    }
    ring.full[ring.at.index].arrive_after_copies();
  }
}

}  // namespace fused_moe
