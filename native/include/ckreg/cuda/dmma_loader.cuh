// How the DMMA core's producers copy a step of an operand, from any strides and without waiting.
#pragma once

#include "ckreg/cuda/dmma_work_tile.cuh"
#include "ckreg/cuda/gather_loader.cuh"

namespace ckreg::cuda {

// Two warps load each operand. Rows past the tile's last keep stale values, which reach only sums
// that are never stored.
template <class Shape>
struct DmmaLoader {
  using T = typename Shape::Element;
  using Work = DmmaWorkTile<Shape>;
  static constexpr int kThreads = kWarpgroup / 2;
  static constexpr int kStep = Shape::kStep, kVector = kChunkBytes / sizeof(T);

  Side side;
  uint32_t first_stage, stage_bytes;
  Barrier *full, *empty;

  PipelineState<Shape::kStages> at;
  bool along_k = false;  // whether neighbouring lanes take neighbouring k, and not rows
  bool vectors = false;  // whether the strides allow 16-byte copies in that direction

  CKREG_DEVICE void inspect(const Group& group, bool listed) {
    const Modes rows = group.modes(side, side == kA ? kM : kN), k = group.modes(side, kK);
    along_k = nearest(k) <= nearest(rows);
    const Modes inner = along_k ? k : rows, outer = along_k ? rows : k;
    const int64_t bits = group.addresses[side] / sizeof(T) |
                         (inner.rank > 1 ? inner.extent[0] : 0) | stride_bits(inner, 0) |
                         stride_bits(outer) | stride_bits(group.modes(side, kBatch));
    const bool scattered = side == kA ? listed : Columns(group).gated();
    vectors = inner.stride[0] == 1 && bits % kVector == 0 && (along_k || !scattered);
  }

  // A copy counts as a read of all 16 bytes, so no vector may straddle an edge.
  CKREG_DEVICE void load(const Work& work) {
    const Tile& tile = work.tile;
    const int rows = side == kA ? tile.rows : tile.columns;
    const int64_t begin = tile.k_begin, end = tile.k_end;
    if (along_k) {
      int64_t middle = begin;
      if (vectors && begin % kVector == 0)
        middle = end % kVector ? end - (end - begin) % kStep : end;
      load_lines<kVector>(work, rows, begin, middle);
      load_lines<1>(work, rows, middle, end);
    } else if (vectors && ((side == kA ? tile.m : tile.n) | rows) % kVector == 0) {
      load_across<kVector>(work, rows, begin, end);
    } else {
      load_across<1>(work, rows, begin, end);
    }
  }

 private:
  // `copy` gets a stage, how much of its step exists, and the offset of the step's k `own`. It
  // fills the rest of the last slice with zeros.
  template <class Copy>
  CKREG_DEVICE void for_each_step(const Work& work, int64_t k, int64_t end, int own, Copy copy) {
    const Modes modes{work.k_extents, work.k_strides[side], work.k_rank};
    const int64_t stride = modes.stride[0];
#pragma unroll 1
    for (; k < end; k += kStep, at.next()) {
      const int depth = int(lesser<int64_t>(kStep, end - k));
      const int64_t index = k + (own < depth ? own : 0);
      const int64_t offset = modes.rank == 1 ? index * stride : modes.offset(index);
      empty[at.index].wait(at.phase ^ 1);
      copy(first_stage + at.index * stage_bytes, depth, uint64_t(offset) * sizeof(T));
      full[at.index].arrive_after_copies();
    }
  }

  // A thread keeps to one k.
  template <int kWidth>
  CKREG_DEVICE void load_lines(const Work& work, int rows, int64_t begin, int64_t end) {
    constexpr int kLanes = kStep / kWidth, kApart = kThreads / kLanes, kAtOnce = 16;
    const int k = threadIdx.x % kLanes * kWidth, first = threadIdx.x % kThreads / kLanes;
    for_each_step(work, begin, end, k, [&](uint32_t to, int depth, uint64_t offset) {
      const uint64_t* starts = work.starts[side] + first;
#pragma unroll 1
      for (int left = rows - first; left > 0; left -= kAtOnce * kApart) {
        uint64_t from[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) from[i] = starts[i * kApart] + offset;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          if (i * kApart < left)
            copy_if<kWidth * sizeof(T)>(k < depth,
                                        to + Shape::place(true, first + i * kApart % kBand, k) +
                                            i * kApart / kBand * Shape::kBandBytes,
                                        from[i]);
        starts += kAtOnce * kApart, to += kAtOnce * kApart / kBand * Shape::kBandBytes;
      }
    });
  }

  // A warp takes every other k, whose offset the lane of that number has found.
  template <int kWidth>
  CKREG_DEVICE void load_across(const Work& work, int rows, int64_t begin, int64_t end) {
    constexpr int kApart = 32 * kWidth, kEach = Shape::kSide / kApart;
    const int lane = threadIdx.x % 32, first = lane * kWidth, warp = threadIdx.x / 32 % 2;
    uint64_t from[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) from[i] = work.starts[side][first + i * kApart];
    for_each_step(work, begin, end, lane % kStep, [&](uint32_t to, int depth, uint64_t own) {
#pragma unroll 1
      for (int k = warp; k - warp < depth; k += kSlice, to += Shape::place(false, 0, kSlice)) {
        uint64_t offsets[kSlice / 2];
#pragma unroll
        for (int j = 0; j < kSlice; j += 2) offsets[j / 2] = __shfl_sync(kWholeWarp, own, k + j);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (first + i * kApart >= rows) break;
#pragma unroll
          for (int j = 0; j < kSlice; j += 2)
            copy_if<kWidth * sizeof(T)>(k + j < depth,
                                        to + Shape::place(false, first, warp + j % 4) +
                                            Shape::place(false, i * kApart, j / 4 * 4),
                                        from[i] + offsets[j / 2]);
        }
      }
    });
  }
};

}  // namespace ckreg::cuda
