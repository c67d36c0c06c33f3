// How the TMA core turns fp8, int4 and MXFP4 weights into pairs of 16-bit floats.
//
// They are read as checkpoints store them. A register of the operand is two neighbours along K,
// which are one byte of a 4-bit format, so each thread picks its byte out of every word.
//
// A block is what a thread knows of the scale and zero of one column. It is `fetch`ed a step early,
// made `ready` by one lane of the four that share the column, and then `decode`s pairs for all
// four. `decode_apart` gives nibbles i and i + 4 of a word, which is quicker.
#pragma once

#include "ckreg/cuda/block_scales.cuh"
#include "ckreg/cuda/elements.cuh"

namespace ckreg::cuda {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

template <class T>
CKREG_DEVICE Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}
template <class Both>
CKREG_DEVICE uint32_t bits_of(Both pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}
template <class T>
CKREG_DEVICE Pair<T> twice(uint32_t bits, bool high) {
  const T half = high ? as_pair<T>(bits).y : as_pair<T>(bits).x;
  return {half, half};
}

// Rounded once.
template <class T, class Both>
CKREG_DEVICE uint32_t scaled(Both pair, float scale) {
  return pack<T>(float(pair.x) * scale, float(pair.y) * scale);
}

template <class Unit>
CKREG_DEVICE uint32_t fetch_unit(const char* first, uint32_t at) {
  return __ldg(reinterpret_cast<const Unit*>(first) + at);
}
CKREG_DEVICE uint32_t fetch_float(const ScaleLayout& layout, uint32_t at) {
  return layout.type == DType::f32 ? fetch_unit<uint32_t>(layout.scales, at)
                                   : fetch_unit<uint16_t>(layout.scales, at);
}
CKREG_DEVICE float as_float(uint32_t bits, DType type) {
  if (type == DType::f16) return float(as_pair<Half>(bits).x);
  return __uint_as_float(type == DType::f32 ? bits : bits << 16);
}

template <class T>
struct Fp8Block {
  static constexpr int kBits = 8, kWords = 1;
  uint32_t words[2];

  CKREG_DEVICE void fetch(const ScaleLayout& layout, uint32_t at) {
    words[0] = fetch_float(layout, at);
  }
  CKREG_DEVICE Fp8Block ready(DType type) const {
    return {__float_as_uint(as_float(words[0], type))};
  }
  CKREG_DEVICE uint32_t decode(uint32_t bytes, uint32_t) const {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes)));
    return scaled<T>(as_pair<Half>(halves), __uint_as_float(words[0]));
  }
};

// With `kSame` the scale is a T, and shares a word with the zero. Any other takes the second word,
// since rounding it to T would add an error of its own to the whole block.
template <class T, bool kSame>
struct Int4Block {
  static constexpr int kBits = 4, kWords = kSame ? 1 : 2;
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr float kUnit = kHalf ? 1 : 1.f / 64;  // as in widen_pair
  uint32_t words[2];

  CKREG_DEVICE void fetch(const ScaleLayout& layout, uint32_t at) {
    words[0] = kSame ? fetch_unit<uint16_t>(layout.scales, at) : fetch_float(layout, at);
    words[1] = layout.zeros ? fetch_unit<uint8_t>(layout.zeros, at) : 8;
  }
  CKREG_DEVICE Int4Block ready(DType type) const {
    const float scale = (kSame ? float(as_pair<T>(words[0]).x) : as_float(words[0], type)) / kUnit;
    const float minus_zero = fmaf(__uint_as_float(0x4b000000 | words[1]), -kUnit, 0x1p23f * kUnit);
    const uint32_t both = pack<T>(scale, minus_zero);
    const float rest = scale - float(as_pair<T>(both).x);
    return {both, kHalf ? __float_as_uint(scale) : pack<T>(rest, rest)};
  }
  // Both halves get the byte, and keep a nibble each.
  CKREG_DEVICE uint32_t decode(uint32_t word, uint32_t byte) const {
    return apply_scale(less_zero<0x00f0000f>(__byte_perm(word, 0, byte * 0x1111)));
  }
  CKREG_DEVICE uint32_t decode_apart(uint32_t word, int i) const {
    return apply_scale(codes_apart(word, i));
  }

  CKREG_DEVICE Pair<T> codes_apart(uint32_t word, int i) const {
    word >>= i / 2 * 8;
    return i % 2 ? less_zero<0x00f000f0>(word) : less_zero<0x000f000f>(word);
  }

  // Exactly, in units. A nibble that is the high one of its byte counts in sixteens.
  template <uint32_t kMask>
  CKREG_DEVICE Pair<T> less_zero(uint32_t word) const {
    const auto by_nibble = [](uint32_t low, uint32_t high) {
      return as_pair<T>((kMask & 1 ? low : high) | (kMask >> 16 & 1 ? low : high) << 16);
    };
    const Pair<T> minus_zero = twice<T>(words[0], true);
    if constexpr (kHalf) {  // 1024 more, times 1 or 1/16, less 1024 or 64
      return __hfma2(as_pair<T>(word & kMask | 0x64006400), by_nibble(0x3c00, 0x2c00),
                     __hadd2(minus_zero, by_nibble(0xe400, 0xd400)));
    } else {  // a subnormal, times 2^127 or 2^123
      return __hfma2(as_pair<T>(word & kMask), by_nibble(0x7f00, 0x7d00), minus_zero);
    }
  }

  CKREG_DEVICE uint32_t apply_scale(Pair<T> codes) const {
    const Pair<T> scale = twice<T>(words[0], false);
    if (kSame) return bits_of(__hmul2(codes, scale));
    if (kHalf) return scaled<T>(codes, __uint_as_float(words[1]));
    return bits_of(__hfma2(codes, scale, __hmul2(codes, as_pair<T>(words[1]))));
  }
};

// A block as long as a step, whose scale is left for the step's sums.
template <class T>
struct Int4Step : Int4Block<T, false> {
  CKREG_DEVICE Int4Step ready(DType type) const {
    const float scale = as_float(this->words[0], type) / this->kUnit;
    return {{Int4Block<T, false>::ready(type).words[0], __float_as_uint(scale)}};
  }
  CKREG_DEVICE uint32_t decode_apart(uint32_t word, int i) const {
    return bits_of(this->codes_apart(word, i));
  }
  CKREG_DEVICE float scale() const { return __uint_as_float(this->words[1]); }
};

// A code's bits, put in a bfloat16's lowest exponents, are its value over 2^126. One factor undoes
// that and applies a scale of up to 2. Larger ones are rare, and have a second factor.
struct Mxfp4Block {
  static constexpr int kBits = 4, kWords = 1;
  uint32_t words[2];

  CKREG_DEVICE void fetch(const ScaleLayout& layout, uint32_t at) {
    words[0] = fetch_unit<uint8_t>(layout.scales, at);
  }
  CKREG_DEVICE Mxfp4Block ready(DType) const {
    return {(lesser(words[0], 128u) + 126 << 7) + (words[0] << 16)};
  }
  CKREG_DEVICE uint32_t decode(uint32_t word, uint32_t byte) const {
    const uint32_t both = __byte_perm(word, 0, 0x4440 | byte);
    const uint32_t codes = (both * 0x00040040 & 0x01c001c0) | (both * 0x01001000 & 0x80008000);
    return bits_of(__hmul2(as_pair<BFloat>(codes), twice<BFloat>(words[0], false)));
  }
  CKREG_DEVICE uint32_t decode_apart(uint32_t word, int i) const {
    word >>= i / 2 * 8;
    const uint32_t codes =
        (i % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040) & 0x81c081c0;
    return bits_of(__hmul2(as_pair<BFloat>(codes), twice<BFloat>(words[0], false)));
  }
  CKREG_DEVICE uint32_t enlarged(uint32_t pair) const {
    const uint32_t byte = words[0] >> 16, exponent = byte == 255 ? 255 : greater(byte, 128u) - 1;
    return bits_of(__hmul2(as_pair<BFloat>(pair), twice<BFloat>(exponent << 7, false)));
  }
};

template <class T, class Visit>
CKREG_DEVICE void visit_format(const ScaleLayout& layout, Visit visit) {
  constexpr DType kType = std::is_same_v<T, Half> ? DType::f16 : DType::bf16;
  if (layout.format == Op::fp8) return visit(Fp8Block<T>());
  if (layout.format == Op::mxfp4) return visit(Mxfp4Block());
  if (layout.format != Op::int4) __builtin_unreachable();  // see TmaCore and TmaLayer
  layout.type == kType ? visit(Int4Block<T, true>()) : visit(Int4Block<T, false>());
}

}  // namespace ckreg::cuda
