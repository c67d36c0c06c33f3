// Blocks of an axis with any modes, and moves through tables of their elements' offsets.
#pragma once

#include <algorithm>
#include <cstring>

#include "ckreg/cpu/tile.h"

namespace ckreg::cpu::complex {

inline constexpr int64_t kMostOffsets = 512;

// An axis in blocks whose elements all lie alike about their start: whole modes, and a piece of the
// next.
class Blocks {
 public:
  Blocks(const Modes& modes, int64_t most, int64_t granule = 1) {
    int mode = 0;
    for (; mode < modes.rank - 1 && inner_ * modes.extent[mode] <= most; ++mode)
      inner_ *= modes.extent[mode];
    extent_ = modes.extent[mode];
    if (!inner_ || !extent_) return;
    const int64_t widest = greater<int64_t>(most / inner_, 1);
    piece_ = ceil_div(extent_, ceil_div(extent_, widest));
    if (inner_ == 1) piece_ = std::min({round_up(piece_, granule), widest, extent_});
    count = pieces_ = ceil_div(extent_, piece_);
    while (++mode < modes.rank) count *= modes.extent[mode];
  }

  Range operator[](int64_t block) const {
    const int64_t first = take_coordinate(block, pieces_) * piece_;
    const int64_t begin = (block * extent_ + first) * inner_;
    return {begin, begin + lesser(piece_, extent_ - first) * inner_};
  }

  int64_t length() const { return count ? piece_ * inner_ : 0; }

  int64_t count = 0;

 private:
  int64_t inner_ = 1, extent_, piece_ = 1, pieces_ = 1;
};

// Where one tensor has the elements of a block, from the block's start.
struct Offsets {
  int64_t at[kMostOffsets];
  bool dense;
  int64_t run;  // the elements of its first mode

  void fill(const Modes& modes, int64_t length) {
    at[0] = 0;
    dense = true;
    run = lesser(modes.extent[0], length);
    for (int64_t mode = 0, filled = 1; filled < length; ++mode) {
      const int64_t end = lesser(filled * modes.extent[mode], length);
      for (int64_t i = filled; i < end; ++i) at[i] = at[i - filled] + modes.stride[mode];
      dense &= end == filled || modes.stride[mode] == filled;
      filled = end;
    }
  }

  int64_t step() const { return magnitude(at[1]); }
};

// Moves `lines` of `count` elements between a tensor and a packed buffer, along whichever of the
// two is nearer in the tensor's memory.
template <bool kStores, class Element>
void move(Element* tensor, const int64_t* line_at, int64_t lines, bool lines_nearer,
          const int64_t* at, int64_t count, bool dense, Element* buffer, int64_t pitch) {
  const auto one = [](Element& in_tensor, Element& in_buffer) {
    std::memcpy(kStores ? &in_tensor : &in_buffer, kStores ? &in_buffer : &in_tensor,
                sizeof(Element));
  };
  if (lines_nearer) {
    for (int64_t i = 0; i < count; ++i) {
      Element* const start = tensor + at[i];
#pragma GCC unroll 4
      for (int64_t line = 0; line < lines; ++line)
        one(start[line_at[line]], buffer[line * pitch + i]);
    }
    return;
  }
  constexpr int64_t kPiece = 32 / sizeof(Element);
  for (int64_t line = 0; line < lines; ++line, buffer += pitch) {
    Element* const start = tensor + line_at[line];
    int64_t i = 0;
    for (Element* const run = start + at[0]; dense && i + kPiece <= count; i += kPiece)
      std::memcpy(kStores ? run + i : buffer + i, kStores ? buffer + i : run + i, 32);
#pragma GCC unroll 4
    for (; i < count; ++i) one(start[at[i]], buffer[i]);
  }
}

// Asks L2 for a box of two axes, one element in each line along whichever is dense.
template <class Element>
CKREG_INLINE void prefetch(const Element* tensor, const Offsets& x, Range xs, const Offsets& y,
                           Range ys) {
  constexpr int64_t kInLine = kCacheLine / sizeof(Element);
  const int64_t x_skip = x.dense && !y.dense ? kInLine : 1, y_skip = y.dense ? kInLine : 1;
  for (int64_t i = xs.end - 1; i >= xs.begin; i -= x_skip)
    for (int64_t j = ys.begin; j < ys.end; j += y_skip)
      __builtin_prefetch(tensor + x.at[i] + y.at[j], 0, 2);
}

}  // namespace ckreg::cpu::complex
