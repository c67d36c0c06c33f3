// What the bits of each quantized format mean, by instructions that every card has.
#pragma once

#include <cstring>

#include "ckreg/problem.h"

namespace ckreg::cuda {

CKREG_INLINE float float_of_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// 2^(byte - 127), of which the least is subnormal and the greatest is infinity.
CKREG_INLINE float mxfp4_scale(uint32_t byte) { return float_of_bits(byte ? byte << 23 : 1 << 22); }

// The small float at the top of `word`. Its fields are moved into a float's, so subnormal values
// stay subnormal, and one exact product mends the exponent's bias.
template <int kExponentBits, int kMantissaBits>
CKREG_INLINE float widen_float(uint32_t word) {
  constexpr uint32_t kFields = ((1 << (kExponentBits + kMantissaBits)) - 1) << (23 - kMantissaBits);
  constexpr uint32_t kBias = (1 << (kExponentBits - 1)) - 1;
  return float_of_bits(int32_t(word) >> (8 - kExponentBits) & (1u << 31 | kFields)) *
         float_of_bits((254 - kBias) << 23);
}

// The floats from 2^23 on count in ones, which is quicker than converting.
CKREG_INLINE float difference(uint32_t code, uint32_t zero) {
  return float_of_bits(0x4b000000 | code) - float_of_bits(0x4b000000 | zero);
}

// The first values in `words`, lowest bits first, all of one block. Only int4 reads `zero`.
template <int kCount>
CKREG_INLINE void dequantize(Op format, const uint32_t* words, float scale, uint32_t zero,
                             float (&x)[kCount]) {
  const auto each = [&](int bits, auto decode) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      x[i] = decode(words[i * bits / 32] << (32 - bits - i * bits % 32)) * scale;
  };
  if (format == Op::int8) {
    each(8, [](uint32_t top) { return difference(top >> 24 ^ 128, 128); });
  } else if (format == Op::fp8) {
    each(8, [](uint32_t top) {
      return ~top & 0x7f000000 ? widen_float<4, 3>(top) : float_of_bits(0x7fffffff);
    });
  } else if (format == Op::mxfp4) {
    each(4, [](uint32_t top) { return widen_float<2, 1>(top); });
  } else {
    each(4, [&](uint32_t top) { return difference(top >> 28, zero); });
  }
}

}  // namespace ckreg::cuda
