// The left rows of a product with quantized weights, in the order in which `Decoder` gives those.
//
// For integer words they are rounded to int8, with a scale for each 32 of K. A row that these
// kernels cannot multiply accurately is made NaN, and quantized_core.h then sums it again.
#pragma once

#include <type_traits>

#include "ckreg/cpu/bytes.h"
#include "ckreg/cpu/pack.h"

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr int kRoundedDepth = 32;
inline constexpr float kTiny = 0x1p-100f;  // nothing that is larger makes a subnormal product

// Sums of nibbles' products are two of 16 bits in a lane. They may wrap before their start counts.
template <Word kWord>
using Sums = std::conditional_t<kWord <= Word::pair, Vec<float>,
                                std::conditional_t<kWord == Word::nibbles, Shorts, Lanes>>;

template <Word kWord>
CKREG_INLINE Sums<kWord> accumulate(Lanes left, Lanes right, Sums<kWord> sums) {
  if constexpr (kWord <= Word::pair)
    return multiply_words<false>(bits_as<Vec<float>>(left), bits_as<Vec<float>>(right), sums);
  else if constexpr (kWord == Word::nibbles)
    return sums + bits_as<Shorts>(multiply_byte_pairs(left, right));
  else
    return multiply_integers<(kWord == Word::bytes ? 4 : 2)>(left, right, sums);
}

template <class V>
CKREG_INLINE Vec<float> as_floats(V sums) {
  if constexpr (kSame<V, Vec<float>>)
    return sums;
  else if constexpr (kSame<V, Shorts>)
    return as_floats(multiply_integers<2>(bits_as<Lanes>(sums), splat(0x10001u), Lanes{}));
  else
    return __builtin_convertvector(bits_as<Vec<int32_t>>(sums), Vec<float>);
}

// The part of a left row that meets one vector of stored weights.
template <class Decoded>
struct FloatChunk {
  Lanes words[Decoded::kWords];

  // Vector j has element j of each lane.
  explicit CKREG_INLINE FloatChunk(Vec<float>* x, bool) {
    CKREG_UNROLL
    for (int j = 0; j < Decoded::kDepth; ++j) {
      const auto size = bits_as<Lanes>(absolute(x[j]));
      x[j] =
          size - 1 < bits_as<uint32_t>(kTiny) ? splat(__builtin_nanf("")) : x[j] * Decoded::kUnit;
    }
    CKREG_UNROLL
    for (int j = 0; j < Decoded::kWords; ++j) {
#if CKREG_PAIRED
      x[j] = pair_across(x[j], x[j + Decoded::kWords]);
#endif
      words[j] = bits_as<Lanes>(x[j]);
    }
  }
};

template <class Decoded>
struct IntegerChunk {
  static constexpr int kBlockLanes = kRoundedDepth / Decoded::kDepth;
  Lanes words[Decoded::kWords];
  using Start = Sums<Decoded::kForm>;
  Start starts;  // of each lane's sum, which take the weights' offset off it
  Vec<float> scales;

  CKREG_INLINE IntegerChunk(const Vec<float>* x, bool is_int8) {
    // As integers, the largest magnitude is a NaN if there is one.
    const auto larger = [](Lanes a, Lanes b) { return a > b ? a : b; };
    Lanes size{};
    CKREG_UNROLL
    for (int j = 0; j < Decoded::kDepth; ++j) size = larger(size, bits_as<Lanes>(absolute(x[j])));
    const Vec<float> most =
        is_int8 ? splat(127.0f) : bits_as<Vec<float>>(over_blocks(size, larger));
    const Vec<float> factor = most >= kTiny ? 127 / most : Vec<float>{};
    scales = most >= kTiny || most == 0 ? most / 127 * Decoded::kUnit : splat(__builtin_nanf(""));

    constexpr int kBits = 32 * Decoded::kWords / Decoded::kDepth;
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    starts = Start{};
    CKREG_UNROLL
    for (int j = 0; j < Decoded::kWords; ++j) {
      words[j] = Lanes{};
      CKREG_UNROLL
      for (int i = 0; i < 32 / kBits; ++i) {
        const Vec<float> rounded =
            multiply_add(x[j + i * Decoded::kWords], factor, splat(kRounder));
        words[j] |= (bits_as<Lanes>(rounded) & ((1 << kBits) - 1)) << i * kBits;
      }
      if constexpr (Decoded::kOffset)
        starts =
            accumulate<Decoded::kForm>(words[j], splat(Decoded::kOffset * 0x01010101u), starts);
    }
    starts = -starts;
  }

  // In each of a block's lanes.
  CKREG_INLINE Lanes starts_of_blocks() const {
    return over_blocks(bits_as<Lanes>(starts), [](Lanes a, Lanes b) {
      return bits_as<Lanes>(bits_as<Start>(a) + bits_as<Start>(b));
    });
  }

 private:
  // Each lane gets the total of its block's lanes.
  template <int kStep = 1>
  static CKREG_INLINE Lanes over_blocks(Lanes x, auto join) {
    x = join(x, shuffle<[](int lane) { return lane ^ kStep; }>(x, x));
    if constexpr (2 * kStep < kBlockLanes) return over_blocks<2 * kStep>(x, join);
    return x;
  }
};

template <class Decoded>
using Chunk =
    std::conditional_t<Decoded::kForm <= Word::pair, FloatChunk<Decoded>, IntegerChunk<Decoded>>;

// Calls `body(index, chunk)` along one row of the tile. The last is padded with zeros.
template <class Decoded>
CKREG_INLINE void for_each_chunk(const Tile& tile, int64_t row, Range depth, const Scratch& scratch,
                                 auto body) {
  constexpr int kDepth = Decoded::kDepth, kChunk = kDepth * kLanes<float>, kPiece = 2048;
  const bool is_int8 = tile.problem->format(kA).op == Op::int8;
  float* const line = static_cast<float*>(scratch.band);
  for (int64_t first = depth.begin, index = 0; first < depth.end; first += kPiece) {
    const Range piece = depth.from(first, kPiece);
    pack_lines(tile, tile.left, {row, row + 1}, piece, line, 0, scratch);
    for (int64_t k = round_up(piece.size(), kLanes<float>); k % kChunk; k += kLanes<float>)
      store(line + k, Vec<float>{});
    for (int64_t k = 0; k < piece.size(); k += kChunk) {
      Vec<float> x[kDepth];
      CKREG_UNROLL
      for (int j = 0; j < kDepth; ++j) x[j] = load(line + k + j * kLanes<float>);
      unshuffle<float, kDepth>(x);
      body(index++, Chunk<Decoded>(x, is_int8));
    }
  }
}

}  // namespace ckreg::cpu::inline CKREG_ISA
