// The consumers' side of the TMA core's mainloop, for weights whose scales change along K.
#pragma once

#include "ckreg/cuda/quantized_weights.cuh"
#include "ckreg/cuda/tma_fp8_mainloop.cuh"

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
    if constexpr (Shape::kQuantized) {
      if constexpr (Shape::kTileM <= kBoxRows) {
        if (settled && rows <= kFewRows && b_scales.layout.is_packed()) {
          multiply_few(sums, rows, steps, first_box, b_scales);
          return;
        }
      }
      visit_constant<0, Shape::kTileM / kWidthGranule>(
          (rows - 1) / kWidthGranule, [&](auto units) CKREG_INLINED {
            visit_format<T>(b_scales.layout, [&]<class Block>(Block) CKREG_INLINED {
              multiply_quantized<(units + 1) * kWidthGranule, Block>(sums, steps, first_box,
                                                                     b_scales);
            });
          });
    } else {
      Fp8Mainloop<Shape>{ring, first_box}.multiply(sums, rows, steps, b_scales.in_boxes);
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
};

}  // namespace ckreg::cuda
