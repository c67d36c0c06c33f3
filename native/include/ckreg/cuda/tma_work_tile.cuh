// What the TMA core's scheduler warps work out for a tile, so that no other warp waits on a table.
#pragma once

#include "ckreg/cuda/barrier.cuh"
#include "ckreg/cuda/folded_epilogue.cuh"
#include "ckreg/cuda/step_scales.cuh"
#include "ckreg/cuda/tma_maps.h"
#include "ckreg/cuda/wgmma.cuh"
#include "ckreg/validate.h"

namespace ckreg::cuda {

constexpr int kTmaStep = 64;  // of 16-bit operands
constexpr int kTmaThreads = 3 * kWarpgroup;

template <class Params, class T, class Scheduler>
struct TmaShape {
  using Element = T;
  static constexpr bool kFlat = Scheduler::kFlat, kRagged = Scheduler::kRagged;
  // Cooperative consumers share each tile by its columns. Pingpong ones take whole tiles in turn,
  // so that one's epilogue runs under the other's mainloop.
  static constexpr bool kPingpong = Params::consumers == "alternate";
  static constexpr bool kIntegers = std::is_integral_v<T>;  // int8 by int8
  static constexpr bool kInt8 = Params::b_type == "int8";
  // Weights with scales along K are dequantized, or else they and A are fp8, and T is E's type.
  static constexpr bool kQuantized = Params::b_type == "quantized", kFp8 = Params::b_type == "fp8";
  static constexpr bool kScaled = kQuantized || kFp8;
  static constexpr int kStep = kScaled ? kScaleStep : kLineBytes / sizeof(T);
  static constexpr int kASize = kFp8 ? 1 : sizeof(T), kALines = kStep * kASize / kLineBytes;
  // The sums fall short by this factor. See widen_pair.
  static constexpr float kWeightScale = kInt8 && std::is_same_v<T, BFloat> ? 64 : 1;
  static constexpr int kTileM = Params::tile_m, kTileN = Params::tile_n;
  static constexpr int kStages = Params::stages, kCluster = Params::cluster;
  static constexpr int kBlocks = kTileN / kBoxRows / (kPingpong ? 1 : 2);  // for each consumer
  static constexpr int kARows = lesser(kTileM, kBoxRows);                  // in a box
  static constexpr int kABoxes = (kTileM + kARows - 1) / kARows, kBBoxes = kTileN / kBoxRows;
  // Only a flat problem's boxes can be clipped, so any other's tiles are whole boxes.
  static constexpr int kGranule = kFlat ? kWidthGranule : kARows;
  static constexpr TileShape kShape{kTileM, kTileN * kCluster, kGranule};
  static constexpr int kEPieces = kFlat ? 1 : 4;  // at most, in a box's columns
  static constexpr int kABoxBytes = kARows * kLineBytes, kBBoxBytes = kBoxBytes / (kInt8 ? 2 : 1);
  static constexpr int kStageBytes = kALines * kABoxes * kABoxBytes + kBBoxes * kBBoxBytes;

  static constexpr bool kSharesMultiprocessor = Params::blocks > 1;
  static constexpr int kWorkTiles = kPingpong ? 6 : 2, kSchedulerWarps = 2;
  // A multiprocessor has 504 registers for each thread of a producer and two consumer warpgroups.
  static constexpr int kSums = kBlocks * kTileM / 2;
  // The panel core leaves 128 of them to a block that packs, by asking as if for a fourth
  // warpgroup.
  static constexpr bool kBesidePacker = Params::core == "panels";
  static constexpr int kBoundThreads = kTmaThreads + kBesidePacker * kWarpgroup;
  static constexpr int kConsumerRegisters = kBesidePacker            ? 152
                                            : kScaled || kSums > 160 ? 224
                                            : kSums > 128            ? 208
                                                                     : 200;
  static constexpr int kProducerRegisters = (kBesidePacker ? 384 : 504) - 2 * kConsumerRegisters;
  using ColumnScales = BlockScales<kScaled * kTileN>;
  using Scales = StepScales<kFp8 * kTileM, kFp8 * kTileN>;
  static_assert(kTileM % kGranule == 0 && kTileM <= 256 && kBlocks >= 1);

  // The layer rounds its own A, so it asks only about B.
  static void validate(const Problem& problem, bool rounds_a = false) {
    const Op a = problem.format(kA).op, b = problem.format(kB).op;
    require(a == (kFp8 && !rounds_a ? Op::fp8 : Op::add),
            "this instance takes no A in the format of code ", a);
    require(kQuantized ? b == Op::fp8 || b == Op::int4 || b == Op::mxfp4
                       : b == (kFp8 ? Op::fp8 : Op::add),
            "this instance takes no B in the format of code ", b);
  }
};

template <class Shape>
struct WorkTile {
  Tile tile;

  int steps;         // negative once the tiles have run out
  uint32_t skipped;  // a bit for each of a consumer's boxes of E; zero but in a rehearsal
  GroupMaps::Facts facts;
  // A box of E starts at the sum of a row's corner and a column's.
  Corner a[Shape::kABoxes], b[Shape::kBBoxes];
  Corner e_rows[Shape::kABoxes], e_columns[Shape::kBBoxes * Shape::kEPieces];
  [[no_unique_address]] BlockScales<Shape::kFp8 * Shape::kTileM> a_scales;
  [[no_unique_address]] typename Shape::ColumnScales b_scales;

  FoldedEpilogue<Shape::kTileN> epilogue;  // ready later than the rest
};

// A block's first work tile has no steps and stores nothing. It takes the idle consumers through
// the epilogue, so that its code is cached before the loads fill the memory's queues. Neighbouring
// multiprocessors share that cache, so a few blocks do for all, each with a box of its own.
template <class Shape>
CKREG_DEVICE void plan_rehearsal(WorkTile<Shape>& work, const Problem& problem) {
  constexpr int kSpacing = 16;
  const bool split = problem.header->k_batch > 1;
  const bool takes_part = !Shape::kBesidePacker && !Shape::kIntegers && blockIdx.x % kSpacing < 2;
  work.tile = {.rows = Shape::kTileM, .columns = takes_part && !split ? Shape::kTileN : 0};
  work.steps = 0;
  work.skipped = ~(1u << blockIdx.x / kSpacing % (Shape::kBlocks * Shape::kABoxes));
  work.facts = {.store_width = uint8_t(split ? 0 : kBoxRows)};
  const Op last = takes_part ? problem.last_op() : Op::add;
  work.epilogue.activation = uint8_t(is_cheap(last) ? last : Op::add);
}

CKREG_DEVICE Corner corner_at(const Dimension (&dimensions)[5], uint32_t batch, uint32_t row,
                              uint32_t column) {
  Corner corner;
#pragma unroll
  for (int place = 0; place < 5; ++place) {
    const auto [extent, axis, moves] = dimensions[place];
    const uint32_t index = axis == kM ? row : axis == kN ? column : axis == kBatch ? batch : 0;
    const uint32_t rest = index / extent;
    corner.at[place] = moves ? index - rest * extent : 0;
    if (axis == kM) row = rest;
    if (axis == kN) column = rest;
    if (axis == kBatch) batch = rest;
  }
  return corner;
}

// A lane for each box, by the dimensions that tma_maps.h gives.
template <class Shape>
CKREG_DEVICE void place_boxes(WorkTile<Shape>& work, const Tile& tile, GroupMaps::Facts facts,
                              const Header& header, const Dimensions& dimensions) {
  constexpr int kRows = Shape::kARows, kABoxes = Shape::kABoxes, kBBoxes = Shape::kBBoxes;
  const int lane = threadIdx.x % 32, m = int(tile.m), n = int(tile.n), batch = int(tile.batch);
  if constexpr (Shape::kFlat) {
    const int row = m + lane * kRows, rows = lesser(kRows, tile.rows - lane * kRows);
    const int column = n + lane * kBoxRows, expert = facts.batched ? batch : 0;
    const bool gated = Shape::kRagged && header.gate != Gate::none;
    if (lane < kABoxes) {
      work.e_rows[lane] = {0, kRows - rows, row + rows, 0,
                           Shape::kRagged && header.ragged_k ? batch : 0};
      work.a[lane] = facts.transposed[kA] ? Corner{row, 0, 0, 0, 0}
                                          : Corner{0, kRows - rows, row + rows, 0, 0};
    }
    if (lane < kBBoxes) {
      work.e_columns[lane] = {column >> gated, 0, 0, 0, 0};
      work.b[lane] = facts.transposed[kB] ? Corner{column, 0, 0, 0, expert}
                     : gated              ? Corner{0, 0, 0, column / 16, expert}
                                          : Corner{0, column, 0, 0, expert};
    }
  } else {
    const int b = lane - kABoxes, e_row = b - kBBoxes, e_column = e_row - kABoxes;
    const int tensor = b < 0 ? kA : e_row < 0 ? kB : kE;
    if (e_column >= kBBoxes * Shape::kEPieces) return;
    if (tensor == kE && facts.store_width <= GroupMaps::kUnaligned) return;
    if (tile.k_begin == tile.k_end) return;  // the maps may be empty
    const int piece = e_column / 4 * kBoxRows + e_column % 4 * facts.store_width;
    const Corner corner = corner_at(dimensions.of[tensor], e_column < 0 ? batch : 0,
                                    e_column < 0 ? m + (b < 0 ? lane : e_row) * kRows : 0,
                                    tensor == kB   ? n + b * kBoxRows
                                    : e_column < 0 ? 0
                                                   : n + piece);
    *(b < 0          ? work.a + lane
      : e_row < 0    ? work.b + b
      : e_column < 0 ? work.e_rows + e_row
                     : work.e_columns + e_column) = corner;
  }
}

template <class Shape>
CKREG_DEVICE void place_scales(WorkTile<Shape>& work, const Tile& tile, const Problem& problem) {
  const Group group = problem.group(tile.group);
  const Columns columns(group);
  const auto place = [&](auto& scales, Side side, auto source) {
    const uint64_t* const addresses = group.addresses + problem.operand(side) + 1;
    scales.place(ScaleLayout::of(problem, group, side, addresses), tile.batch, int(tile.k_begin),
                 int(tile.k_end), source);
  };
  place(work.b_scales, kB,
        [&](int line) { return columns.source(lesser(tile.n + line, columns.n - 1)); });
  if constexpr (Shape::kFp8)
    place(work.a_scales, kA, [&](int line) { return tile.m + lesser(line, tile.rows - 1); });
}

}  // namespace ckreg::cuda
