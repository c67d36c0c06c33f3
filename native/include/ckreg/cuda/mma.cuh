// One step of K by the warp-wide instructions that every card from sm_80 on has.
#pragma once

#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

template <class T>
CKREG_DEVICE void mma(Accumulator<T>* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define CKREG_MMA(shape, types, constraint)                                    \
  asm("mma.sync.aligned." shape ".row.col." types                              \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) CKREG_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  if constexpr (std::is_same_v<T, BFloat>) CKREG_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  if constexpr (std::is_same_v<T, int8_t>) CKREG_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
#undef CKREG_MMA
}

// Only on Hopper.
CKREG_DEVICE void mma(double* d, double upper, double lower, double b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(upper), "d"(lower), "d"(b));
}

// Eight warps share a tile. Each holds 32 columns of E, as two blocks of 16, and kRows rows.
template <class T, int kTileM, int kTileN>
struct WarpMultiplier {
  using Acc = Accumulator<T>;
  static constexpr int kBlocks = 2, kWarpsAcross = kTileN / 32, kRows = kTileM * kWarpsAcross / 8;
  static_assert(8 % kWarpsAcross == 0 && kRows % 16 == 0);

  Acc sums[kBlocks][kRows / 2] = {};

  static CKREG_DEVICE int first_row() { return threadIdx.x / 32 / kWarpsAcross * kRows; }
  static CKREG_DEVICE int first_column(int block) {
    return threadIdx.x / 32 % kWarpsAcross * 32 + block * 16;
  }
  static CKREG_DEVICE void publish_writes() {}

  CKREG_DEVICE void multiply(const char* a, bool a_transposed, const char* b, bool b_transposed) {
    if constexpr (std::is_same_v<T, float>) {
      multiply_float(a, b);
    } else if constexpr (std::is_same_v<T, double>) {
      multiply_double(a, b);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        uint32_t columns[kBlocks][4], rows[4];
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          load_fragment(columns[block], b, b_transposed, first_column(block), chunk);
#pragma unroll
        for (int row = 0; row < kRows; row += 16) {
          load_fragment(rows, a, a_transposed, first_row() + row, chunk);
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            mma<T>(&sums[block][row / 2], columns[block], rows[0], rows[2]);
            mma<T>(&sums[block][row / 2 + 4], columns[block], rows[1], rows[3]);
          }
        }
      }
    }
  }

 private:
  // 16 rows by two chunks of K.
  static CKREG_DEVICE void load_fragment(uint32_t (&fragment)[4], const char* tile, bool transposed,
                                         int row, int chunk) {
    const int lane = threadIdx.x % 32;
    if (sizeof(T) == 2 && transposed) {
      const int line = (chunk + lane / 16) * 8 + lane % 8, rows = row % kBoxRows / 8 + lane / 8 % 2;
      load_matrices<true>(fragment, tile + row / kBoxRows * kBoxBytes + chunk_offset(line, rows));
    } else {
      load_matrices<false>(fragment, tile + chunk_offset(row + lane % 16, chunk + lane / 16));
    }
  }

  // Plain multiply-adds, since the matrix instruction would round to tf32.
  CKREG_DEVICE void multiply_float(const char* a, const char* b) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int chunk = 0; chunk < 8; ++chunk) {
      const auto four = [&](const char* tile, int row) {
        return *reinterpret_cast<const float4*>(tile + chunk_offset(row, chunk));
      };
      float4 columns[2 * kBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i)
        columns[i] = four(b, first_column(0) + 8 * i + lane / 4);
#pragma unroll
      for (int j = 0; j < kRows / 4; ++j) {
        const float4 x = four(a, first_row() + j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          float& sum = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
          const float4 w = columns[i];
          sum = fmaf(x.w, w.w, fmaf(x.z, w.z, fmaf(x.y, w.y, fmaf(x.x, w.x, sum))));
        }
      }
    }
  }

  CKREG_DEVICE void multiply_double(const char* a, const char* b) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A lane takes a chunk of two k. Their order is free, as long as A and B agree.
      const auto two = [&](const char* tile, int row) {
        return *reinterpret_cast<const double2*>(tile +
                                                 chunk_offset(row + lane / 4, lane % 4 * 2 + half));
      };
      double2 columns[2 * kBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) columns[i] = two(b, first_column(0) + 8 * i);
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        const double2 x = two(a, first_row() + 8 * j);
#pragma unroll
        for (int i = 0; i < 4 * kBlocks; ++i) {
          const int column = i % (2 * kBlocks);
          const bool second = i >= 2 * kBlocks;
          double* d = &sums[column / 2][j * 4 + column % 2 * 2];
          asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
              : "+d"(d[0]), "+d"(d[1])
              : "d"(second ? columns[column].y : columns[column].x), "d"(second ? x.y : x.x));
        }
      }
    }
  }
};

}  // namespace ckreg::cuda
