// The plain, versioned data that Python hands to a compiled plugin, and views of it.
//
// Every operation is lowered to groups of batched GEMMs whose four axes (batch, M, N, K) each hold
// any number of modes, fastest first. ckreg/cores/_gemm.py writes the words that this file reads:
//
//   Header | dtype[tensors] | Step[...] | per group: extent[modes], stride[tensors][modes]
//
// Tensors are ordered A members, B members, Ds, E. Addresses arrive apart, at each launch.
// A chain (ckreg/cores/_chain.py) goes on with a trailer:
//
//   its length | each later problem | the family's words
#pragma once

#include <cstdint>

#include "ckreg/codes.h"

namespace ckreg {

inline constexpr int64_t kAbiVersion = 1;

enum Axis { kBatch, kM, kN, kK };
enum Side { kA, kB };

template <class T>
CKREG_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
CKREG_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
CKREG_INLINE constexpr int64_t magnitude(int64_t a) { return a < 0 ? -a : a; }
CKREG_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CKREG_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Of numbers that are not negative, by the quickest division that is exact for them.
template <class T>
CKREG_INLINE T quotient(T dividend, T divisor) {
#ifdef __CUDA_ARCH__
  if ((dividend | divisor) >> 20) return dividend / divisor;
  // Adding a half keeps the result further from a whole number than the reciprocal's error reaches.
  constexpr float kWhole = 0x1p23f;  // the floats from here on count in ones
  constexpr uint32_t kBits = 0x4b000000;
  float reciprocal = __uint_as_float(kBits | divisor) - kWhole;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(reciprocal));
  const float shifted = __uint_as_float(kBits | dividend) - (kWhole - 0.5f);
  return __float_as_uint(__fmaf_rz(shifted, reciprocal, kWhole)) ^ kBits;
#else
  return uint64_t(dividend | divisor) >> 32 ? dividend / divisor
                                            : uint32_t(dividend) / uint32_t(divisor);
#endif
}

// Removes the fastest coordinate from a flat index and returns it.
CKREG_INLINE int64_t take_coordinate(int64_t& index, int64_t extent) {
  const int64_t rest = quotient(index, extent);
  const int64_t coordinate = index - rest * extent;
  index = rest;
  return coordinate;
}

// x = x + d, x * d, alpha * x + beta * d, alpha * x, or an activation of x.
struct Step {
  Op op;
  double alpha, beta;
  CKREG_INLINE bool reads_tensor() const { return ckreg::reads_tensor(op); }
};

// A quantized operand's members are its values, its scales and perhaps its zeros. Its first step
// names the format, with a block's rows (along M or N) as alpha and its depth as beta, and a second
// step is `zeros`. Every axis then has one mode. Values, zeros and MXFP4's scales are bytes, and
// are declared as i8. Strides count bytes of the values, and blocks of the others.
struct Format {
  Op op;  // add, if the operand is not quantized
  int64_t rows, depth;
  bool has_zeros;

  CKREG_INLINE explicit operator bool() const { return is_format(op); }
  // Two values share a byte, with the even k in its low half.
  CKREG_INLINE bool is_packed() const { return op == Op::mxfp4 || op == Op::int4; }
};

struct Header {
  int64_t version;
  int64_t device;  // CUDA ordinal, or -1 for the host
  int64_t k_batch;
  int64_t groups;
  int64_t first_mode[5];  // of each axis, then the number of modes. No axis is without a mode
  int64_t members[2];     // tensors that combine into A and into B
  int64_t d_count;
  int64_t step_count;  // of the epilogue
  int64_t family[4];   // for the family's scheduler
  // With a gate the last step is an activation, which only the gate columns get. E has N / 2
  // columns, each a gate times its up. Every axis then has one mode. Gate j and up j lie
  // at j and N / 2 + j in `halves`, and at 2j and 2j + 1 when `interleaved`.
  Gate gate;
  int64_t ragged_k;  // whether each batch sums its own range of K, which may start anywhere
};

// One tensor's modes along one axis. Strides count elements and may be zero or negative.
struct Modes {
  const int64_t* extent;
  const int64_t* stride;
  int rank;

  CKREG_INLINE int64_t offset(int64_t index) const {
    int64_t sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < rank - 1; ++i) sum += take_coordinate(index, extent[i]) * stride[i];
    return sum + index * stride[rank - 1];
  }

  CKREG_INLINE bool broadcast() const {
    for (int i = 0; i < rank; ++i)
      if (stride[i] != 0) return false;
    return true;
  }
};

// The sizes, strides and addresses of one group. Addresses are aligned to their element.
struct Group {
  const Header* header;
  const int64_t* words;
  const uint64_t* addresses;
  bool flat = false;

  CKREG_INLINE int first_mode(int axis) const {
    return flat ? axis : int(header->first_mode[axis]);
  }

  CKREG_INLINE Modes modes(int tensor, Axis axis) const {
    const int first = first_mode(axis);
    return {words + first, words + (tensor + 1) * first_mode(4) + first,
            first_mode(axis + 1) - first};
  }

  CKREG_INLINE int64_t extent(Axis axis) const {
    int64_t product = 1;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = first_mode(axis); i < first_mode(axis + 1); ++i) product *= words[i];
    return product;
  }

  CKREG_INLINE char* base(int tensor) const { return reinterpret_cast<char*>(addresses[tensor]); }
};

struct Problem {
  const Header* header;
  const int64_t* words;       // what follows the header
  const uint64_t* addresses;  // [groups][tensors], then any that the family adds
  // A promise that each axis has one mode. Given as a constant, it removes the loops over modes.
  bool flat = false;

  static CKREG_INLINE Problem starting_at(const int64_t* first) {
    return {reinterpret_cast<const Header*>(first), first + sizeof(Header) / sizeof *first,
            nullptr};
  }
  CKREG_INLINE Problem at(const uint64_t* others) const { return {header, words, others, flat}; }

  CKREG_INLINE int members(Side side) const { return int(header->members[side]); }
  CKREG_INLINE int operand(Side side) const { return side == kA ? 0 : members(kA); }
  CKREG_INLINE int first_d() const { return members(kA) + members(kB); }
  CKREG_INLINE int e() const { return first_d() + int(header->d_count); }
  CKREG_INLINE int tensors() const { return e() + 1; }
  CKREG_INLINE DType dtype(int tensor) const { return DType(words[tensor]); }

  // Step i folds member i + 1 into the operand.
  CKREG_INLINE const Step* combine(Side side) const {
    return reinterpret_cast<const Step*>(words + tensors()) + (side == kA ? 0 : members(kA) - 1);
  }
  CKREG_INLINE Format format(Side side) const {
    const Step* const first = combine(side);
    if (members(side) == 1 || !is_format(first->op)) return {Op::add, 1, 1, false};
    return {first->op, int64_t(first->alpha), int64_t(first->beta), members(side) > 2};
  }
  // The type to which the operands may be rounded once they are combined or dequantized.
  CKREG_INLINE DType multiplied_as() const {
    return !format(kA) ? dtype(0) : dtype(e()) == DType::bf16 ? DType::bf16 : DType::f32;
  }
  CKREG_INLINE const Step* epilogue() const { return combine(kB) + members(kB) - 1; }
  CKREG_INLINE int step_count() const { return int(header->step_count); }
  CKREG_INLINE Op last_op() const {
    return step_count() ? epilogue()[step_count() - 1].op : Op::add;
  }

  CKREG_INLINE Group group(int64_t index) const {
    const auto* first = reinterpret_cast<const int64_t*>(epilogue() + step_count());
    const int modes = flat ? 4 : int(header->first_mode[4]);
    return {header, first + index * ((tensors() + 1) * modes), addresses + index * tensors(), flat};
  }

  CKREG_INLINE int64_t word_count() const { return group(header->groups).words - words; }
  CKREG_INLINE const int64_t* end() const { return words + word_count(); }
};

}  // namespace ckreg
