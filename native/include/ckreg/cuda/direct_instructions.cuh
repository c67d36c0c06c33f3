// Shared memory and the instructions that the direct core spells out.
#pragma once

#include "ckreg/cuda/direct_plan.h"
#include "ckreg/cuda/elements.cuh"

namespace ckreg::cuda::direct {

template <class T>
CKREG_DEVICE T& shared(uint32_t offset) {
  extern __shared__ __align__(16) char direct_memory[];
  return *reinterpret_cast<T*>(direct_memory + offset);
}

// A place in shared memory for the hot loops. The compiler cannot take its address apart, so an
// offset that is the same for the whole warp costs no instruction.
struct Place {
  uint32_t address;

  static CKREG_DEVICE Place of(uint32_t offset) {
    uint32_t address = uint32_t(__cvta_generic_to_shared(&shared<char>(offset)));
    asm("" : "+r"(address));
    return {address};
  }

  CKREG_DEVICE Place operator+(uint32_t offset) const { return {address + offset}; }

  template <class T>
  CKREG_DEVICE T& as() const {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
  }
};

CKREG_DEVICE void start_chunk(Place to, uint64_t from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to.address), "l"(from) : "memory");
}

// Reads only the first `bytes`, since the tensor may end there.
CKREG_DEVICE void start_chunk(Place to, uint64_t from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to.address), "l"(from),
               "r"(bytes)
               : "memory");
}

CKREG_DEVICE void prefetch_to_l2(uint64_t address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

CKREG_DEVICE void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class T>
CKREG_DEVICE T& global(uint64_t address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return *pointer;
}

// 16 x 8 x 8. `upper` and `lower` are the sums of the two groups of eight rows.
template <class T>
CKREG_DEVICE void multiply_fragments(float* upper, float* lower, const uint32_t* a, uint32_t b) {
#define CKREG_MMA(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type            \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"       \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
               : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (std::is_same_v<T, Half>) {
    CKREG_MMA("f16");
  } else {
    CKREG_MMA("bf16");
  }
#undef CKREG_MMA
}

// 8 x 8 x 4.
CKREG_DEVICE void multiply_fragments(double* sums, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sums[0]), "+d"(sums[1])
               : "d"(a), "d"(b));
}

}  // namespace ckreg::cuda::direct
