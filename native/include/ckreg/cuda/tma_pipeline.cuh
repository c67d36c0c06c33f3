// The TMA core's ring of stages: a thread for each operand fills it, and the consumers multiply
// what it holds.
#pragma once

#include "ckreg/cuda/int8_weights.cuh"
#include "ckreg/cuda/tma_job.cuh"

namespace ckreg::cuda {

template <class Shape>
struct Stage {
  char a[Shape::kABoxes][Shape::kABoxBytes];
  char b[Shape::kBBoxes][Shape::kBBoxBytes];
};

template <class Shape>
struct Pipeline {
  using T = typename Shape::Element;
  using Sums = float[Shape::kBlocks][Shape::kTileM / 2];

  Stage<Shape>* stages;
  Barrier *full, *empty;

  Ring<Shape::kStages> at;

  // The blocks of a cluster have the same rows, so each fetches its share of A for all of them.
  // `nearly_done` is called once, early enough for the next job to be planned in time.
  template <Side kSide, class NearlyDone>
  CKREG_DEVICE void fill(const Job<Shape>& job, const CUtensorMap* map, bool ragged_k, int rank,
                         NearlyDone nearly_done) {
    constexpr int kBoxes = kSide == kA ? Shape::kABoxes : Shape::kBBoxes;
    constexpr int kRows = kSide == kA ? Shape::kARows : kBoxRows,
                  kSharers = kSide == kA ? Shape::kCluster : 1;
    constexpr int kBytes = kSide == kA ? Shape::kABoxBytes : Shape::kBBoxBytes;
    constexpr int kOwn = (kBoxes + kSharers - 1) / kSharers;
    const int boxes =
        ((kSide == kA ? job.tile.rows : greater(job.tile.columns, 0)) + kRows - 1) / kRows;
    const int first = kSharers > 1 ? rank : 0, k_end = int(job.tile.k_end);
    const bool transposed = job.facts.transposed[kSide];
    Corner corners[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      corners[i] = (kSide == kA ? job.a : job.b)[lesser(first + i * kSharers, kBoxes - 1)];
      if (Shape::kFlat && kSide == kA)
        corners[i].at[3] = corners[i].at[4] = 0;  // constants are free
    }
    constexpr int kLead = 8;  // steps
    int until_signal = job.steps - kLead;
    if (until_signal <= 0) nearly_done();

#pragma unroll 1
    for (int k = int(job.tile.k_begin); k < k_end; k += kTmaStep, at.next()) {
      const int depth = lesser(kTmaStep, k_end - k);
      const int moves[3] = {transposed ? 0 : k,
                            ragged_k     ? kTmaStep - depth
                            : transposed ? k
                                         : 0,
                            ragged_k ? k + depth : 0};
      char* const destination =
          (kSide == kA ? stages[at.slot].a[0] : stages[at.slot].b[0]) + first * kBytes;
      empty[at.slot].wait(at.lap ^ 1);
      full[at.slot].arrive_expecting(boxes * kBytes);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (first + i * kSharers >= boxes) break;
        Corner corner = corners[i];
#pragma unroll
        for (int place = 0; place < 3; ++place) corner.at[place] += moves[place];
        load_box<kSharers>(destination + i * kSharers * kBytes, map, corner, full[at.slot]);
      }
      if (--until_signal == 0) nearly_done();
    }
  }

  // Adds a job's products to the sums, with the narrowest instruction that covers its rows.
  // `issued` is called once the tensor cores have all of their work.
  template <class Issued>
  CKREG_DEVICE void multiply(Sums& sums, const Job<Shape>& job, int first_box, Issued issued) {
    // A transposed tile needs whole boxes of 64 rows, and int8 weights need an A that is not.
    const bool a_transposed =
        Shape::kARows == kBoxRows && !Shape::kInt8 && job.facts.transposed[kA];
    visit_layouts(a_transposed, job.facts.transposed[kB], [&](auto a_layout, auto b_layout) {
      // Each width is a loop of its own, so only the usual layouts get the finest.
      constexpr int kUnit = Shape::kFlat && !a_layout && !b_layout ? kLeastWidth : Shape::kGranule;
      visit_constant<0, Shape::kTileM / kUnit>((job.tile.rows - 1) / kUnit, [&](auto units) {
        constexpr int kWidth = (units + 1) * kUnit;
        if constexpr (Shape::kInt8) {
          multiply_int8<kWidth, b_layout>(sums, job.steps, first_box, issued);
        } else {
          multiply_same<kWidth, a_layout, b_layout>(sums, job.steps, first_box, issued);
        }
      });
    });
  }

 private:
  CKREG_DEVICE void release(int slot) {
    const int lane = threadIdx.x % 32;
    if (lane < Shape::kCluster)
      Shape::kCluster > 1 ? empty[slot].arrive_in_block(lane) : empty[slot].arrive();
  }

  template <int kWidth, bool kATransposed, bool kBTransposed, class Issued>
  CKREG_DEVICE void multiply_same(Sums& sums, int steps, int first_box, Issued issued) {
    int previous = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.next()) {
      const Stage<Shape>& stage = stages[at.slot];
      full[at.slot].wait(at.lap);
      start_step<T, kWidth, kATransposed, kBTransposed>(sums, shared_address(stage.a),
                                                        shared_address(stage.b[first_box]));
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = at.slot;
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
        loaded[block].load(stages[at.slot].b[first_box + block], own, slice % 4);
    };
    const auto widen = [&](int slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        loaded[block].template widen<T>(fragments[slice % kCopies][block]);
    };
    full[at.slot].wait(at.lap);
    load(0), widen(0), load(1);
#pragma unroll 1
    do {
      const int slot = at.slot;
      const bool more = --steps;
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        wgmma_begin();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          Wgmma<kWidth>::template add<T, false>(
              sums[block], describe<false>(shared_address(stages[slot].a), slice),
              fragments[slice % kCopies][block]);
        wgmma_commit();
        if (slice == 2) {
          at.next();
          if (more) full[at.slot].wait(at.lap);  // otherwise what is loaded goes unused
        }
        if (slice + 1 >= kCopies) wgmma_wait<kCopies - 1>();
        widen(slice + 1), load(slice + 2);
      }
      if (!more) issued();
      wgmma_wait<0>();
      release(slot);
    } while (steps);
  }
};

}  // namespace ckreg::cuda
