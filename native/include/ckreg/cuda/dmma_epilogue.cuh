// How a consumer warp of the DMMA core stores its sums: piece by piece, through a buffer of its
// own, so that it waits for no other warp.
#pragma once

#include "ckreg/cuda/dmma_mainloop.cuh"
#include "ckreg/cuda/epilogue.cuh"

namespace ckreg::cuda {

// It lives in shared memory.
template <class Shape>
struct DmmaEpilogue {
  using T = typename Shape::Element;
  using Sums = typename DmmaMainloop<Shape>::Sums;
  static constexpr int kRows = kLineBytes / sizeof(T), kColumns = Shape::kWarpColumns;
  static constexpr int kPieces = Shape::kWarpBands * kBand / kRows, kPitch = kColumns + 2;

  T buffer[kRows * kPitch];

  // Neighbouring lanes store neighbours in E, whichever way those lie.
  CKREG_DEVICE void store_plain(const Sums& sums, const DmmaWorkTile<Shape>& work,
                                WarpTile<Shape> own) {
    constexpr int kAtOnce = 8;
    const int lane = threadIdx.x % 32;
    const bool down = work.down;
    const int row = down ? lane % kRows : 0, column = down ? lane / kRows : lane;
    const int apart = down ? 32 / kRows : 1, step = down ? apart : kPitch;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int rows = lesser(kRows, own.rows - piece * kRows);
      if (rows <= 0) break;
      fill([&](int block, int i) { return T(sums[block][piece * kRows / 2 + i]); });
      const uint64_t* const of_rows = work.row_place + own.row + piece * kRows + row;
      const uint64_t* const of_columns = work.column_place + own.column + column;
      if (row >= rows || column >= own.columns) continue;
      const uint64_t fixed = *(down ? of_rows : of_columns), *others = down ? of_columns : of_rows;
      const T* next = buffer + row * kPitch + column;
#pragma unroll 1
      for (int left = down ? own.columns - column : rows; left > 0; left -= kAtOnce * apart) {
        uint64_t places[kAtOnce];
        T values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, others += apart, next += step)
          places[i] = fixed + *others, values[i] = *next;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          if (i * apart < left) __stwb(reinterpret_cast<T*>(places[i]), values[i]);
      }
    }
  }

  // Any epilogue. The sums wait in local memory, which leaves it the registers.
  CKREG_DEVICE void store_general(const Sums& sums, const Tile& whole, WarpTile<Shape> own,
                                  const Problem& problem) {
    constexpr int kEach = Shape::kWarpBands * 4;
    T kept[2][kEach];
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) kept[i / kEach][i % kEach] = T(sums[i / kEach][i % kEach]);
#pragma unroll 1
    for (int row = 0; row < own.rows; row += kRows) {
      fill([&](int block, int i) { return kept[block][row / 2 + i]; });
      const Tile tile =
          whole.part(own.row + row, lesser(kRows, own.rows - row), own.column, kColumns);
      store_tile<32>(problem, tile, buffer, kPitch);
    }
  }

 private:
  template <class Sum>
  CKREG_DEVICE void fill(Sum sum) {
    __syncwarp();
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      T piece[kRows / 2];
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) piece[i] = sum(block, i);
      for_each_sum<0, kRows>(piece, [&](int row, int column, int, T value) {
        buffer[row * kPitch + 16 * block + column] = value;
      });
    }
    __syncwarp();
  }
};

}  // namespace ckreg::cuda
