// From a vector of a format's stored bytes to words, in registers.
//
// A 32-bit lane of the bytes holds kDepth neighbours along K, and gives kWords words in that same
// lane. Word j has the neighbours j, j + kWords, and so on. So the lanes may run along K, as they
// are stored, or across the columns once they are transposed.
#pragma once

#include "ckreg/cpu/words.h"

namespace ckreg::cpu::inline CKREG_ISA {

enum class Code { int8, fp8, mxfp4, int4, int4_with_zeros };

// The last three are integers. Nibbles are bytes under 32, whose products add up in 16 bits.
enum class Word { single, pair, shorts, nibbles, bytes };

using Lanes = Vec<uint32_t>;
using Shorts = Vec<uint16_t>;
using Bytes = Vec<uint8_t>;

// Makes a vector of zeros ready for `Decoder`. One that no nibble holds makes its scale NaN.
CKREG_INLINE void spread_zeros(void* scales, void* zeros) {
  const auto zero = __builtin_convertvector(load_as<Vec<float>>(zeros), Vec<int32_t>);
  store(scales, zero > 15 ? splat(__builtin_nanf("")) : load_as<Vec<float>>(scales));
  store(zeros, bits_as<Lanes>(zero) * 0x01010101);
}

// Lane i is `kEntry(i)`.
template <class V, auto kEntry, int... kIndex>
CKREG_INLINE V tabulate() {
  if constexpr (sizeof...(kIndex) == sizeof(V) / sizeof(V{}[0]))
    return V{kEntry(kIndex)...};
  else
    return tabulate<V, kEntry, kIndex..., sizeof...(kIndex)>();
}

// Looks each byte up in its own 16 of the table. An index of 128 gives zero.
CKREG_INLINE Bytes look_up(Bytes table, Bytes index) {
#if CKREG_VECTOR_BYTES == 64
  return bits_as<Bytes>(_mm512_shuffle_epi8(bits_as<__m512i>(table), bits_as<__m512i>(index)));
#elif CKREG_VECTOR_BYTES == 32
  return bits_as<Bytes>(_mm256_shuffle_epi8(bits_as<__m256i>(table), bits_as<__m256i>(index)));
#else
  for (int i = 0; i < 16; ++i) index[i] = index[i] & 128 ? 0 : table[index[i]];
  return index;
#endif
}

constexpr int twice_e2m1(int code) {
  constexpr int kSizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
  return code & 8 ? -kSizes[code & 7] : kSizes[code & 7];
}

// Byte `kByte` of the bfloat16 for each fp8 without a sign.
template <int kByte>
struct alignas(64) Fp8Table {
  uint8_t bytes[128];
  constexpr Fp8Table() {
    for (int i = 0; i < 128; ++i) {
      const uint32_t bits = i < 8     ? __builtin_bit_cast(uint32_t, i * 0x1p-9f)
                            : i < 127 ? (i << 20) + (120 << 23)
                                      : 0x7fc00000;
      bytes[i] = bits >> (16 + 8 * kByte);
    }
  }
};

template <int kFirst, int... kIndex>
CKREG_INLINE Halves half_of(Shorts x) {
  if constexpr (sizeof...(kIndex) == kLanes<float>)
    return __builtin_shufflevector(x, x, (kFirst + kIndex)...);
  else
    return half_of<kFirst, kIndex..., sizeof...(kIndex)>(x);
}

// 2^-8 of the fp8 in each high byte, as float16. Only a NaN carries when one is added to it.
CKREG_INLINE Shorts fp8_as_float16(Shorts x) {
  x = bits_as<Shorts>(bits_as<Vec<int16_t>>(x) >> 1);
  return x ^ ((x + 0x80) & 0x4000);
}

template <Code kCode, Word kWord>
struct Decoder {
  static constexpr Word kForm = kWord;
  static constexpr bool kHasBlocks = kCode != Code::int8,
                        kHasZeros = kCode == Code::int4_with_zeros;
  static constexpr bool kPacked = kCode != Code::int8 && kCode != Code::fp8;
  static constexpr int kDepth = kPacked ? 8 : 4;
  static constexpr int kWords = kDepth / (kWord == Word::single   ? 1
                                          : kWord < Word::nibbles ? 2
                                                                  : 4);
  static constexpr bool kLooksUp = kPacked && kWord <= Word::pair && CKREG_VECTOR_BYTES == 64;

  // A value is (what is decoded - kOffset) * kUnit. The offset makes bytes unsigned.
  static constexpr int kOffset = kWord < Word::nibbles  ? 0
                                 : kCode == Code::int8  ? 128
                                 : kCode == Code::mxfp4 ? 12
                                 : kCode == Code::int4  ? 8
                                                        : 16;
  static constexpr float kUnit = (kCode == Code::mxfp4 ? 0.5f : 1) * (kWord != Word::single ? 1
                                                                      : kCode == Code::fp8  ? 0x1p8f
                                                                      : kLooksUp ? 1
                                                                                 : 0x1p-24f);

  // `j` must be known when it is compiled. `zeros` has the lane's zero in each of its bytes.
  static CKREG_INLINE Lanes word(Lanes raw, int j, [[maybe_unused]] Bytes zeros = Bytes{}) {
    if constexpr (kCode == Code::fp8) {
      return fp8_word(raw, j);
    } else if constexpr (kCode == Code::int8) {
      return int8_word(raw, j);
    } else if constexpr (kLooksUp && !kHasZeros) {
      return by_table(raw >> 4 * j);
    } else {
      const Bytes bytes = integers(raw >> j % 2 * 4, zeros);
      if constexpr (kWord >= Word::nibbles)
        return bits_as<Lanes>(bytes);
      else if constexpr (kLooksUp)
        return by_table(bits_as<Lanes>(bytes) >> j / 2 * 8);
      else
        return by_converting(bytes, j / 2);
    }
  }

 private:
  // Of a nibble, or of the five low bits of its difference from the zero.
  static constexpr int integer(int index) {
    if (kHasZeros) return index < 16 ? index : index - 32;
    return kCode == Code::mxfp4 ? twice_e2m1(index) : index % 16 - 8;
  }
  static constexpr uint8_t as_byte(int index) { return integer(index) + kOffset; }
  template <int kFirst>
  static constexpr uint32_t as_float(int index) {
    return __builtin_bit_cast(uint32_t, float(integer(kFirst + index)));
  }
  static constexpr uint16_t as_bfloat16(int index) { return as_float<0>(index) >> 16; }

  // Of the low half of each byte.
  static CKREG_INLINE Bytes integers(Lanes raw, Bytes zeros) {
    const auto codes = bits_as<Bytes>(raw & 0x0f0f0f0f);
    if constexpr (kCode == Code::mxfp4) return look_up(tabulate<Bytes, as_byte>(), codes);
    if constexpr (kCode == Code::int4) return codes + uint8_t(kOffset - 8);
    return codes - (zeros - uint8_t(kOffset));
  }

  // The instructions ignore the high bits of an index.
  static CKREG_INLINE Lanes by_table([[maybe_unused]] Lanes index) {
#if CKREG_VECTOR_BYTES == 64
    const auto at = bits_as<__m512i>(index);
    const auto low = bits_as<__m512i>(tabulate<Lanes, as_float<0>>());
    if constexpr (kWord == Word::pair)
      return bits_as<Lanes>(_mm512_maskz_permutexvar_epi16(
          ~0u, at, bits_as<__m512i>(tabulate<Shorts, as_bfloat16>())));
    if constexpr (kHasZeros)
      return bits_as<Lanes>(
          _mm512_permutex2var_epi32(low, at, bits_as<__m512i>(tabulate<Lanes, as_float<16>>())));
    return bits_as<Lanes>(_mm512_maskz_permutexvar_epi32(0xffff, at, low));
#else
    return Lanes{};
#endif
  }

  static constexpr uint8_t first_to_top(int byte) { return byte % 4 == 3 ? byte % 16 - 3 : 128; }

  // One byte of each lane, at its top, where it keeps its sign.
  static CKREG_INLINE Lanes by_converting(Bytes bytes, int byte) {
    Lanes top = bits_as<Lanes>(bytes) << (24 - 8 * byte) & 0xff000000;
    if (CKREG_VECTOR_BYTES > 16 && (byte == 1 || byte == 2))
      top = bits_as<Lanes>(look_up(bytes, tabulate<Bytes, first_to_top>() + uint8_t(byte)));
    return bits_as<Lanes>(__builtin_convertvector(bits_as<Vec<int32_t>>(top), Vec<float>));
  }

  static constexpr int evens_then_odds(int i) {
    return 2 * i % kLanes<uint16_t> + i / kLanes<float>;
  }

  static constexpr int byte_of_pair(int word, int half) {
    return half / 2 * 4 + word + half % 2 * 2;
  }

  static CKREG_INLINE Lanes int8_word(Lanes raw, int j) {
    static_assert(kWord != Word::nibbles);
#if CKREG_PAIRED
    if constexpr (kWord == Word::pair)
      return bits_as<Lanes>(pair_bytes<byte_of_pair>(bits_as<Vec<float>>(raw)).vectors[j]);
#endif
    if constexpr (kWord == Word::single) return by_converting(bits_as<Bytes>(raw), j);
    if constexpr (kWord == Word::bytes) return raw ^ 0x80808080;
    return bits_as<Lanes>(bits_as<Vec<int16_t>>(bits_as<Shorts>(raw) << (j ? 0 : 8)) >> 8);
  }

  static CKREG_INLINE Lanes fp8_word(Lanes raw, int j) {
#if CKREG_PAIRED
    if constexpr (kWord == Word::pair) {
      static constexpr Fp8Table<0> kLow;
      static constexpr Fp8Table<1> kHigh;
      const auto from = [&](const uint8_t* table) {
        return bits_as<Lanes>(_mm512_permutex2var_epi8(
            load_as<__m512i>(table), bits_as<__m512i>(raw), load_as<__m512i>(table + 64)));
      };
      const Lanes low = from(kLow.bytes), high = from(kHigh.bytes) | (raw & 0x80808080);
      const auto first = bits_as<__m512i>(j ? low >> 8 : low);
      const auto second = bits_as<__m512i>(j ? high : high << 8);
      return bits_as<Lanes>(_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, first, second));
    }
#endif
    const auto stored = bits_as<Shorts>(raw), sorted = shuffle<evens_then_odds>(stored, stored);
    const Shorts both = fp8_as_float16(j % 2 ? sorted & 0xff00 : sorted << 8);
    return bits_as<Lanes>(from_float16(j < 2 ? half_of<0>(both) : half_of<kLanes<float>>(both)));
  }
};

}  // namespace ckreg::cpu::inline CKREG_ISA
