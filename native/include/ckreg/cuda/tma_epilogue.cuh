// How one of the TMA core's consumers turns its sums into E, through a small staging buffer.
#pragma once

#include "ckreg/cuda/epilogue.cuh"
#include "ckreg/cuda/tma_work_tile.cuh"
#include "ckreg/cuda/unaligned.cuh"

namespace ckreg::cuda {

template <class Shape>
struct TmaEpilogue {
  using T = typename Shape::Element;
  using Acc = Accumulator<T>;
  using Sums = Acc[Shape::kBlocks][Shape::kTileM / 2];
  // int8 weights leave room to stage a whole tile, which then needs no barrier for each box.
  static constexpr bool kWhole =
      Shape::kInt8 && Shape::kFlat && Shape::kBlocks == 1 && Shape::kStages <= 4;
  static constexpr bool kCramped =
      Shape::kScaled && Shape::kStages * Shape::kStageBytes > 176 * 1024;
  static constexpr int kBuffers = Shape::kIntegers ? 0
                                  : kCramped       ? 1
                                  : kWhole         ? Shape::kABoxes
                                                   : lesser(2, Shape::kABoxes* Shape::kBlocks);
  static constexpr int kPieceRows = 32, kDown = Shape::kTileM / kPieceRows, kPitch = kBoxRows + 1;
  static constexpr int kStagingBytes = round_up(
      greater<int>(kBuffers * Shape::kABoxBytes, kPieceRows * kPitch * sizeof(float)), 1024);

  char* staging;
  int consumer, warp, first_box;

  int buffer = 0;

  CKREG_DEVICE void store_hot(const Sums& sums, const WorkTile<Shape>& work, const CUtensorMap* map,
                              bool gated) {
    const Op activation = Op(work.epilogue.activation);
    if (Shape::kRagged && gated) {
      store_boxes<Curve::gate>(sums, work, map);
    } else if (!Shape::kSharesMultiprocessor && activation == Op::fast_gelu) {
      store_boxes<Curve::gelu>(sums, work, map);
    } else if (is_sigmoid(activation)) {
      store_boxes<Curve::sigmoid>(sums, work, map);
    } else if (activation == Op::add || activation == Op::relu) {
      store_boxes<Curve::none>(sums, work, map);
    } else {
      __builtin_unreachable();  // see folds_into_columns
    }
  }

  // A hot epilogue for a matrix whose rows are not aligned. Each piece is transposed into a buffer,
  // from which eight lanes store a row: its whole chunks, and the elements before and after them.
  CKREG_DEVICE void store_unaligned(const Sums& sums, const WorkTile<Shape>& work,
                                    const Problem& problem) {
    constexpr int kPieceBytes = kPieceRows * kLineBytes;
    static_assert(kStagingBytes >= 2 * kPieceBytes);
    const Tile& tile = work.tile;
    const Group group = problem.group(tile.group);
    const int e = problem.e(), lane = threadIdx.x % 32, own = lane % 8;
    const int first_line = warp * 4 + lane / 8;
    const int64_t pitch = group.modes(e, kM).stride[0];
    T* const corner = reinterpret_cast<T*>(group.base(e)) + (tile.m + first_line) * pitch + tile.n +
                      group.modes(e, kBatch).offset(tile.batch);
    const Op activation = Op(work.epilogue.activation);
    char* lines = staging;
    wait_for_stores<0>(), sync_warpgroup(consumer);
#pragma unroll 1
    for (int piece = 0; piece < Shape::kBlocks * kDown; ++piece) {
      const int first_row = piece / Shape::kBlocks * kPieceRows;
      const int first_column = (first_box + piece % Shape::kBlocks) * kBoxRows;
      const int rows = tile.rows - first_row, count = lesser(kBoxRows, tile.columns - first_column);
      if (rows <= 0 || count <= 0) continue;
      const int column = first_column + warp * 16 + lane / 4;
      const float scale[2] = {work.epilogue.scale[column], work.epilogue.scale[column + 8]};
      const float bias[2] = {work.epilogue.bias[column], work.epilogue.bias[column + 8]};
      float x[16];
      visit_constant<0, Shape::kBlocks * kDown>(piece, [&](auto known) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          x[i] = fmaf(sums[known % Shape::kBlocks][known / Shape::kBlocks * 16 + i],
                      scale[i / 2 % 2], bias[i / 2 % 2]);
      });
      if (is_sigmoid(activation)) {
#pragma unroll
        for (int i = 0; i < 16; i += 2) SigmoidGate::of(activation).apply_to_pair(x[i], x[i + 1]);
      }
      const float floor = activation == Op::relu ? 0 : -INFINITY;
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i] = greater_pair<T>(pack<T>(x[2 * i], x[2 * i + 1]), pack<T>(floor, floor));
      const uint32_t place =
          shared_address(lines) + chunk_offset(lane / 16 * 8 + own, 2 * warp + lane / 8 % 2);
      store_matrices_transposed(place, pairs);
      store_matrices_transposed(place + kPieceBytes / 2, pairs + 4);
      sync_warpgroup(consumer);

      // Rows that are sixteen apart are aligned alike.
      T* const row = corner + first_row * pitch + first_column;
      const int head = lesser<int>(-uintptr_t(row) % kChunkBytes / sizeof(T), count);
      const int tail = count - (count - head) % 8 + own;
#pragma unroll
      for (int down = 0; down < kPieceRows; down += 16) {
        if (first_line + down >= rows) break;
        const auto chunk = [&](int index) {
          return reinterpret_cast<const Chunk*>(lines + down * kLineBytes +
                                                chunk_offset(first_line, index % 8));
        };
        const auto element = [&](uint32_t i) {
          return reinterpret_cast<const uint16_t*>(chunk(i / 8))[i % 8];
        };
        const auto [words] = shifted(*chunk(own), *chunk(own + 1), head * sizeof(T));
        const uint16_t first = element(own), last = element(tail);
        uint16_t* const to = reinterpret_cast<uint16_t*>(row + down * pitch);
        if (head + 8 * own + 8 <= count)
          __stwb(reinterpret_cast<uint4*>(to + head) + own,
                 {words[0], words[1], words[2], words[3]});
        if (own < head) __stwb(to + own, first);
        if (tail < count) __stwb(to + tail, last);
      }
      lines = staging + (lines == staging) * kPieceBytes;
    }
    sync_warpgroup(consumer);  // another group's boxes may come next
  }

  // Under split-K.
  CKREG_DEVICE void store_partial(const Sums& sums, const WorkTile<Shape>& work,
                                  const Problem& problem, const PartialSums& partial) const {
    const int64_t pitch = Columns(problem.group(work.tile.group)).count();
    store_matrix(sums, work, work.tile.zero ? 0 : work.tile.rows, partial.of<Acc>(work.tile, pitch),
                 pitch);
  }

  // A matrix of the sums' own type that has no steps is stored as partial sums are.
  CKREG_DEVICE void store_sums(const Sums& sums, const WorkTile<Shape>& work,
                               const Problem& problem, const PartialSums& partial) {
    const Tile& tile = work.tile;
    const Group group = problem.group(tile.group);
    const int e = problem.e();
    const Modes m = group.modes(e, kM), n = group.modes(e, kN);
    const bool plain = !problem.step_count() &&
                       problem.dtype(e) == (Shape::kIntegers ? DType::i32 : DType::f32) &&
                       m.rank == 1 && n.rank == 1 && n.stride[0] == 1;
    // The vote shows that the warp stays together, without which the mainloop needs more registers.
    if (!__all_sync(kWholeWarp, plain) && !partial.data) return store_general(sums, work, problem);

    const int64_t pitch = partial.data ? Columns(group).count() : m.stride[0];
    Acc* const corner = partial.data ? partial.of<Acc>(tile, pitch)
                                     : reinterpret_cast<Acc*>(group.base(e)) + tile.m * pitch +
                                           tile.n + group.modes(e, kBatch).offset(tile.batch);
    store_matrix(sums, work, tile.rows, corner, pitch);
  }

  // Any other epilogue. The loop stays rolled, so that the kernel holds one copy of store_tile.
  CKREG_DEVICE void store_general(const Sums& sums, const WorkTile<Shape>& work,
                                  const Problem& problem) {
    Acc* buffer = reinterpret_cast<Acc*>(staging);
    wait_for_stores<0>();
#pragma unroll 1
    for (int piece = 0; piece < Shape::kBlocks * kDown; ++piece) {
      const int first_column = (first_box + piece / kDown) * kBoxRows;
      const Tile tile =
          work.tile.part(piece % kDown * kPieceRows, kPieceRows, first_column, kBoxRows);
      if (tile.rows <= 0 || tile.columns <= 0) continue;
      const int own = first_column + warp * 16 + threadIdx.x % 32 / 4;
      const Acc scale[2] = {scale_of(work, own), scale_of(work, own + 8)};
      sync_warpgroup(consumer);
      visit_constant<0, Shape::kBlocks * kDown>(piece, [&](auto known) {
        for_each_sum<known % kDown * kPieceRows, kPieceRows>(
            sums[known / kDown], [&](int row, int column, int half, Acc sum) {
              buffer[row * kPitch + warp * 16 + column] = sum * scale[half];
            });
      });
      sync_warpgroup(consumer);
      store_tile<kWarpgroup>(problem, tile, buffer, kPitch);
      __syncwarp();
    }
  }

 private:
  // Straight from the registers. Each eight lanes fill a sector, so the sums need not change order.
  CKREG_DEVICE void store_matrix(const Sums& sums, const WorkTile<Shape>& work, int rows,
                                 Acc* corner, int64_t pitch) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int block = 0; block < Shape::kBlocks; ++block) {
      const int column = (first_box + block) * kBoxRows + warp * 16 + lane / 4;
      const Acc scale[2] = {scale_of(work, column), scale_of(work, column + 8)};
      const int left[2] = {column < work.tile.columns ? rows - lane % 4 * 2 : 0,
                           column + 8 < work.tile.columns ? rows - lane % 4 * 2 : 0};
      Acc* place = corner + lane % 4 * 2 * pitch + column;
#pragma unroll
      for (int row = 0; row < Shape::kTileM; row += 8, place += 8 * pitch) {
        if (row % kPieceRows == 0 && row >= rows) break;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (row + i % 2 < left[i / 2])
            __stcg(place + i % 2 * pitch + i / 2 * 8, sums[block][row / 2 + i] * scale[i / 2]);
      }
    }
  }

  // Integer operands have no later members to scale the sums.
  static CKREG_DEVICE Acc scale_of(const WorkTile<Shape>& work, int column) {
    return Shape::kIntegers ? 1 : Acc(work.epilogue.scale[column]);
  }

  // Each has code of its own. `none` may still be a ReLU, and `sigmoid` is SiLU or fast GELU.
  enum class Curve { none, sigmoid, gelu, gate };

  // The arithmetic stays in registers. Each box is transposed into a buffer, from which the copy
  // engine stores it while the warps go on. A gate's loops stay rolled, as do those of a kernel
  // for a few rows, to keep the code short.
  template <Curve kCurve>
  CKREG_DEVICE void store_boxes(const Sums& sums, const WorkTile<Shape>& work,
                                const CUtensorMap* map) {
    constexpr bool kActivated = kCurve != Curve::none, kGated = kCurve == Curve::gate;
    constexpr bool kRolled = kActivated && (kGated || Shape::kSharesMultiprocessor);
    constexpr float kFactor = kCurve == Curve::gelu ? ScaledGelu::kFactor : 1;
    const int lane = threadIdx.x % 32, rows = work.tile.rows, columns = work.tile.columns;
    const uint32_t skipped = work.skipped;
    const Op activation = Op(work.epilogue.activation);
    const SigmoidGate gate = SigmoidGate::of(activation);
    const float floor = activation == Op::relu ? 0 : -INFINITY;
    const uint32_t least = pack<T>(floor, floor);
    // A box is one or more pieces of `chunks` times eight columns, each swizzled on its own.
    // A warp has two chunks of 16 rows at a time, or under a gate one chunk of 32.
    constexpr int kRowsAtOnce = kGated ? 32 : 16;
    const int chunks = (kGated         ? kBoxRows / 2
                        : Shape::kFlat ? kBoxRows
                                       : work.facts.store_width) /
                       8;
    const int chunk = kGated ? warp : 2 * warp + lane / 8 % 2,
              line = kGated ? lane : lane / 16 * 8 + lane % 8;
    const int line_bytes = chunks * kChunkBytes, piece_bytes = Shape::kARows * line_bytes;
    const int plain = line * line_bytes + (chunk & (chunks - 1)) * kChunkBytes;
    const uint32_t own =
        remembered(shared_address(staging) + (chunk & -chunks) * Shape::kARows * kChunkBytes +
                   (plain ^ (plain / kLineBytes & (chunks - 1)) * kChunkBytes));
#pragma unroll(kRolled ? 1 : Shape::kBlocks)
    for (int block = 0; block < Shape::kBlocks; ++block) {
      const int box = first_box + block, column = box * kBoxRows + warp * 16 + lane / 4;
      if (box * kBoxRows >= columns) break;
      const float scale[2] = {work.epilogue.scale[column] * kFactor,
                              work.epilogue.scale[column + 8] * kFactor};
      const float bias[2] = {work.epilogue.bias[column] * kFactor,
                             work.epilogue.bias[column + 8] * kFactor};
      const bool stores =
          Shape::kFlat ? warp == 0 : warp * chunks * 8 < lesser(kBoxRows, columns - box * kBoxRows);
#pragma unroll(kRolled ? 1 : kDown)
      for (int piece = 0; piece < kDown; ++piece) {
        if (kActivated && skipped >> (block * Shape::kABoxes + piece / 2) & 1) continue;
        float x[16];
        visit_constant<0, Shape::kBlocks * kDown>(block * kDown + piece, [&](auto known) {
#pragma unroll
          for (int i = 0; i < 16; ++i)
            x[i] = fmaf(sums[known / kDown][known % kDown * 16 + i], scale[i / 2 % 2],
                        bias[i / 2 % 2]);
        });
        if (kGated && activation == Op::relu) {
#pragma unroll
          for (int i = 0; i < 16; i += kGated ? 4 : 2) x[i] = relu(x[i]), x[i + 1] = relu(x[i + 1]);
        } else if (kCurve == Curve::gelu) {
#pragma unroll
          for (int i = 0; i < 16; i += 4) ScaledGelu::apply_to_four(x + i);
        } else if (kActivated) {
#pragma unroll
          for (int i = 0; i < 16; i += kGated ? 4 : 2) gate.apply_to_pair(x[i], x[i + 1]);
        }
        uint32_t pairs[8];
#pragma unroll
        for (int i = 0; i < 16; i += kGated ? 4 : 2) {
          if constexpr (kGated) x[i] *= x[i + 2], x[i + 1] *= x[i + 3];
          pairs[i * 8 / kRowsAtOnce] = pack<T>(x[i], x[i + 1]);
          if constexpr (!kActivated) pairs[i / 2] = greater_pair<T>(pairs[i / 2], least);
        }

        // Two pieces fill a box.
        if (kWhole ? piece == 0 : piece % 2 == 0)
          wait_for_stores<kWhole ? 0 : kBuffers - 1>(), sync_warpgroup(consumer);
        if (kWhole) buffer = piece / 2 * Shape::kABoxBytes;
#pragma unroll
        for (int row = 0; row < kPieceRows; row += kRowsAtOnce)
          store_matrices_transposed(own + buffer + (piece % 2 * kPieceRows + row) * line_bytes,
                                    pairs + row * 4 / kRowsAtOnce);
        const bool last = piece + 1 == kDown || (piece + 1) * kPieceRows >= rows;
        if (kWhole ? !last : piece % 2 == 0 && piece + 1 < kDown && (!kActivated || !last))
          continue;
        publish_to_async_proxy();
        sync_warpgroup(consumer);
        // A warp stores a box of a whole tile, or else a piece of one box.
        const int down = kWhole ? warp : piece / 2;
        if (!skipped && (kWhole ? warp * Shape::kARows < rows : stores) && elect_one()) {
          Corner corner = work.e_columns[box * Shape::kEPieces + (Shape::kFlat ? 0 : warp)];
#pragma unroll
          for (int i = 1; i < 5; ++i) corner.at[i] += work.e_rows[down].at[i];
          store_box(staging + (kWhole ? warp * Shape::kABoxBytes : buffer + warp * piece_bytes),
                    map, corner);
        }
        commit_stores();
        if (kBuffers > 1 && !kWhole) buffer ^= Shape::kABoxBytes;
        if (last) break;
      }
    }
  }
};

}  // namespace ckreg::cuda
