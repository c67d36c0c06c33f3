// Fills an operand tile from a quantized operand of any strides.
//
// A thread owns runs of two chunks. A run's bytes are copied into its first chunk, as far ahead as
// any other operand's, and are dequantized in place once they have landed.
#pragma once

#include "ckreg/cuda/formats.cuh"
#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/validate.h"

namespace ckreg::cuda {

// Whether B is int8 along K times a scale for each column, which is the format int8 by another
// name.
inline bool has_scaled_int8(const Problem& problem) {
  if (problem.members(kA) != 1 || problem.members(kB) != 2 || problem.header->ragged_k ||
      problem.dtype(1) != DType::i8 || problem.combine(kB)->op != Op::multiply ||
      !(is_half(problem.dtype(2)) || problem.dtype(2) == DType::f32))
    return false;
  for (int64_t index = 0; index < problem.header->groups; ++index) {
    const Group group = problem.group(index);
    if (group.modes(1, kK).stride[0] != 1 || !group.modes(2, kK).broadcast()) return false;
  }
  return true;
}

// It lives in shared memory. The block's threads call each function together.
template <class T, int kMostRows>
struct QuantizedLoader {
  static constexpr int kVector = kChunkBytes / sizeof(T), kRun = 2 * kVector;
  static constexpr int kRuns = kLineBytes / (2 * kChunkBytes), kRowsAtOnce = kGatherThreads / kRuns;
  enum Member { kValues, kScales, kZeros, kMembers };

  Op format;
  DType scale_type;
  bool packed, has_zeros;
  int rows;
  int depth_bits;            // a block's depth is two to this power, and int8's is all of K
  int64_t stride[kMembers];  // along K, in bytes
  const uint8_t* row_start[kMembers][kMostRows];

  // A run has one scale.
  static void validate(const Problem& problem, Side side) {
    const Format given = problem.format(side);
    if (!given || given.op == Op::int8) return;
    require(given.depth >= kRun && (given.depth & (given.depth - 1)) == 0,
            "the gather core takes no block of depth ", given.depth);
  }

  CKREG_DEVICE void prepare(const Problem& problem, const Tile& tile, Side side,
                            const int32_t* listed) {
    const int own = threadIdx.x, count = side == kA ? tile.rows : tile.columns;
    if (own == 0) rows = count;
    if (own >= count) return;
    const Group group = problem.group(tile.group);
    Format given = problem.format(side);
    if (!given) given.op = Op::int8;  // see has_scaled_int8
    const int64_t row = side == kB ? Columns(group).source(tile.n + own)
                        : listed   ? listed[tile.m + own]
                                   : tile.m + own;
    const int64_t block = quotient(row, given.rows);
#pragma unroll 1
    for (int member = 0; member < problem.members(side); ++member) {
      const int tensor = problem.operand(side) + member, size = size_of(problem.dtype(tensor));
      const int64_t offset = group.modes(tensor, kBatch).offset(tile.batch) +
                             group.modes(tensor, side == kA ? kM : kN).offset(member ? block : row);
      row_start[member][own] = reinterpret_cast<const uint8_t*>(group.base(tensor)) + offset * size;
      if (own == 0) stride[member] = group.modes(tensor, kK).stride[0] * size;
    }
    if (own != 0) return;
    format = given.op, packed = given.is_packed(), has_zeros = given.has_zeros;
    scale_type = problem.dtype(problem.operand(side) + kScales);
    depth_bits = given.op == Op::int8 ? 63 : __ffsll(given.depth) - 1;
  }

  // Starts on the step at `k`, of which `k_left` values are before the end of K.
  CKREG_DEVICE void load(int thread, int64_t k, int k_left, char* destination) const {
    const int run = thread % kRuns, halved = packed;
    const int bytes = greater(lesser(int(kRun), k_left - run * kRun), 0) >> halved;
    const int64_t apart = stride[kValues], offset = ((k + run * kRun) >> halved) * apart;
#pragma unroll
    for (int first = 0; first < kMostRows; first += kRowsAtOnce) {
      const int row = first + thread / kRuns;
      if (row >= rows) return;
      const uint8_t* const from = row_start[kValues][row] + offset;
      char* const to = destination + chunk_offset(row, 2 * run);
      if (apart == 1 && bytes == kRun >> halved && (uintptr_t(from) & (bytes - 1)) == 0) {
        halved ? copy_run<kRun / 2>(to, from) : copy_run<kRun>(to, from);
      } else {
        load_bytes(to, from, apart, bytes);
      }
    }
  }

  // Finishes that step, whose copies by this thread have landed. Past the end of K it gives zeros.
  CKREG_DEVICE void settle(int thread, int64_t k, int k_left, char* destination) const {
    const int run = thread % kRuns, count = k_left - run * kRun;
    const int64_t block = (k + run * kRun) >> depth_bits;
#pragma unroll 1
    for (int row = thread / kRuns; row < rows; row += kRowsAtOnce) {
      float x[kRun] = {};
      if (count > 0) {
        const float scale = load_scale(row_start[kScales][row] + block * stride[kScales]);
        const uint32_t zero =
            has_zeros ? __ldg(row_start[kZeros][row] + block * stride[kZeros]) : 8;
        const uint4 raw = *reinterpret_cast<const uint4*>(destination + chunk_offset(row, 2 * run));
        const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
        dequantize(format, words, scale, zero, x);
      }
      if (count < kRun) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) x[i] = i < count ? x[i] : 0;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        *reinterpret_cast<uint4*>(destination + chunk_offset(row, 2 * run + half)) =
            chunk_of(x + half * kVector);
    }
  }

 private:
  // A step is only a part of a row's line in L2, so the rest is fetched for the next steps.
  template <int kBytes>
  static CKREG_DEVICE void copy_run(char* to, const uint8_t* from) {
    if constexpr (kBytes == kChunkBytes) {
      copy_chunk_async(to, from);
    } else {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(shared_address(to)),
                   "l"(from), "n"(kBytes));
    }
  }

  static CKREG_DEVICE void load_bytes(char* to, const uint8_t* from, int64_t apart, int count) {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      uint8_t bytes[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += apart)
        bytes[i] = first + i < count ? __ldg(from) : 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) to[first + i] = bytes[i];
    }
  }

  CKREG_DEVICE float load_scale(const uint8_t* place) const {
    if (scale_type == DType::i8) return mxfp4_scale(__ldg(place));
    if (scale_type == DType::f32) return __ldg(reinterpret_cast<const float*>(place));
    const uint16_t bits = __ldg(reinterpret_cast<const uint16_t*>(place));
    return scale_type == DType::f16 ? float(__ushort_as_half(bits))
                                    : float_of_bits(uint32_t(bits) << 16);
  }

  static CKREG_DEVICE uint4 chunk_of(const float* x) {
    const auto word = [&](int i) {
      if constexpr (sizeof(T) == 2) {
        return pack<T>(x[2 * i], x[2 * i + 1]);
      } else {
        return __float_as_uint(x[i]);
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace ckreg::cuda
