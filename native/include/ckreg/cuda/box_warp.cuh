// One warp's product of up to 32 rows by 32 columns of the box core's tile.
#pragma once

#include "ckreg/cuda/box_instructions.cuh"
#include "ckreg/cuda/box_plan.h"

namespace ckreg::cuda::box {

struct Unit {
  int batch, m, n;
  int rows, columns;  // from there to the box's end
};

// Past the box's last row a warp reads that row again, and the sums are dropped.
template <class T>
struct Warp {
  std::conditional_t<sizeof(T) == 2, float, double> sums[2][4][4];  // of 16 x 8 each

  CKREG_DEVICE void multiply(const Plan& plan, const Unit& unit, const char* memory) {
    if constexpr (sizeof(T) == 2) {
      multiply_halves(plan, unit, memory);
    } else {
      multiply_in_float64(plan, unit, memory);
    }
  }

 private:
  CKREG_DEVICE void multiply_halves(const Plan& plan, const Unit& unit, const char* memory) {
    const int lane = threadIdx.x % 32;
    int places[2][2], advance[2];
#pragma unroll
    for (int side = kA; side <= kB; ++side) {
      const auto [start, batch_bytes, pitch, along_k, stays] = plan.operand[side];
      const int last = plan.spans[kM + side] - 1;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = (side ? unit.n : unit.m) + 16 * i + lane / 8 % 2 * 8, k = lane / 16 * 8;
        places[side][i] = start + unit.batch * batch_bytes +
                          (along_k ? lesser(row + lane % 8, last) * pitch + 2 * k
                                   : (k + lane % 8) * pitch + 2 * lesser(row, last & -8));
      }
      advance[side] = along_k ? 32 : 16 * pitch;
    }
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step) {
      uint32_t fragments[2][2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int side = i % 2;
        if (i >= 2 && (side ? unit.columns : unit.rows) <= 16) continue;
        const char* const place = memory + places[side][i / 2] + step * advance[side];
        plan.operand[side].along_k ? load_matrices<false>(fragments[side][i / 2], place)
                                   : load_matrices<true>(fragments[side][i / 2], place);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((i / 2 && unit.rows <= 16) || (i % 2 && unit.columns <= 16)) continue;
        const auto &a = fragments[kA][i / 2], &b = fragments[kB][i % 2];
        mma<T>(sums[i / 2][i % 2 * 2], a, b[0], b[2]);
        mma<T>(sums[i / 2][i % 2 * 2 + 1], a, b[1], b[3]);
      }
    }
  }

  CKREG_DEVICE void multiply_in_float64(const Plan& plan, const Unit& unit, const char* memory) {
    constexpr int kSize = sizeof(T);
    const int lane = threadIdx.x % 32;
    int places[2][4], advance[2];
#pragma unroll
    for (int side = kA; side <= kB; ++side) {
      const auto [start, batch_bytes, pitch, along_k, stays] = plan.operand[side];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row =
            lesser((side ? unit.n : unit.m) + 8 * i + lane / 4, plan.spans[kM + side] - 1);
        places[side][i] =
            start + unit.batch * batch_bytes +
            (along_k ? row * pitch + lane % 4 * kSize : lane % 4 * pitch + row * kSize);
      }
      advance[side] = 4 * (along_k ? kSize : pitch);
    }
    const auto steps = [&](auto tall, auto wide) {
#pragma unroll 2
      for (int step = 0; step < plan.steps; ++step) {
        const auto at = [&](int side, int i) -> double {
          return *reinterpret_cast<const T*>(memory + places[side][i] + step * advance[side]);
        };
        double a[2 * tall], b[wide];
#pragma unroll
        for (int i = 0; i < 2 * tall; ++i) a[i] = at(kA, i);
#pragma unroll
        for (int j = 0; j < wide; ++j) b[j] = at(kB, j);
#pragma unroll
        for (int i = 0; i < tall * wide; ++i)
          mma(sums[i / wide][i % wide], a[i / wide * 2], a[i / wide * 2 + 1], b[i % wide]);
      }
    };
    const auto columns = [&](auto tall) {
      using std::integral_constant;
      if (unit.columns > 24) return steps(tall, integral_constant<int, 4>());
      if (unit.columns > 16) return steps(tall, integral_constant<int, 3>());
      if (unit.columns > 8) return steps(tall, integral_constant<int, 2>());
      steps(tall, integral_constant<int, 1>());
    };
    unit.rows > 16 ? columns(std::integral_constant<int, 2>())
                   : columns(std::integral_constant<int, 1>());
  }
};

}  // namespace ckreg::cuda::box
