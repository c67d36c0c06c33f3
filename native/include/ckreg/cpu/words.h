// The form in which operands are multiplied. A word is as wide as a sum. It holds one element, as
// T, or with AVX-512 BF16 two bfloat16 neighbours along K, which one instruction multiplies.
#pragma once

#include "ckreg/cpu/convert.h"
#include "ckreg/cpu/shuffle.h"

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr int kPerWord = kPaired ? 2 : 1;

CKREG_INLINE int64_t words_in(int64_t depth, int per_word) {
  return (depth + per_word - 1) >> (per_word >> 1);  // it is 1, 2 or 4
}

// The dtype whose elements, contiguous along K, are words already.
template <class T>
inline constexpr DType kWordType = kPaired ? DType::bf16 : kOwnType<T>;

template <class T>
CKREG_INLINE constexpr bool loads_as_words(DType type) {
  return kPaired ? type == DType::bf16 || type == DType::i8 : is_operand_type<T>(type);
}

// What one load along K gives.
template <class T, DType kType>
struct Words {
  static constexpr int kVectors = kPaired && kType == DType::i8 ? 2 : 1;
  static constexpr int kElements = kVectors * kLanes<T> * kPerWord;
  Vec<T> vectors[kVectors];
};

#if CKREG_PAIRED

// The instruction takes subnormal operands and sums for zero. kExact does not, and otherwise rounds
// as the instruction does.
template <bool kExact>
CKREG_INLINE Vec<float> multiply_words(Vec<float> a, Vec<float> b, Vec<float> sums) {
  if (!kExact) return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
  const auto x = bits_as<Vec<uint32_t>>(a), y = bits_as<Vec<uint32_t>>(b);
  sums =
      multiply_add(bits_as<Vec<float>>(x & 0xffff0000), bits_as<Vec<float>>(y & 0xffff0000), sums);
  return multiply_add(bits_as<Vec<float>>(x << 16), bits_as<Vec<float>>(y << 16), sums);
}

// Looks for elements under 2^-56 that are not zero. Without them every product is a multiple of
// 2^-126, and no sum is subnormal.
class Watch {
 public:
  CKREG_INLINE void see(Vec<float> words) {
    const auto x = bits_as<Vec<uint16_t>>(words);
    const Vec<uint16_t> size = x + x - 1;  // without the sign, and with zero the largest
    least_ = size < least_ ? size : least_;
  }

  CKREG_INLINE void see(const void* words, int64_t count) {
    const auto* from = static_cast<const float*>(words);
    for (; count >= kLanes<float>; count -= kLanes<float>, from += kLanes<float>) see(load(from));
    if (count) see(load_first<Vec<float>>(from, count * sizeof(float)));
  }

  // Of a line of float32 that is added to the sums, and is padded to whole vectors.
  CKREG_INLINE void see_addends(const float* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      const auto x = load_as<Vec<uint32_t>>(from + i);
      see(bits_as<Vec<float>>(x << 1 ? (x & 0xffff0000) | 0x10000 : x));
    }
  }

  CKREG_INLINE bool needs_exact() const {
    return _mm512_cmplt_epu16_mask(bits_as<__m512i>(least_),
                                   _mm512_set1_epi16(((127 - 56) << 8) - 1));
  }

 private:
  Vec<uint16_t> least_ = ~Vec<uint16_t>{};
};

// As bfloat16. Unless kExact, no sum may be subnormal.
template <bool kExact>
CKREG_INLINE void store_sums(uint16_t* to, Vec<float> sums, int count) {
  const auto rounded = kExact ? to_bfloat16(sums) : bits_as<Halves>(_mm512_cvtneps_pbh(sums));
  _mm256_mask_storeu_epi16(to, (1 << count) - 1, bits_as<__m256i>(rounded));
}

constexpr int halves_in_turn(int lane) { return lane / 2 + lane % 2 * kLanes<float>; }

// The rounded lanes of `first`, then those of `second`.
CKREG_INLINE Vec<float> pair_along(Vec<float> first, Vec<float> second) {
  constexpr int kSubnormal = 0x20;  // which the instruction would make zero
  if (_mm512_fpclass_ps_mask(first, kSubnormal) | _mm512_fpclass_ps_mask(second, kSubnormal))
      [[unlikely]] {
    const Halves both[] = {to_bfloat16(first), to_bfloat16(second)};
    return load_as<Vec<float>>(both);
  }
  return bits_as<Vec<float>>(_mm512_cvtne2ps_pbh(second, first));
}

// Word i holds the rounded first[i] and second[i].
CKREG_INLINE Vec<float> pair_across(Vec<float> first, Vec<float> second) {
  const auto both = bits_as<Vec<uint16_t>>(pair_along(first, second));
  return bits_as<Vec<float>>(shuffle<halves_in_turn>(both, both));
}

// The same for values that bfloat16 holds exactly.
CKREG_INLINE Vec<float> pair_unrounded(Vec<float> first, Vec<float> second) {
  return bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(first) >> 16 | bits_as<Vec<uint32_t>>(second));
}

// Byte `kByte` of the bfloat16 for each of 1 to 127, after that for 128.
template <int kByte>
struct alignas(64) ByteTable {
  uint8_t bytes[128];
  constexpr ByteTable() {
    for (int i = 0; i < 128; ++i)
      bytes[i] = __builtin_bit_cast(uint32_t, float(i ? i : 128)) >> (16 + 8 * kByte);
  }
};

template <auto kSource, int kVector>
constexpr int low_then_high(int byte) {
  return kSource(kVector, byte / 2) + byte % 2 * CKREG_VECTOR_BYTES;
}

// Every int8 is a bfloat16. Looking up its two bytes takes half the time of going through float32.
// Element i of vector v of the result is byte kSource(v, i).
template <auto kSource>
CKREG_INLINE Words<float, DType::i8> pair_bytes(Vec<float> raw) {
  static constexpr ByteTable<0> kLow;
  static constexpr ByteTable<1> kHigh;
  const auto x = bits_as<__m512i>(raw);
  const __m512i size = _mm512_maskz_abs_epi8(~0ull, x);
  const auto look_up = [&](const uint8_t* table, __mmask64 lanes) {
    return bits_as<Vec<uint8_t>>(_mm512_maskz_permutex2var_epi8(
        lanes, load_as<__m512i>(table), size, load_as<__m512i>(table + 64)));
  };
  const Vec<uint8_t> low = look_up(kLow.bytes, ~0ull);
  const Vec<uint8_t> high =
      look_up(kHigh.bytes, _mm512_test_epi8_mask(x, x)) | (bits_as<Vec<uint8_t>>(x) & 0x80);
  return {{bits_as<Vec<float>>(shuffle<low_then_high<kSource, 0>>(low, high)),
           bits_as<Vec<float>>(shuffle<low_then_high<kSource, 1>>(low, high))}};
}

constexpr int bytes_in_order(int vector, int element) { return 32 * vector + element; }

// The words that follow `count` elements are zero.
template <class T, DType kType>
CKREG_INLINE Words<T, kType> load_words(const Storage<kType>* from, int count) {
  const int bytes = count * sizeof(*from);
  const auto raw =
      bytes == sizeof(Vec<T>) ? load_as<Vec<T>>(from) : load_first<Vec<T>>(from, bytes);
  if constexpr (kType == DType::i8)
    return pair_bytes<bytes_in_order>(raw);
  else
    return {{raw}};
}

#else

template <bool kExact, class V>
CKREG_INLINE V multiply_words(V a, V b, V sums) {
  return multiply_add(a, b, sums);
}

template <bool kExact>
void store_sums(auto...);

struct Watch {
  CKREG_INLINE void see(auto...) {}
  CKREG_INLINE void see_addends(auto...) {}
  CKREG_INLINE bool needs_exact() const { return false; }
};

template <class T, DType kType>
CKREG_INLINE Words<T, kType> load_words(const Storage<kType>* from, int count) {
  return {{load_widened<T, kType>(from, count)}};
}

#endif

}  // namespace ckreg::cpu::inline CKREG_ISA
