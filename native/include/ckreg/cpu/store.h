// Writes finished sums to E, in vectors along whichever axis it is contiguous in.
#pragma once

#include "ckreg/cpu/pack.h"

namespace ckreg::cpu::inline CKREG_ISA {

template <class T>
CKREG_INLINE bool stores_transposed(const Matrix& e) {
  return e.columns.stride[0] != 1 && e.rows.stride[0] == 1 && e.rows.extent[0] >= kShortestRun;
}

// At most kBandRows rows.
template <class T>
void store_block(const Matrix& e, Range rows, Range columns, const T* sums, int64_t pitch) {
  int64_t offsets[kBandRows];
  if (!stores_transposed<T>(e) || rows.size() < kShortestRun) {
    list_offsets(e.rows, rows, offsets);
    return store_lines<T>({e, offsets, rows.size(), columns}, sums, pitch);
  }
  int64_t lines[kBandRows];
  for (int64_t i = 0; i < kBandRows; ++i) lines[i] = lesser(i, rows.size() - 1) * pitch;
  alignas(kCacheLine) T turned[kBandRows * kBandRows];
  for (int64_t first = 0; first < columns.size(); first += kBandRows) {
    const Range part = columns.from(columns.begin + first, kBandRows);
    for (int64_t j = 0; j < part.size(); j += kLanes<T>)
      for (int64_t i = 0; i < rows.size(); i += kLanes<T>)
        transpose_square<T, kOwnType<T>>(own_storage(sums + first + j), lines + i, kLanes<T>,
                                         kLanes<T>, turned + j * kBandRows + i, kBandRows);
    list_offsets(e.columns, part, offsets);
    store_lines<T>({e.transposed(), offsets, part.size(), rows}, turned, kBandRows);
  }
}

// For a tile that has kept the sums of all its batches, since E is contiguous along those.
template <class T>
void store_across_batches(const Tile& tile, const T* sums) {
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, sums += tile.pitch())
    store_block(tile.row_of_batches(row), tile.batch_range(), tile.columns, sums,
                tile.batch_pitch());
}

}  // namespace ckreg::cpu::inline CKREG_ISA
