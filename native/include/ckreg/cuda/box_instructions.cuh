// The PTX of the box core.
#pragma once

#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/cuda/mma.cuh"

namespace ckreg::cuda::box {

template <int kWidth>
CKREG_DEVICE void copy_or_zero(char* destination, const char* source, bool zero) {
  copy_async<kWidth>(destination, source, zero ? 0 : kWidth);
}

CKREG_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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
