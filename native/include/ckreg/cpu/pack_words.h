// Packs an operand as words. Where a word is one element, that is what pack.h does already.
#pragma once

#include "ckreg/cpu/pack.h"
#include "ckreg/cpu/words.h"

namespace ckreg::cpu::inline CKREG_ISA {

#if CKREG_PAIRED

constexpr int bytes_of_lanes(int vector, int element) {
  return element / 2 * 4 + 2 * vector + element % 2;
}

// For a matrix that is contiguous along K. Its bytes are transposed four at a time, as they are.
template <DType kType>
void pair_along_depth(const Matrix& matrix, Range range, Range depth, const Panels& panels,
                      float* to, int64_t* rows) {
  using Loaded = Words<float, kType>;
  constexpr int kSide = kLanes<float>;
  const auto* base = reinterpret_cast<const Storage<kType>*>(matrix.base) + depth.begin;
  const int64_t count = range.size(), pitch = panels.pitch;
  list_padded_offsets<float>(matrix.rows, range, rows);
  for (int64_t first = 0; first < count; first += panels.width, to += panels.panel_stride) {
    for (int64_t i = 0; i < lesser(panels.width, count - first); i += kSide) {
      const auto square = [&](int64_t k, int length) __attribute__((always_inline)) {
        const int bytes = length * sizeof(*base);
        Vec<float> raw[kSide];
        CKREG_UNROLL
        for (int j = 0; j < kSide; ++j) {
          const auto* from = base + rows[first + i + j] + k;
          raw[j] = length == Loaded::kElements ? load_as<Vec<float>>(from)
                                               : load_first<Vec<float>>(from, bytes);
        }
        transpose<float>(raw);
        float* target = to + k / 2 * pitch + i;
        CKREG_UNROLL
        for (int j = 0; j < kSide; ++j) {
          if (4 * j >= bytes) break;
          if constexpr (kType == DType::i8) {
            const Loaded words = pair_bytes<bytes_of_lanes>(raw[j]);
            store(target + 2 * j * pitch, words.vectors[0]);
            if (4 * j + 2 < bytes) store(target + (2 * j + 1) * pitch, words.vectors[1]);
          } else {
            store(target + j * pitch, raw[j]);
          }
        }
      };
      int64_t k = 0;
      for (; k + Loaded::kElements <= depth.size(); k += Loaded::kElements)
        square(k, Loaded::kElements);
      if (k < depth.size()) square(k, (depth.size() - k) % Loaded::kElements);
    }
  }
}

// For a matrix that is contiguous along its rows.
template <DType kType>
void pair_along_rows(const Matrix& matrix, Range range, Range depth, const Panels& panels,
                     float* to, int64_t* columns) {
  const auto* base = reinterpret_cast<const Storage<kType>*>(matrix.base) + range.begin;
  const int64_t count = range.size(), width = panels.width, panel_stride = panels.panel_stride;
  list_offsets(matrix.columns, depth, columns);
  for (int64_t k = 0; k < depth.size(); k += 2, to += panels.pitch) {
    const bool has_second = k + 1 < depth.size();
    const auto *even = base + columns[k], *odd = base + columns[k + has_second];
    float* panel = to;
    for (int64_t first = 0; first < count; first += width, panel += panel_stride) {
      for (int64_t i = first; i < lesser(first + width, count); i += kLanes<float>) {
        const int lanes = lesser<int64_t>(kLanes<float>, count - i);
        store(
            panel + i - first,
            pair_unrounded(load_widened<float, kType>(even + i, lanes),
                           has_second ? load_widened<float, kType>(odd + i, lanes) : Vec<float>{}));
      }
    }
  }
}

// Word k of a row is where pack_panels puts element k. There must be room for the elements.
inline void pack_word_panels(const Tile& tile, const Operand& operand, Range range, Range depth,
                             const Panels& panels, float* to, const Scratch& scratch) {
  const Matrix matrix = tile.member(operand);
  if (operand.members == 1 && loads_as_words<float>(matrix.type) &&
      (is_contiguous(matrix.columns) || is_contiguous(matrix.rows))) {
    return with_dtype(matrix.type, [&]<DType kType>() {
      if constexpr (loads_as_words<float>(kType))
        (is_contiguous(matrix.columns)
             ? pair_along_depth<kType>
             : pair_along_rows<kType>)(matrix, range, depth, panels, to, scratch.offsets);
    });
  }
  pack_panels(tile, operand, range, depth, panels, to, scratch);
  for (int64_t first = 0; first < range.size(); first += panels.width, to += panels.panel_stride) {
    for (int64_t k = 0; k < depth.size(); k += 2) {
      const float* even = to + k * panels.pitch;
      for (int64_t i = 0; i < lesser(panels.width, range.size() - first); i += kLanes<float>)
        store(to + k / 2 * panels.pitch + i,
              pair_across(load(even + i),
                          k + 1 < depth.size() ? load(even + panels.pitch + i) : Vec<float>{}));
    }
  }
}

// Each line is padded with zeros to the longest load of words.
inline void pack_word_lines(const Tile& tile, const Operand& operand, Range range, Range depth,
                            float* to, int64_t pitch, const Scratch& scratch) {
  pack_lines(tile, operand, range, depth, to, pitch, scratch);
  const int64_t size = depth.size(), padded = round_up(size, Words<float, DType::i8>::kElements);
  for (int64_t row = 0; row < range.size(); ++row, to += pitch) {
    const auto at = [&](int64_t k) { return k < size ? load(to + k) : Vec<float>{}; };
    for (int64_t k = 0; k < padded; k += 2 * kLanes<float>)
      store(to + k / 2, pair_along(at(k), at(k + kLanes<float>)));
  }
}

#else

CKREG_INLINE void pack_word_panels(const auto&... arguments) { pack_panels(arguments...); }
CKREG_INLINE void pack_word_lines(const auto&... arguments) { pack_lines(arguments...); }

#endif

}  // namespace ckreg::cpu::inline CKREG_ISA
