// Moves across lanes: transposition and horizontal sums, at any vector width.
#pragma once

#include "ckreg/cpu/vector.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Lane i of the result is lane `kPick(i)` of a followed by b.
template <auto kPick, class V, int... kIndex>
CKREG_INLINE V shuffle(V a, V b) {
  if constexpr (sizeof...(kIndex) == sizeof(V) / sizeof(a[0]))
    return __builtin_shufflevector(a, b, kPick(kIndex)...);
  else
    return shuffle<kPick, V, kIndex..., sizeof...(kIndex)>(a, b);
}

template <int kOdd>
constexpr int every_other(int lane) {
  return 2 * lane + kOdd;
}

// Vector j then has every kCount-th element, from the jth on.
template <class T, int kCount>
CKREG_INLINE void unshuffle(Vec<T>* v) {
  CKREG_UNROLL
  for (int round = 1; round < kCount; round *= 2) {
    Vec<T> sorted[kCount];
    CKREG_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      sorted[i] = shuffle<every_other<0>>(v[2 * i], v[2 * i + 1]);
      sorted[kCount / 2 + i] = shuffle<every_other<1>>(v[2 * i], v[2 * i + 1]);
    }
    CKREG_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = sorted[i];
  }
}

// Shuffles within 16 bytes are the cheapest, so the patterns below are built around such cells.
template <class T>
inline constexpr int kCell = 16 / sizeof(T);

// Interleaves the lower or upper halves of each cell.
template <class T, int kUpper>
constexpr int zip(int lane) {
  const int within = lane % kCell<T>;
  return lane - within + within / 2 + kUpper * kCell<T> / 2 + within % 2 * kLanes<T>;
}

// The even or odd lanes of each cell of a, then those of b.
template <class T, int kOdd>
constexpr int unzip(int lane) {
  const int within = lane % kCell<T>, from = 2 * within + kOdd;
  return lane - within + from % kCell<T> + from / kCell<T> * kLanes<T>;
}

// The even or odd blocks of a and b, in turn.
template <class T, int kBlock, int kOdd>
constexpr int alternate(int lane) {
  return (lane & ~kBlock) + kOdd * kBlock + (lane & kBlock ? kLanes<T> : 0);
}

template <class T, int kBlock>
CKREG_INLINE void transpose_cells(Vec<T>* rows) {
  if constexpr (kBlock < kLanes<T>) {
    CKREG_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i & kBlock) continue;
      const Vec<T> a = rows[i], b = rows[i + kBlock];
      rows[i] = shuffle<alternate<T, kBlock, 0>>(a, b);
      rows[i + kBlock] = shuffle<alternate<T, kBlock, 1>>(a, b);
    }
    transpose_cells<T, 2 * kBlock>(rows);
  }
}

// Transposes a square of kLanes vectors: first inside each cell, then the cells.
template <class T>
CKREG_INLINE void transpose(Vec<T>* rows) {
  constexpr int kHalf = kCell<T> / 2;
  CKREG_UNROLL
  for (int round = 1; round < kCell<T>; round *= 2) {
    Vec<T> zipped[kLanes<T>];
    CKREG_UNROLL
    for (int i = 0; i < kLanes<T>; i += 2) {
      const int from = i - i % kCell<T> / 2;
      zipped[i] = shuffle<zip<T, 0>>(rows[from], rows[from + kHalf]);
      zipped[i + 1] = shuffle<zip<T, 1>>(rows[from], rows[from + kHalf]);
    }
    CKREG_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = zipped[i];
  }
  transpose_cells<T, kCell<T>>(rows);
}

template <class T, int kCount>
CKREG_INLINE Pack<T, kCell<T>> add_cells(Pack<T, kCount> v) {
  if constexpr (kCount == kCell<T>) {
    return v;
  } else {
    using Half = Pack<T, kCount / 2>;
    const char* bytes = reinterpret_cast<const char*>(&v);
    return add_cells<T, kCount / 2>(load_as<Half>(bytes) + load_as<Half>(bytes + sizeof(Half)));
  }
}

// Lane i of the result is the sum of the lanes of v[i], added in the same order for every i.
template <class T>
CKREG_INLINE Pack<T, kCell<T>> sum_lanes(const Vec<T>* v) {
  const auto pairs = [](Vec<T> a, Vec<T> b) {
    return shuffle<unzip<T, 0>>(a, b) + shuffle<unzip<T, 1>>(a, b);
  };
  if constexpr (kCell<T> == 2)
    return add_cells<T, kLanes<T>>(pairs(v[0], v[1]));
  else
    return add_cells<T, kLanes<T>>(pairs(pairs(v[0], v[1]), pairs(v[2], v[3])));
}

}  // namespace ckreg::cpu::inline CKREG_ISA
