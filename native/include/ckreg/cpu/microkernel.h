// The register tile: a strip of rows times a packed panel, as a sum of outer products.
#pragma once

#include "ckreg/cpu/bytes.h"
#include "ckreg/cpu/prefetch.h"
#include "ckreg/cpu/words.h"

namespace ckreg::cpu::inline CKREG_ISA {

// The steps between requests that spread them evenly. Memory could not answer faster ones, and
// the end of a longer loop would be mispredicted.
CKREG_INLINE int64_t steps_per_request(int64_t steps, int64_t requests) {
  constexpr uint32_t kFewest = 64 / CKREG_VECTOR_BYTES, kMost = 16;
  return greater(kFewest, lesser(kMost, uint32_t(steps) / uint32_t(requests)));
}

template <class T>
struct MicroTile {
  const char* left;  // word (i, k) is at left + left_rows[i] + k * left_step
  const int64_t* left_rows;
  int64_t left_step;
  const T* panel;
  int64_t panel_pitch;
  int64_t depth;    // in words
  int64_t overlap;  // of the last vector with the one before it, in the panel and in each row

  const T* starts;   // of each row's sums, with VNNI
  const T* earlier;  // sums to add, if not null
  int64_t earlier_pitch;
  const T* bias;  // a row to add, if not null
  T* to;          // vector j of row i goes to to + to_rows[i] + to_vectors[j]
  const int64_t* to_rows;
  const int64_t* to_vectors;
  int last_lanes;  // to write, of the last vector in each row
  bool rounds;     // whether `to` is really of bfloat16, which only pairs allow

  Request *requests, *requests_end;  // the kernel advances the first
  int64_t request_spacing;           // in elements of the panel
};

template <class T, int kRows, int kVectors, int kCount, bool kExact>
void microkernel(MicroTile<T>& tile) {
  Vec<T> sums[kRows][kVectors] = {};
  const auto each = [&](auto body) __attribute__((always_inline)) {
    CKREG_UNROLL
    for (int i = 0; i < kRows; ++i) {
      CKREG_UNROLL
      for (int j = 0; j < kVectors; ++j) body(i, j);
    }
  };
  if constexpr (kCount == 4) each([&](int i, int j) { sums[i][j] = splat(tile.starts[i]); });
  int64_t rows[kRows];
  CKREG_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = tile.left_rows[i];
  const char* left = tile.left;
  const T* panel = tile.panel;
  const int64_t left_step = tile.left_step, panel_pitch = tile.panel_pitch;

  const T* const end = panel + tile.depth * panel_pitch;
  Request* request = tile.requests;
  const int64_t last_vector = (kVectors - 1) * kLanes<T> - (kVectors > 1 ? tile.overlap : 0);
  const auto column = [&](int j) { return j == kVectors - 1 ? last_vector : j * kLanes<T>; };
  do {
    const T* pause = end;
    if (request != tile.requests_end) {
      request = prefetch_piece(request);
      pause = lesser(end, panel + tile.request_spacing);
    }
    do {
      Vec<T> right[kVectors];
      CKREG_UNROLL
      for (int j = 0; j < kVectors; ++j) right[j] = load(panel + column(j));
      each([&](int i, int j) __attribute__((always_inline)) {
        const Vec<T> word = splat(load_as<T>(left + rows[i]));
        if constexpr (kSame<T, Wrapping> && kCount > 1)
          sums[i][j] = multiply_integers<kCount>(word, right[j], sums[i][j]);
        else
          sums[i][j] = multiply_words<kExact>(word, right[j], sums[i][j]);
      });
      left = in_scalar(left + left_step);
      panel = in_scalar(panel + panel_pitch);
    } while (panel != pause);
  } while (panel != end);
  tile.requests = request;

  if (const T* earlier = tile.earlier) {
    const int64_t pitch = tile.earlier_pitch;
    each([&](int i, int j) { sums[i][j] += load(earlier + i * pitch + column(j)); });
  }
  if (const T* bias = tile.bias) each([&](int i, int j) { sums[i][j] += load(bias + column(j)); });

  if constexpr (kPaired) {
    if (tile.rounds) {
      uint16_t* to[kVectors];
      CKREG_UNROLL
      for (int j = 0; j < kVectors; ++j)
        to[j] = reinterpret_cast<uint16_t*>(tile.to) + tile.to_vectors[j];
      const int last_lanes = tile.last_lanes;
      CKREG_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const int64_t row = tile.to_rows[i];
        CKREG_UNROLL
        for (int j = 0; j < kVectors - 1; ++j)
          store_sums<kExact>(to[j] + row, sums[i][j], kLanes<T>);
        store_sums<kExact>(to[kVectors - 1] + row, sums[i][kVectors - 1], last_lanes);
      }
      return;
    }
  }

  T* to[kVectors];
  CKREG_UNROLL
  for (int j = 0; j < kVectors; ++j)
    to[j] = tile.to + tile.to_vectors[j] + column(j) - j * kLanes<T>;
  const int last_lanes = tile.last_lanes;
  T* const last = to[kVectors - 1];
  const int64_t* const to_rows = tile.to_rows;
  CKREG_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = to_rows[i];
    CKREG_UNROLL
    for (int j = 0; j < kVectors - 1; ++j) store(to[j] + row, sums[i][j]);
    if (last_lanes == kLanes<T>)
      store(last + row, sums[i][kVectors - 1]);
    else if constexpr (kMaskedStores)
      store_first(last + row, sums[i][kVectors - 1], last_lanes * sizeof(T));
  }
  if (!kMaskedStores && last_lanes < kLanes<T>) {
    Vec<T> ragged[kRows];
    CKREG_UNROLL
    for (int i = 0; i < kRows; ++i) ragged[i] = sums[i][kVectors - 1];
#pragma GCC unroll 1
    for (int i = 0; i < kRows; ++i)
      store_first(last + to_rows[i], ragged[i], last_lanes * sizeof(T));
  }
}

// The kernels for a register tile and for each smaller one, which the edges need.
template <class T>
struct Microkernels {
  static constexpr int kMaxVectors = 4;
  int rows, vectors, per_word;
  void (*by_size[kMaxStripRows][kMaxVectors][2])(MicroTile<T>&) = {};  // the second is exact

  template <int kRows, int kVectors, int kCount>
  static constexpr Microkernels up_to() {
    static_assert(kRows <= kMaxStripRows && kVectors <= kMaxVectors && kBandRows % kRows == 0);
    Microkernels kernels{kRows, kVectors, kCount};
    kernels.template fill<kRows * kVectors - 1, kVectors, kCount>();
    return kernels;
  }

  template <int kIndex, int kVectors, int kCount>
  constexpr void fill() {
    constexpr int kRow = kIndex / kVectors, kVector = kIndex % kVectors;
    by_size[kRow][kVector][0] = microkernel<T, kRow + 1, kVector + 1, kCount, false>;
    by_size[kRow][kVector][1] = microkernel<T, kRow + 1, kVector + 1, kCount, kPaired>;
    if constexpr (kIndex > 0) fill<kIndex - 1, kVectors, kCount>();
  }
};

}  // namespace ckreg::cpu::inline CKREG_ISA
