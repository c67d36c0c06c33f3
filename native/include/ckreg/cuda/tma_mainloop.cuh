// The TMA core's mainloop: a producer thread for each operand fills a ring of stages, and the
// consumers multiply what it holds.
#pragma once

#include "ckreg/cuda/int8_weights.cuh"
#include "ckreg/cuda/tma_work_tile.cuh"

namespace ckreg::cuda {

template <class Shape>
struct Stage {
  char a[Shape::kALines * Shape::kABoxes][Shape::kABoxBytes];
  char b[Shape::kBBoxes][Shape::kBBoxBytes];
};

template <class Shape>
struct Mainloop {
  using T = typename Shape::Element;
  using Sums = Accumulator<T>[Shape::kBlocks][Shape::kTileM / 2];

  Stage<Shape>* stages;
  Barrier *full, *empty;
  typename Shape::Scales* scales;  // for each stage

  PipelineState<Shape::kStages> at;

  // The blocks of a cluster have the same rows, so each fetches its share of A for all of them.
  // `nearly_done` is called once, early enough for the next tile to be located in time.
  // One thread calls this, but a whole warp for an fp8 A, since it copies the scales too.
  template <Side kSide, class NearlyDone>
  CKREG_DEVICE void load(const WorkTile<Shape>& work, const CUtensorMap* map, bool ragged_k,
                         int rank, NearlyDone nearly_done) {
    constexpr int kBoxes = kSide == kA ? Shape::kABoxes : Shape::kBBoxes;
    constexpr int kRows = kSide == kA ? Shape::kARows : kBoxRows,
                  kSharers = kSide == kA ? Shape::kCluster : 1;
    constexpr int kBytes = kSide == kA ? Shape::kABoxBytes : Shape::kBBoxBytes;
    constexpr int kLines = kSide == kA ? Shape::kALines : 1;
    constexpr bool kCopiesScales = kSide == kA && Shape::kFp8;
    int packed = 0;
    if constexpr (kSide == kB && Shape::kQuantized) packed = work.b_scales.layout.is_packed();
    constexpr int kOwn = (kBoxes + kSharers - 1) / kSharers;
    const int boxes =
        ((kSide == kA ? work.tile.rows : greater(work.tile.columns, 0)) + kRows - 1) / kRows;
    const int first = kSharers > 1 ? rank : 0, k_end = int(work.tile.k_end);
    const bool transposed = work.facts.transposed[kSide];
    Corner corners[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      corners[i] = (kSide == kA ? work.a : work.b)[lesser(first + i * kSharers, kBoxes - 1)];
      if (Shape::kFlat && kSide == kA)
        corners[i].at[3] = corners[i].at[4] = 0;  // constants are free
    }
    std::conditional_t<kCopiesScales, RowScaleCopier<Shape::kTileM>, NoCopier> a_scales(
        work.a_scales, int(work.tile.m), work.tile.rows, work.steps);
    std::conditional_t<kCopiesScales, ColumnScaleCopier<Shape::kTileN>, NoCopier> b_scales(
        work.b_scales);
    constexpr int kLead = 8;  // steps
    int until_signal = work.steps - kLead;
    if (until_signal <= 0) nearly_done();

#pragma unroll 1
    for (int k = int(work.tile.k_begin); k < k_end; k += Shape::kStep, at.next()) {
      const int depth = lesser(Shape::kStep, k_end - k);
      const int moves[3] = {transposed ? 0 : k >> packed,
                            ragged_k     ? Shape::kStep - depth
                            : transposed ? k
                                         : 0,
                            ragged_k ? k + depth : 0};
      char* const destination =
          (kSide == kA ? stages[at.index].a[0] : stages[at.index].b[0]) + first * kBytes;
      empty[at.index].wait(at.phase ^ 1);
      if (!kCopiesScales || elect_one()) {
        full[at.index].arrive_expecting(boxes * kLines * kBytes >> packed);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          if (first + i * kSharers >= boxes) break;
          Corner corner = corners[i];
#pragma unroll
          for (int place = 0; place < 3; ++place) corner.at[place] += moves[place];
          char* const box = destination + i * kSharers * kBytes;
          load_box<kSharers>(box, map, corner, full[at.index]);
          if constexpr (kLines == 2) {
            corner.at[0] += kTmaStep;
            // A clipped map starts before its tensor, where a box with nothing in bounds can fault.
            depth > kTmaStep
                ? load_box<kSharers>(box + kBoxes * kBytes, map, corner, full[at.index])
                : load_zeros<kBytes>(box + kBoxes * kBytes, full[at.index]);
          }
        }
      }
      if constexpr (kCopiesScales) {
        a_scales.copy_step(scales, at), b_scales.copy_step(scales[at.index]);
        full[at.index].arrive_after_copies();
      }
      if (--until_signal == 0) nearly_done();
    }
  }

  // Adds a tile's products to the sums, with the narrowest instruction that covers its rows.
  // `issued` is called once the tensor cores have all of their work.
  template <class Issued>
  CKREG_DEVICE void multiply(Sums& sums, const WorkTile<Shape>& work, int first_box,
                             Issued issued) {
    // A transposed tile needs whole boxes of 64 rows, and int8 weights need an A that is not.
    const bool a_transposed =
        Shape::kARows == kBoxRows && !Shape::kInt8 && work.facts.transposed[kA];
    const auto in_layouts = [&](auto a_layout, auto b_layout) {
      multiply_in<a_layout, b_layout>(sums, work.tile.rows, work.steps, first_box, issued);
    };
    if constexpr (Shape::kIntegers) {  // whose instruction cannot transpose
      in_layouts(std::false_type(), std::false_type());
    } else {
      visit_layouts(a_transposed, work.facts.transposed[kB], in_layouts);
    }
  }

  template <bool kATransposed, bool kBTransposed, class Issued>
  CKREG_DEVICE void multiply_in(Sums& sums, int rows, const int& steps, int first_box,
                                Issued issued) {
    // Each width is a loop of its own, so only the usual layouts get the finest.
    constexpr int kUnit =
        Shape::kFlat && !kATransposed && !kBTransposed ? kLeastWidth : Shape::kGranule;
    visit_constant<0, Shape::kTileM / kUnit>((rows - 1) / kUnit, [&](auto units) {
      constexpr int kWidth = (units + 1) * kUnit;
      if constexpr (Shape::kInt8) {
        multiply_int8<kWidth, kBTransposed>(sums, steps, first_box, issued);
      } else {
        multiply_same<kWidth, kATransposed, kBTransposed>(sums, steps, first_box, issued);
      }
    });
  }

  CKREG_DEVICE void release(int held) {
    const int lane = threadIdx.x % 32;
    if (lane < Shape::kCluster)
      Shape::kCluster > 1 ? empty[held].arrive_in_block(lane) : empty[held].arrive();
  }

 private:
  template <int kWidth, bool kATransposed, bool kBTransposed, class Issued>
  CKREG_DEVICE void multiply_same(Sums& sums, int steps, int first_box, Issued issued) {
    int previous = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.next()) {
      const Stage<Shape>& stage = stages[at.index];
      full[at.index].wait(at.phase);
      start_step<T, kWidth, kATransposed, kBTransposed>(sums, shared_address(stage.a),
                                                        shared_address(stage.b[first_box]));
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = at.index;
    }
    issued();
    wgmma_wait<0>();
    release(previous);
  }

  // While one slice of 16 is multiplied, the next is widened and the one after is loaded. A step
  // ends with nothing in flight, or the assembler would run out of registers and wait everywhere.
  template <int kWidth, bool kBTransposed, class Issued>
  CKREG_DEVICE void multiply_int8(Sums& sums, int steps, int first_box, Issued issued) {
    constexpr int kBlocks = Shape::kBlocks, kCopies = kBlocks == 1 ? 4 : 2;
    WeightSlice<kBTransposed> loaded[kBlocks];
    uint32_t fragments[kCopies][kBlocks][4];
    const int own = WeightSlice<kBTransposed>::own_offset();
    const auto load = [&](int slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        loaded[block].load(stages[at.index].b[first_box + block], own, slice % 4);
    };
    const auto widen = [&](int slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        loaded[block].template widen<T>(fragments[slice % kCopies][block]);
    };
    full[at.index].wait(at.phase);
    load(0), widen(0), load(1);
#pragma unroll 1
    do {
      const int held = at.index;
      const bool more = --steps;
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        wgmma_begin();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          Wgmma<kWidth>::template add<T, false>(
              sums[block], describe<false>(shared_address(stages[held].a), slice),
              fragments[slice % kCopies][block]);
        wgmma_commit();
        if (slice == 2) {
          at.next();
          if (more) full[at.index].wait(at.phase);  // otherwise what is loaded goes unused
        }
        if (slice + 1 >= kCopies) wgmma_wait<kCopies - 1>();
        widen(slice + 1), load(slice + 2);
      }
      if (!more) issued();
      wgmma_wait<0>();
      release(held);
    } while (steps);
  }
};

}  // namespace ckreg::cuda
