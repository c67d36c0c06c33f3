// Words of int8 neighbours along K, which one instruction multiplies and sums exactly: four as they
// are with VNNI, and otherwise two as 16-bit integers.
//
// VNNI takes one operand as unsigned, so 128 is added to the right one. Each sum then starts at
// -128 times the total of its left row.
#pragma once

#include "ckreg/cpu/pack.h"

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr bool kHasShorts = CKREG_VECTOR_BYTES > 16 && !kPaired;
inline constexpr bool kMayHaveBytes = CKREG_VECTOR_BYTES == 64 && !kPaired;
inline constexpr Wrapping kUnsigned = 0x80808080;

CKREG_INLINE bool has_vnni() {
#if CKREG_VECTOR_BYTES == 64
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

template <int kCount, class V>
CKREG_INLINE V multiply_integers(V left, V right, V sums) {
#if CKREG_VECTOR_BYTES == 64
  if constexpr (kCount == 4) {
    asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));  // the target lacks VNNI
    return sums;
  }
  return sums + bits_as<V>(_mm512_madd_epi16(bits_as<__m512i>(left), bits_as<__m512i>(right)));
#elif CKREG_VECTOR_BYTES == 32
  return sums + bits_as<V>(_mm256_madd_epi16(bits_as<__m256i>(left), bits_as<__m256i>(right)));
#else
  return multiply_add(left, right, sums);
#endif
}

// Two sums of 16 bits in each lane. The right bytes have no sign, and are too small to saturate
// them.
template <class V>
CKREG_INLINE V multiply_byte_pairs([[maybe_unused]] V left, [[maybe_unused]] V right) {
#if CKREG_VECTOR_BYTES == 64
  return bits_as<V>(_mm512_maddubs_epi16(bits_as<__m512i>(right), bits_as<__m512i>(left)));
#elif CKREG_VECTOR_BYTES == 32
  return bits_as<V>(_mm256_maddubs_epi16(bits_as<__m256i>(right), bits_as<__m256i>(left)));
#else
  static_assert(sizeof(V) == 0, "no such instruction");
#endif
}

// A vector of words from `count` neighbours, and then zeros.
template <int kCount>
CKREG_INLINE Vec<Wrapping> load_bytes(const int8_t* from, int count) {
  using Bytes = Pack<int8_t, kCount * kLanes<Wrapping>>;
  const auto bytes = count == sizeof(Bytes) ? load_as<Bytes>(from) : load_first<Bytes>(from, count);
  if constexpr (kCount == 4)
    return bits_as<Vec<Wrapping>>(bytes);
  else
    return bits_as<Vec<Wrapping>>(extend_to_shorts(bytes));
}

// For a matrix that is contiguous along K.
template <int kCount>
void transpose_words(const Matrix& matrix, Range range, Range depth, const Panels& panels,
                     Wrapping flip, Wrapping* to, int64_t* rows) {
  constexpr int kSide = kLanes<Wrapping>, kWhole = kCount * kSide;
  const auto* base = reinterpret_cast<const int8_t*>(matrix.base) + depth.begin;
  const int64_t count = range.size(), pitch = panels.pitch;
  list_padded_offsets<Wrapping>(matrix.rows, range, rows);
  for (int64_t first = 0; first < count; first += panels.width, to += panels.panel_stride) {
    for (int64_t i = 0; i < lesser(panels.width, count - first); i += kSide) {
      const auto square = [&](int64_t k, int length) __attribute__((always_inline)) {
        Vec<Wrapping> words[kSide];
        CKREG_UNROLL
        for (int j = 0; j < kSide; ++j)
          words[j] = load_bytes<kCount>(base + rows[first + i + j] + k, length);
        transpose<Wrapping>(words);
        CKREG_UNROLL
        for (int j = 0; j < kSide; ++j)
          if (j * kCount < length) store(to + (k / kCount + j) * pitch + i, words[j] ^ flip);
      };
      int64_t k = 0;
      for (; k + kWhole <= depth.size(); k += kWhole) square(k, kWhole);
      if (k < depth.size()) square(k, (depth.size() - k) % kWhole);
    }
  }
}

// Joins `depth` lines of `count` elements, which are at these offsets, into lines of words.
template <int kCount, DType kType>
void interleave_lines(const Storage<kType>* base, const int64_t* lines, int64_t depth,
                      int64_t count, const Panels& panels, Wrapping flip, Wrapping* to) {
  constexpr int kBits = 32 / kCount;
  const int64_t width = panels.width, panel_stride = panels.panel_stride;
  for (int64_t k = 0; k < depth; k += kCount, to += panels.pitch) {
    const Storage<kType>* from[kCount];
    Wrapping kept[kCount];  // nothing of a line past the last
    for (int j = 0; j < kCount; ++j) {
      from[j] = base + lines[lesser(k + j, depth - 1)];
      kept[j] = k + j < depth ? ((1u << kBits) - 1) << j * kBits : 0;
    }
    Wrapping* panel = to;
    for (int64_t first = 0; first < count; first += width, panel += panel_stride) {
      for (int64_t i = first; i < lesser(first + width, count); i += kLanes<Wrapping>) {
        const int lanes = lesser<int64_t>(kLanes<Wrapping>, count - i);
        Vec<Wrapping> words{};
        CKREG_UNROLL
        for (int j = 0; j < kCount; ++j)
          words |= load_widened<Wrapping, kType>(from[j] + i, lanes) << j * kBits & kept[j];
        store(panel + i - first, words ^ flip);
      }
    }
  }
}

// Word k of a row is where pack_member puts element k.
template <int kCount>
void pack_byte_panels(const Matrix& matrix, Range range, Range depth, const Panels& panels,
                      Wrapping flip, Wrapping* to, const Scratch& scratch) {
  int64_t* const offsets = scratch.offsets;
  if (is_contiguous(matrix.columns))
    return transpose_words<kCount>(matrix, range, depth, panels, flip, to, offsets);
  if (is_contiguous(matrix.rows)) {
    list_offsets(matrix.columns, depth, offsets);
    return interleave_lines<kCount, DType::i8>(
        reinterpret_cast<const int8_t*>(matrix.base) + range.begin, offsets, depth.size(),
        range.size(), panels, flip, to);
  }
  const Panels wide = Panels::side_by_side(round_up(range.size(), 16), range.size());
  const int64_t chunk = lesser<int64_t>(512, kMaxBlockBytes / sizeof(Wrapping) / wide.pitch) & -16;
  auto* const widened = static_cast<Wrapping*>(scratch.member);
  for (int64_t k = depth.begin; k < depth.end; k += chunk, to += chunk / kCount * panels.pitch) {
    const Range part = depth.from(k, chunk);
    pack_member(matrix, range, part, wide, widened, scratch);
    for (int64_t line = 0; line < part.size(); ++line) offsets[line] = line * wide.pitch;
    interleave_lines<kCount, DType::i32>(own_storage(widened), offsets, part.size(), range.size(),
                                         panels, flip, to);
  }
}

// Rows of a matrix that is contiguous along K, and what their sums start at.
template <int kCount>
void pack_byte_lines(const Matrix& matrix, Range range, Range depth, Wrapping* to, int64_t pitch,
                     Wrapping* starts, int64_t* rows) {
  constexpr int kWhole = kCount * kLanes<Wrapping>;
  list_offsets(matrix.rows, range, rows);
  for (int64_t row = 0; row < range.size(); ++row, to += pitch) {
    const auto* from = reinterpret_cast<const int8_t*>(matrix.base) + rows[row] + depth.begin;
    Vec<Wrapping> total{};
    for (int64_t k = 0; k < depth.size(); k += kWhole) {
      const auto words = load_bytes<kCount>(from + k, lesser<int64_t>(kWhole, depth.size() - k));
      store(to + k / kCount, words);
      if constexpr (kCount == 4) total = multiply_integers<4>(words, splat(kUnsigned), total);
    }
    const auto cell = add_cells<Wrapping, kLanes<Wrapping>>(total);
    starts[row] = -(cell[0] + cell[1] + cell[2] + cell[3]);
  }
}

// What the sums start at, for left rows that are packed as one panel.
inline void start_sums(const Wrapping* panel, int64_t rows, int64_t words, int64_t pitch,
                       Wrapping* starts) {
  for (int64_t i = 0; i < rows; i += kLanes<Wrapping>) {
    Vec<Wrapping> total{};
    for (int64_t k = 0; k < words; ++k)
      total = multiply_integers<4>(load(panel + k * pitch + i), splat(kUnsigned), total);
    store(starts + i, -total);
  }
}

}  // namespace ckreg::cpu::inline CKREG_ISA
