// How the producers of tma_layer.cuh fill the TMA core's ring of stages: one warp loads the
// weights, and two the rows.
#pragma once

#include "tma_work.cuh"

namespace fused_moe {

// A stage is full when the weights have landed, and each lane that copies has arrived.
template <class Shape>
constexpr int kArrivals = 1 + 32 * (2 + Shape::kFp8);

// It calls `nearly_done` once, in time for the next tile to be claimed.
template <class Shape, class NearlyDone>
CKREG_DEVICE void load_weights(Mainloop<Shape>& ring, const Product& product, const Work& work,
                               const typename Shape::ColumnScales& b_scales,
                               NearlyDone nearly_done) {
  constexpr int kLead = lesser(6, Shape::kStages + 1);  // steps
  const bool transposed = product.transposed, paired = product.pairing == Pairing::boxes;
  const int doubled = product.pairing == Pairing::neighbours, first = work.n << doubled;
  const int boxes = ((work.columns << doubled) + kBoxRows - 1) / kBoxRows << paired;
  const int expert = work.expert, k_end = work.k_end;
  const int packed = Shape::kQuantized && product.blocks.is_packed();
  // L2 fetches several steps of 4-bit weights at once, and must keep them until their slow turns.
  const uint64_t policy = cache_policy(work.alone && !packed);
  std::conditional_t<Shape::kFp8, ColumnScaleCopier<Shape::kTileN>, NoCopier> copier(b_scales);
  int until_signal = work.steps - kLead;
  if (until_signal <= 0) nearly_done();
#pragma unroll 1
  for (int k = work.k_begin; k < k_end; k += Shape::kStep, ring.at.next()) {
    Barrier& full = ring.full[ring.at.index];
    ring.empty[ring.at.index].wait(ring.at.phase ^ 1);
    if (elect_one()) {
      full.arrive_expecting(boxes * Shape::kBBoxBytes >> packed);
#pragma unroll
      for (int box = 0; box < Shape::kBBoxes; ++box) {
        if (box >= boxes) break;
        const int column = first + (box >> paired) * kBoxRows;
        const Corner corner{transposed ? column : k >> packed, transposed ? k : column,
                            box & paired, 0, expert};
        load_box(ring.stages[ring.at.index].b[box], &product.weights, corner, full, policy);
      }
    }
    if constexpr (Shape::kFp8) {
      copier.copy_step(ring.scales[ring.at.index]);
      full.arrive_after_copies();
    }
    if (--until_signal == 0) nearly_done();
  }
}

// These two are spelt so that a step's copies are one run of instructions, each with registers of
// its own. A branch between two copies, or a register that they share, makes the second wait.
CKREG_DEVICE void copy_chunk(bool wanted, bool inside, uint32_t to, uint64_t from) {
  asm volatile(
      "{ .reg .pred wanted, outside; setp.ne.b32 wanted, %2, 0; setp.eq.b32 outside, %3, 0;"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(to),
      "l"(from), "r"(int(wanted)), "r"(int(inside)));
}
template <int kChunks>
CKREG_DEVICE void advance(uint64_t& address) {
  asm volatile(
      "{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
      "  madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(address)
      : "r"(kChunkBytes), "n"(kChunks));
}

// The copy engine cannot follow a list, so the two warps copy A by cp.async, eight rows at a time.
// Any other instruction of theirs that touches memory would queue behind the consumers', so each
// thread keeps its rows' addresses in registers. Rows past the tile's last repeat it or keep stale
// values, which reach only sums that are never stored.
template <class Shape>
CKREG_DEVICE void load_rows(Mainloop<Shape>& ring, const LayerParameter& layer, const Work& work,
                            const int32_t* tokens) {
  constexpr int kChunkDepth = kChunkBytes / Shape::kASize, kCopies = Shape::kTileM / 8;
  const Product& product = layer.products[work.product];
  const int m = work.m, k_end = work.k_end, second = work.product;
  const int rows = __shfl_sync(kWholeWarp, work.rows, 0);
  const int chunk = threadIdx.x % 8, line = threadIdx.x % 64 / 8;
  const auto row_at = [&](int place) -> uint32_t {
    const int row = m + lesser(place, rows - 1);
    return second ? row : tokens[row];
  };
  uint32_t scale_rows[(Shape::kTileM + 63) / 64];
#pragma unroll
  for (int i = 0; i < Shape::kFp8 * ((Shape::kTileM + 63) / 64); ++i)
    scale_rows[i] = row_at(threadIdx.x % 64 + 64 * i);
  const auto copy_scales = [&](int k) {
    if constexpr (Shape::kFp8) {
      float* const to =
          ring.scales[ring.at.index].rows[ring.at.phase] + Shape::Scales::place(threadIdx.x % 64);
      const float* const from = product.rounded.scales + k / kScaleStep * product.rounded.rows;
#pragma unroll
      for (int i = 0; i < (Shape::kTileM + 63) / 64; ++i)
        copy_scale(to + 64 * i, from + scale_rows[i]);
    }
  };

  // Every tile of the first product was claimed before this one, by a block that is running.
  for (uint32_t finished = 0; second && finished < work.awaited;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(work.finished)
                 : "memory");

  // The second product's rows are in order, so the copy engine can take a tall tile's.
  if (Shape::kTileM > 32 && second && rows > 32) {
    asm volatile("fence.proxy.async.global;" ::: "memory");
    const int boxes = (rows + kBoxRows - 1) / kBoxRows;
#pragma unroll 1
    for (int k = work.k_begin; k < k_end; k += Shape::kStep, ring.at.next()) {
      Barrier& full = ring.full[ring.at.index];
      ring.empty[ring.at.index].wait(ring.at.phase ^ 1);
      if (threadIdx.x % 64 == 0) {
        full.expect(boxes * Shape::kALines * kBoxBytes);
#pragma unroll
        for (int i = 0; i < Shape::kALines * Shape::kABoxes; ++i)
          if (i % Shape::kABoxes < boxes)
            load_box<1>(ring.stages[ring.at.index].a[i], &layer.hidden,
                        {k + i / Shape::kABoxes * kTmaStep, m + i % Shape::kABoxes * kBoxRows},
                        full);
      }
      __syncwarp();
      copy_scales(k);
      if (Shape::kFp8) {
        full.arrive_after_copies();
      } else if (threadIdx.x % 32 == 0) {
        full.arrive(32);
      }
    }
    return;
  }

  int own_k = work.k_begin + chunk * kChunkDepth;
  const uint32_t place = chunk_offset(line, chunk);
  uint64_t sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i)
    sources[i] = uint64_t(product.a) + uint64_t(row_at(line + 8 * i)) * product.a_pitch +
                 own_k * Shape::kASize;
#pragma unroll 1
  for (int k = work.k_begin; k < k_end; k += Shape::kStep, own_k += Shape::kStep, ring.at.next()) {
    const uint32_t to = shared_address(ring.stages[ring.at.index].a) + place;
    ring.empty[ring.at.index].wait(ring.at.phase ^ 1);
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
#pragma unroll
      for (int part = 0; part < Shape::kALines; ++part)
        copy_chunk(8 * i < rows - line, own_k + part * kTmaStep < k_end,
                   to + part * Shape::kABoxes * Shape::kABoxBytes + 8 * i * kLineBytes,
                   sources[i] + part * kLineBytes);
    copy_scales(k);
    ring.full[ring.at.index].arrive_after_copies();
#pragma unroll
    for (uint64_t& source : sources) advance<8 * Shape::kALines>(source);
  }
}

}  // namespace fused_moe
