// An operand tile in shared memory, in the one layout that TMA writes and wgmma and ldmatrix read.
//
// It is lines of 128 bytes whose 16-byte chunks are swizzled. Normally a line is one row's K.
// In a transposed tile, which only 16-bit types have, a line is 64 rows at one k, and each box of
// 64 rows has its own 64 lines.
#pragma once

#include "ckreg/cuda/tile.cuh"

namespace ckreg::cuda {

constexpr int kLineBytes = 128, kChunkBytes = 16, kBoxRows = 64;
constexpr int kBoxBytes = kBoxRows * kLineBytes;

CKREG_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

CKREG_DEVICE int chunk_offset(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line & 7)) * kChunkBytes;
}

// Four 8 x 8 matrices of 16-bit values, whose rows the lanes point to.
template <bool kTranspose>
CKREG_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

CKREG_DEVICE void store_matrices_transposed(uint32_t row, const uint32_t* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// By cp.async. Zeros, unless `inside`.
template <int kBytes>
CKREG_DEVICE void copy_if(bool inside, uint32_t to, uint64_t from) {
#define CKREG_COPY(cache)                                             \
  asm volatile(                                                       \
      "{ .reg .pred outside; setp.eq.b32 outside, %2, 0;"             \
      "  cp.async." cache ".shared.global [%0], [%1], %3, outside; }" \
      :                                                               \
      : "r"(to), "l"(from), "r"(int(inside)), "n"(kBytes))
  if constexpr (kBytes == kChunkBytes) {
    CKREG_COPY("cg");
  } else {
    CKREG_COPY("ca");
  }
#undef CKREG_COPY
}

// Lets wgmma and the copy engine see this thread's writes, after a barrier.
CKREG_DEVICE void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Both cores give B the matrix instruction's 16-row side and A its 8-column side, whose width can
// follow a ragged M. So of each four sums a lane holds two rows of E in two columns eight apart.
// `visit` gets the row, the column, which of the two columns it is, and the sum.
template <int kFirst, int kCount, class Acc, int kSize, class Visit>
CKREG_DEVICE void for_each_sum(const Acc (&sums)[kSize], Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    visit(i / 4 * 8 + lane % 4 * 2 + i % 2, lane / 4 + i / 2 % 2 * 8, i / 2 % 2,
          sums[kFirst / 2 + i]);
}

}  // namespace ckreg::cuda
