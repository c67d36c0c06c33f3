// The consumers' side of the TMA core's mainloop, for fp8 by fp8.
//
// The instruction keeps only about 13 bits of its sums, and the scales change with each step. So a
// step's products are scaled and added in float32, while the other consumer multiplies. Shared
// memory's bandwidth bounds the loop, so it matters how many scales a thread reads.
#pragma once

#include "ckreg/cuda/tma_mainloop.cuh"

namespace ckreg::cuda {

template <class Shape>
struct Fp8Mainloop {
  using Sums = typename Mainloop<Shape>::Sums;

  Mainloop<Shape>& ring;
  int first_box;

  // Every way gives the same bits. `in_boxes` says that each box's columns share their scale.
  CKREG_DEVICE void multiply(Sums& sums, int rows, int steps, bool in_boxes) {
    constexpr bool kSquare = Shape::kTileM == kSide && Shape::kBlocks == 2;
    constexpr int kTallest = kSquare ? 96 : Shape::kTileM, kHalf = Shape::kTileM / 2;
    if (!in_boxes) {
      visit_constant<0, 2>((rows - 1) / kHalf, [&](auto halves) CKREG_INLINED {
        multiply_rows<(halves + 1) * kHalf, false>(sums, steps);
      });
    } else if (!kSquare || rows <= kTallest) {
      visit_constant<0, kTallest / kLeastWidth>(
          (rows - 1) / kLeastWidth, [&](auto units) CKREG_INLINED {
            multiply_rows<(units + 1) * kLeastWidth, true>(sums, steps);
          });
    } else if constexpr (kSquare) {
      multiply_transposed(sums, steps);
    }
  }

  // Around all of a consumer's tiles. The turns run on from tile to tile, so that a consumer with
  // little to do cannot pass two of them before the other has taken one.
  CKREG_DEVICE void begin_turns() const {
    if (consumer() == 1) pass_turn();
  }
  CKREG_DEVICE void end_turns() const {
    if (consumer() == 0) await_turn();
  }

 private:
  static constexpr int kSide = 2 * kBoxRows;

  CKREG_DEVICE int consumer() const { return first_box / Shape::kBlocks; }

  // Left alone the consumers fall into step, and the tensor cores idle while both of them add.
  CKREG_DEVICE void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(4 + consumer()) : "memory");
  }
  CKREG_DEVICE void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(5 - consumer()) : "memory");
  }

  // Starts the product of `box`, on the instruction's fixed side, and `kWidth` of `lines`.
  template <int kWidth>
  CKREG_DEVICE void start(float (&products)[1][kWidth / 2], const char* box, const char* lines) {
    const uint32_t fixed = shared_address(box), wide = shared_address(lines);
    pin(products);
    await_turn();
    wgmma_begin();
    Wgmma<kWidth>::template multiply_fp8<false>(products[0], describe<false>(wide, 0),
                                                describe<false>(fixed, 0));
#pragma unroll
    for (int slice = 1; slice < 4; ++slice)
      Wgmma<kWidth>::template multiply_fp8<true>(products[0], describe<false>(wide, slice),
                                                 describe<false>(fixed, slice));
    wgmma_commit();
    pass_turn();
  }

  // As in the other mainloops, B's columns take the fixed side. A thread then needs the scales of a
  // quarter of the rows. With `kOneScale` a box's columns share theirs.
  template <int kWidth, bool kOneScale>
  CKREG_DEVICE void multiply_rows(Sums& sums, int steps) {
    const int column =
        first_box * kBoxRows +
        (kOneScale ? 0 : remembered(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4));
    const int row = remembered(threadIdx.x % 4 * 4);
    float products[1][kWidth / 2];
    // As many of them as there are registers for are read once for the step.
    constexpr int kKept = lesser(
        kWidth / 4, (Shape::kConsumerRegisters - 24 - (Shape::kBlocks + 1) * kWidth / 2) / 4 * 4);
#pragma unroll 1
    do {
      const Stage<Shape>& stage = ring.stages[ring.at.index];
      const typename Shape::Scales& own = ring.scales[ring.at.index];
      float factors[kWidth / 4];
      const auto read_factors = [&](int begin, int end) {
#pragma unroll
        for (int i = begin; i < end; i += 4) {
          const float4 four =
              *reinterpret_cast<const float4*>(own.rows[ring.at.phase] + row + 4 * i);
          factors[i] = four.x, factors[i + 1] = four.y;
          factors[i + 2] = four.z, factors[i + 3] = four.w;
        }
      };
      ring.full[ring.at.index].wait(ring.at.phase);
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) {
        start<kWidth>(products, stage.b[first_box + block], stage.a[0]);
        const float first = own.columns[column + block * kBoxRows];
        const float second = kOneScale ? first : own.columns[column + block * kBoxRows + 8];
        if (block == 0) read_factors(0, kKept);
        // For their last use they can be scaled in place, while the products are made.
        const int scaled = kOneScale && block == Shape::kBlocks - 1 ? kKept : 0;
#pragma unroll
        for (int i = 0; i < kKept; ++i) {
          if (i < scaled) factors[i] *= first;
          asm volatile("" : "+f"(factors[i]));
        }
        wgmma_wait<0>();
        pin(products);
        read_factors(kKept, kWidth / 4);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          const int at = i / 4 * 2 + i % 2;
          sums[block][i] +=
              (at < scaled ? factors[at] : factors[at] * (i & 2 ? second : first)) * products[0][i];
        }
        pin(sums);
      }
      __syncwarp();
      ring.release(ring.at.index), ring.at.next();
    } while (--steps);
  }

  // With A's rows on the fixed side a thread needs only two scales of each operand for a box.
  CKREG_DEVICE void multiply_transposed(Sums& sums, int steps) {
    const int row =
        remembered(threadIdx.x / 32 % 4 * 16 + Shape::Scales::place(threadIdx.x % 32 / 4));
    float transposed[2][kSide / 2] = {}, products[1][kSide / 2];
#pragma unroll 1
    for (;;) {
      const Stage<Shape>& stage = ring.stages[ring.at.index];
      const typename Shape::Scales& own = ring.scales[ring.at.index];
      ring.full[ring.at.index].wait(ring.at.phase);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        start<kSide>(products, stage.a[box], stage.b[first_box]);
        float factors[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          factors[i / 2][i % 2] =
              own.rows[ring.at.phase][box * kBoxRows + row + Shape::Scales::place(i % 2 * 8)] *
              own.columns[(first_box + i / 2) * kBoxRows];
        pin(factors);
        wgmma_wait<0>();
        pin(products);
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i)
          transposed[box][i] += factors[i / 32][i / 2 % 2] * products[0][i];
        pin(transposed);
      }
      if (!--steps) break;
      __syncwarp();
      ring.release(ring.at.index), ring.at.next();
    }
    // No one else reads this consumer's boxes of B.
    transpose(sums, transposed, reinterpret_cast<float4*>(ring.stages[ring.at.index].b[first_box]));
    publish_to_async_proxy(), __syncwarp();
    ring.release(ring.at.index), ring.at.next();
  }

  // A quarter at a time. Of each 16 x 16, the four sums that are eight apart go to one thread.
  CKREG_DEVICE void transpose(Sums& to, const Sums& from, float4* space) const {
    const int warp = threadIdx.x / 32 % 4, low = threadIdx.x % 8, high = threadIdx.x % 32 / 8;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int box = quarter / 2, block = quarter % 2;
      sync_warpgroup(consumer());
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* const own = from[box] + 32 * block + i / 2 * 8 + i % 2;
        space[(i / 2 * 4 + warp) * 64 + low * 8 + ((i % 2 * 4 + high) ^ low)] = {own[0], own[4],
                                                                                 own[2], own[6]};
      }
      sync_warpgroup(consumer());
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int line = i % 2 * 4 + high;
        const float4 four = space[(warp * 4 + i / 2) * 64 + line * 8 + (low ^ line)];
        float* const own = to[block] + 32 * box + i / 2 * 8 + i % 2;
        own[0] = four.x, own[2] = four.y, own[4] = four.z, own[6] = four.w;
      }
    }
  }
};

}  // namespace ckreg::cuda
