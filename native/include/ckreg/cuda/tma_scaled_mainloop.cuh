// The consumers' side of the TMA core's mainloop, for weights whose scales change along K.
#pragma once

#include "ckreg/cuda/quantized_weights.cuh"
#include "ckreg/cuda/tma_mainloop.cuh"

namespace ckreg::cuda {

template <class Shape>
struct ScaledMainloop {
  using T = typename Shape::Element;
  using Sums = typename Mainloop<Shape>::Sums;

  Mainloop<Shape>& ring;

  // A few rows are summed in another order. That is ruled out unless they are `settled`, and so
  // would be in such a tile at every launch.
  CKREG_DEVICE void multiply(Sums& sums, int rows, int steps, int first_box,
                             const typename Shape::ColumnScales& b_scales, bool settled) {
    const auto in_units = [&]<int kUnit>(auto visit) CKREG_INLINED {
      visit_constant<0, Shape::kTileM / kUnit>((rows - 1) / kUnit, [&](auto units) CKREG_INLINED {
        visit(std::integral_constant<int, (units + 1) * kUnit>());
      });
    };
    if constexpr (Shape::kQuantized) {
      if constexpr (Shape::kTileM <= kBoxRows) {
        if (settled && rows <= kFewRows && b_scales.layout.is_packed()) {
          multiply_few(sums, rows, steps, first_box, b_scales);
          return;
        }
      }
      in_units.template operator()<kWidthGranule>([&](auto width) CKREG_INLINED {
        visit_format<T>(b_scales.layout, [&]<class Block>(Block) CKREG_INLINED {
          multiply_quantized<width, Block>(sums, steps, first_box, b_scales);
        });
      });
    } else if (b_scales.in_sixteens) {
      in_units.template operator()<kLeastWidth>(
          [&](auto width) CKREG_INLINED { multiply_fp8<width, true>(sums, steps, first_box); });
    } else {
      in_units.template operator()<Shape::kTileM / 2>(
          [&](auto width) CKREG_INLINED { multiply_fp8<width, false>(sums, steps, first_box); });
    }
  }

 private:
  static constexpr int kFewRows = 24;

  // While a quarter of a step is multiplied, the next is decoded.
  template <int kWidth, class Block>
  CKREG_DEVICE void multiply_quantized(Sums& sums, int steps, int first_box,
                                       const typename Shape::ColumnScales& b_scales) {
    using Weights = QuantizedWeights<T, Block, Shape::kBlocks>;
    Weights weights(b_scales, first_box);
    typename Weights::Fragments fragments[2];
#pragma unroll 1
    do {
      const uint32_t a = shared_address(ring.stages[ring.at.index].a);
      const uint32_t b = shared_address(ring.stages[ring.at.index].b[first_box]);
      weights.start_step();
      ring.full[ring.at.index].wait(ring.at.phase);
      weights.load(b, 0);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        if (quarter > 1) wgmma_wait<1>();
        weights.decode(fragments[quarter % 2], quarter);
        if (quarter < 3) weights.load(b, quarter + 1);
        const uint32_t line = a + quarter / 2 * Shape::kABoxes * Shape::kABoxBytes;
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < 2; ++slice)
#pragma unroll
          for (int block = 0; block < Shape::kBlocks; ++block)
            Wgmma<kWidth>::template add<T, false>(sums[block],
                                                  describe<false>(line, quarter % 2 * 2 + slice),
                                                  fragments[quarter % 2][block][slice]);
        wgmma_commit();
      }
      wgmma_wait<0>();
      ring.release(ring.at.index), ring.at.next();
    } while (--steps);
  }

  CKREG_DEVICE void multiply_few(Sums& sums, int rows, int steps, int first_box,
                                 const typename Shape::ColumnScales& b_scales) {
    const auto in_format = [&]<class Block>(Block) CKREG_INLINED {
      if constexpr (Block::kBits == 4) {
        QuantizedWeights<T, Block, Shape::kBlocks> weights(b_scales, first_box);
        visit_constant<0, kFewRows / 8>((rows - 1) / 8, [&](auto eighths) CKREG_INLINED {
#pragma unroll 1
          do {
            const Stage<Shape>& stage = ring.stages[ring.at.index];
            weights.start_step();
            ring.full[ring.at.index].wait(ring.at.phase);
            weights.template multiply_few<8 * (eighths + 1)>(sums, shared_address(stage.a),
                                                             Shape::kABoxes * Shape::kABoxBytes,
                                                             shared_address(stage.b[first_box]));
            // A load from shared memory may lag so far that the next copy would overtake it.
            publish_to_async_proxy(), __syncwarp();
            ring.release(ring.at.index), ring.at.next();
          } while (--steps);
        });
      }
    };
    const ScaleLayout& layout = b_scales.layout;
    const bool whole_steps = layout.format == Op::int4 && 1 << layout.k_shift == kScaleStep;
    whole_steps ? in_format(Int4Step<T>()) : visit_format<T>(layout, in_format);
  }

  // The fp8 instruction keeps only about 13 bits of its sums, and the scales change with each step.
  // So a step's products are scaled and added in float32, while the other consumer multiplies.
  // With `kOneScale` a thread's two columns of a box share theirs.
  template <int kWidth, bool kOneScale>
  CKREG_DEVICE void multiply_fp8(Sums& sums, int steps, int first_box) {
    const int column =
        remembered(first_box * kBoxRows + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4);
    const int row = remembered(threadIdx.x % 4 * 4);
    float products[1][kWidth / 2];
    // As many of the rows' scales as there are registers for are read while the products are made.
    constexpr int kEarly = lesser(
        kWidth / 4, (Shape::kConsumerRegisters - 16 - (Shape::kBlocks + 1) * kWidth / 2) / 4 * 4);
    // Left alone the consumers fall into step, and the tensor cores idle while both of them add.
    const int consumer = first_box / Shape::kBlocks;
    const auto await_turn = [&] {
      asm volatile("bar.sync %0, 256;" ::"r"(4 + consumer) : "memory");
    };
    const auto pass_turn = [&] {
      asm volatile("bar.arrive %0, 256;" ::"r"(5 - consumer) : "memory");
    };
    if (consumer == 1) pass_turn();
#pragma unroll 1
    do {
      const uint32_t a = shared_address(ring.stages[ring.at.index].a);
      const typename Shape::Scales& own = ring.scales[ring.at.index];
      ring.full[ring.at.index].wait(ring.at.phase);
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) {
        const uint32_t b = shared_address(ring.stages[ring.at.index].b[first_box + block]);
        pin(products);
        await_turn();
        wgmma_begin();
        Wgmma<kWidth>::template multiply_fp8<false>(products[0], describe<false>(a, 0),
                                                    describe<false>(b, 0));
#pragma unroll
        for (int slice = 1; slice < 4; ++slice)
          Wgmma<kWidth>::template multiply_fp8<true>(products[0], describe<false>(a, slice),
                                                     describe<false>(b, slice));
        wgmma_commit();
        pass_turn();
        const float first = own.columns[column + block * kBoxRows];
        const float second = kOneScale ? first : own.columns[column + block * kBoxRows + 8];
        float factors[kWidth / 4];
        const auto read_factors = [&](int begin, int end) {
#pragma unroll
          for (int i = begin; i < end; i += 4) {
            const float4 four = *reinterpret_cast<const float4*>(own.rows + row + 4 * i);
            const float each[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 4; ++j) factors[i + j] = kOneScale ? each[j] * first : each[j];
          }
        };
        read_factors(0, kEarly);
#pragma unroll
        for (int i = 0; i < kEarly; ++i) asm volatile("" : "+f"(factors[i]));
        wgmma_wait<0>();
        pin(products);
        read_factors(kEarly, kWidth / 4);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          const float factor = factors[i / 4 * 2 + i % 2];
          sums[block][i] +=
              (kOneScale ? factor : factor * (i & 2 ? second : first)) * products[0][i];
        }
        pin(sums);
      }
      __syncwarp();
      ring.release(ring.at.index), ring.at.next();
    } while (--steps);
    if (consumer == 0) await_turn();
  }
};

}  // namespace ckreg::cuda
