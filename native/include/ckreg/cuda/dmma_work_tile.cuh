// What the DMMA core's producers work out for a tile, and how its operands lie in shared memory.
#pragma once

#include "ckreg/cuda/barrier.cuh"
#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/wgmma.cuh"

namespace ckreg::cuda {

// One instruction multiplies a band of A's rows by two bands of B's, over a slice of K.
constexpr int kBand = 8, kSlice = 8;

template <class Params, class T>
struct DmmaShape {
  using Element = T;
  static constexpr int kSide = 128, kStep = kLineBytes / sizeof(T);  // of the largest tile
  static constexpr int kStages = Params::stages, kWorkTiles = 4;
  static constexpr int kWarpBands = 8, kWarpColumns = 32;  // at most
  static constexpr int kConsumers = 8, kThreads = kWarpgroup + 32 * kConsumers;
  static constexpr int kConsumerRegisters = 208, kProducerRegisters = 88;
  static constexpr int kMostDepthRank = 8;  // modes of K

  // The host chooses the height, so that the tiles make whole waves.
  static CKREG_INLINE TileShape shape(const Problem& problem) {
    return {int(problem.header->family[3]), kSide, kBand};
  }

  // A band holds a step of K of eight rows. It is contiguous in the direction in which it is
  // loaded. With the swizzles and the padding, neither loads nor fragments have bank conflicts.
  static constexpr int kBandBytes = kBand * (kLineBytes + sizeof(T));

  static CKREG_DEVICE uint32_t place(bool along_k, uint32_t row, uint32_t k) {
    const uint32_t line = row % kBand;
    const uint32_t within = along_k ? line * kStep + (k ^ line * 4 % kStep)
                                    : k * kBand + (sizeof(T) == 8 ? line ^ (k & 2) * 2 : line);
    return row / kBand * kBandBytes + within * sizeof(T);
  }
};

// The least stride among the modes that change within a few steps along an axis.
CKREG_DEVICE uint64_t nearest(const Modes& modes) {
  const auto distance = [&](int i) { return uint64_t(magnitude(modes.stride[i]) - 1); };
  return modes.rank > 1 && modes.extent[0] <= 16 ? lesser(distance(0), distance(1)) : distance(0);
}

template <class Shape>
struct DmmaWorkTile {
  using T = typename Shape::Element;

  Tile tile;
  int slices;       // negative once the tiles have run out
  bool along_k[2];  // how A and B lie in a stage
  bool plain;       // whether the sums are stored as they are, at row_place + column_place
  bool down;        // whether those places are closer along M than along N
  uint64_t starts[2][Shape::kSide];  // of the rows of A and of B
  uint64_t row_place[Shape::kSide], column_place[Shape::kSide];
  // K's modes are copied, since a read from any other memory would queue behind the operands.
  int k_rank;
  int64_t k_extents[Shape::kMostDepthRank], k_strides[2][Shape::kMostDepthRank];

  // Each thread of a warpgroup finds a row and a column.
  CKREG_DEVICE void place(const Problem& problem, const Tile& found, const PartialSums& partial,
                          const int32_t* listed) {
    const Group group = problem.group(found.group);
    const Columns columns(group);
    const int thread = threadIdx.x, e = problem.e();
    // Adds an index's offsets in an operand and in E, which share the divisions.
    const auto advance = [&](Side side, Axis axis, int64_t index, T*& operand, T*& result) {
      const Modes own = group.modes(side, axis), of_e = group.modes(e, axis);
#pragma unroll 1
      for (int i = 0; i < own.rank; ++i) {
        const int64_t coordinate = i + 1 < own.rank ? take_coordinate(index, own.extent[i]) : index;
        operand += coordinate * own.stride[i], result += coordinate * of_e.stride[i];
      }
    };
    if (const int row = kWarpgroup - 1 - thread; row < found.rows) {
      T *start = reinterpret_cast<T*>(group.base(kA)), *to = reinterpret_cast<T*>(group.base(e));
      advance(kA, kBatch, found.batch, start, to);
      advance(kA, kM, found.m + row, start, to);
      if (listed) start += (listed[found.m + row] - found.m - row) * group.modes(kA, kM).stride[0];
      if (partial.data) to = partial.of<T>(found, columns.count()) + row * columns.count();
      starts[kA][row] = uint64_t(start), row_place[row] = uint64_t(to);
    }
    if (thread < found.columns) {
      T *start = reinterpret_cast<T*>(group.base(kB)), *to = start;
      start += group.modes(kB, kBatch).offset(found.batch);
      advance(kB, kN, columns.source(found.n + thread), start, to);
      starts[kB][thread] = uint64_t(start);
      column_place[thread] = partial.data ? thread * sizeof(T) : uint64_t(to) - group.addresses[kB];
    }
    if (thread == 0) {
      tile = found;
      slices = int(uint64_t(found.k_end - found.k_begin + kSlice - 1) / kSlice);
      plain = partial.data || (!problem.step_count() && problem.dtype(e) == problem.dtype(0));
      down = !partial.data && nearest(group.modes(e, kM)) < nearest(group.modes(e, kN));
      k_rank = group.modes(kA, kK).rank;
    }
    if (const uint32_t mode = thread - 32; mode < group.modes(kA, kK).rank) {
      k_extents[mode] = group.modes(kA, kK).extent[mode];
      for (const Side side : {kA, kB}) k_strides[side][mode] = group.modes(side, kK).stride[mode];
    }
  }
};

}  // namespace ckreg::cuda
