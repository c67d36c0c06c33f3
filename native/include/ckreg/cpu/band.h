// A few rows of a packed tile's left operand, as the microkernel reads them. It broadcasts their
// words, so they need no particular layout and are often read in place.
#pragma once

#include "ckreg/cpu/bytes.h"
#include "ckreg/cpu/pack_words.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Calls `body.operator()<per_word>()` and returns true if words hold several int8.
template <class T, class Body>
CKREG_INLINE bool with_bytes([[maybe_unused]] int per_word, [[maybe_unused]] Body body) {
  if constexpr (kSame<T, Wrapping> && kMayHaveBytes)
    if (per_word == 4) return body.template operator()<4>(), true;
  if constexpr (kSame<T, Wrapping> && kHasShorts)
    if (per_word == 2) return body.template operator()<2>(), true;
  return false;
}

template <class T>
class Band {
 public:
  static constexpr int kMaxRows = 4 * kBandRows;

  // Word (i, k) is at base + offsets[i] + k * step.
  const char* base;
  int64_t offsets[kMaxRows];
  int64_t step;
  T starts[kBandRows];  // of each row's sums, with VNNI
  Watch watch;

  Band(const Tile& tile, int per_word, int64_t panels)
      : per_word_(per_word), source_(source_of(tile, panels)) {}

  // Whether neighbouring rows share cache lines, so that a band should have kPanelRows.
  bool is_across() const { return source_ == Source::panel || source_ == Source::across; }
  static constexpr int kPanelRows = kBandRows * 4 / sizeof(T);

  int64_t most_rows() const {
    return source_ == Source::panel ? kPanelRows : source_ == Source::lines ? kBandRows : kMaxRows;
  }

  void load(const Tile& tile, const Matrix& left, Range rows, Range depth, const Scratch& scratch) {
    const int64_t words = words_in(depth.size(), per_word_);
    T* const buffer = static_cast<T*>(scratch.band);
    if (source_ == Source::lines) {
      const int64_t pitch = line_pitch(kPaired ? depth.size() : words);
      if (!with_bytes<T>(per_word_, [&]<int kCount>() {
            pack_byte_lines<kCount>(left, rows, depth, buffer, pitch, starts, scratch.offsets);
          }))
        pack_word_lines(tile, tile.left, rows, depth, buffer, pitch, scratch);
      describe(buffer, rows.size(), pitch, 1);
    } else if (source_ == Source::panel) {
      constexpr Panels kPanel{kPanelRows, kPanelRows, kPanelRows};
      if (!with_bytes<T>(per_word_, [&]<int kCount>() {
            pack_byte_panels<kCount>(left, rows, depth, kPanel, 0, buffer, scratch);
            if constexpr (kCount == 4) start_sums(buffer, rows.size(), words, kPanelRows, starts);
          }))
        pack_word_panels(tile, tile.left, rows, depth, kPanel, buffer, scratch);
      describe(buffer, rows.size(), 1, kPanelRows);
    } else {
      constexpr int kElement = size_of(kWordType<T>);
      base = left.base + depth.begin * left.columns.stride[0] * kElement;
      step = left.columns.stride[0] * sizeof(T);
      if (rows != listed_) list_offsets(left.rows, listed_ = rows, offsets, kElement);
    }
    watch = {};
    if (source_ == Source::panel)
      for (int64_t k = 0; k < words; ++k) watch.see(base + k * step, rows.size());
    else
      for (int64_t i = 0; i < rows.size(); ++i) watch.see(base + offsets[i], words);
  }

 private:
  enum class Source { along, across, lines, panel };  // the first two are in place

  Source source_of(const Tile& tile, int64_t panels) const {
    const Matrix left = tile.member(tile.left);
    if (tile.left.is_blocked()) return Source::lines;
    if (kSame<T, Wrapping> && per_word_ > 1)
      return is_contiguous(left.columns) ? Source::lines : Source::panel;
    if (left.type == kWordType<T> && tile.left.members == 1 && left.columns.rank == 1) {
      const int64_t stride = magnitude(left.columns.stride[0]);
      if (kPaired ? left.columns.stride[0] == 1 && tile.depth.size() % 2 == 0 : stride <= 4)
        return Source::along;
      // Broadcasting from a new cache line at each step beats a copy that few panels would share,
      // unless the lines fall in a few sets of the cache.
      if (!kPaired && (panels <= 2 ? stride * sizeof(T) % 1024 != 0
                                   : left.rows.stride[0] == 1 && stride <= 256 && panels <= 5))
        return Source::across;
    }
    const UnitMode unit = UnitMode::of(left.columns);
    const bool along_k = unit.is_first() ? unit.extent >= 4 : left.columns.broadcast();
    return along_k || tile.rows.size() < 4 ? Source::lines : Source::panel;
  }

  void describe(const T* first, int64_t rows, int64_t row_stride, int64_t word_stride) {
    base = reinterpret_cast<const char*>(first);
    step = word_stride * sizeof(T);
    for (int64_t i = 0; i < rows; ++i) offsets[i] = i * row_stride * sizeof(T);
  }

  const int per_word_;
  const Source source_;
  Range listed_{};
};

}  // namespace ckreg::cpu::inline CKREG_ISA
