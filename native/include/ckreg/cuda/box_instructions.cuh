// The PTX of the box core.
#pragma once

#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/gather_loader.cuh"

namespace ckreg::cuda::box {

template <int kWidth>
CKREG_DEVICE void copy_or_zero(char* destination, const char* source, bool zero) {
  copy_async<kWidth>(destination, source, zero ? 0 : kWidth);
}

CKREG_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class T>
CKREG_DEVICE void multiply_add(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define CKREG_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) CKREG_MMA("f16");
  if constexpr (std::is_same_v<T, BFloat>) CKREG_MMA("bf16");
#undef CKREG_MMA
}

CKREG_DEVICE void multiply_add(double (&d)[4], double upper, double lower, double b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(upper), "d"(lower), "d"(b));
}

template <class T>
struct alignas(lesser<size_t>(2 * sizeof(T), 8)) Pair {
  T first, second;
};

template <class T, class Sum>
CKREG_DEVICE Pair<T> rounded(Sum first, Sum second) {
  if constexpr (sizeof(T) == 2) {
    const uint32_t bits = pack<T>(first, second);
    Pair<T> pair;
    memcpy(&pair, &bits, sizeof(bits));
    return pair;
  } else {
    return {T(first), T(second)};
  }
}

}  // namespace ckreg::cuda::box
