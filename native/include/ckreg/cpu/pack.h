// Loads a block of an operand into scratch memory as T, combining its members on the way.
#pragma once

#include "ckreg/cpu/elementwise.h"
#include "ckreg/cpu/formats.h"
#include "ckreg/cpu/lines.h"
#include "ckreg/cpu/shuffle.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Element (i, k) is at i / width * panel_stride + k * pitch + i % width.
struct Panels {
  int64_t width, panel_stride, pitch;

  // Each panel is contiguous, which suits the microkernel best.
  static CKREG_INLINE Panels separate(int64_t width, int64_t depth) {
    return {width, width * depth, width};
  }
  // One plain matrix. An odd number of cache lines in a row spreads a panel over the cache's sets.
  static CKREG_INLINE Panels side_by_side(int64_t width, int64_t count) {
    return {width, width, round_up(round_up(count, width), 16) | 16};
  }
  CKREG_INLINE bool is_plain() const { return panel_stride == width; }
};

// Whether a matrix is contiguous only along a mode of its rows other than the fastest.
CKREG_INLINE bool runs_across_panels(const Matrix& matrix, int64_t count) {
  const UnitMode unit = UnitMode::of(matrix.rows);
  return unit.period > 1 && unit.within(count) >= kShortestRun &&
         !UnitMode::of(matrix.columns).extent;
}

// Reads `length` neighbours at each of kLanes offsets. Vector j of the result holds the jth of
// each.
template <class T, DType kType>
CKREG_INLINE void load_transposed(const Storage<kType>* base, const int64_t* offsets, int length,
                                  Vec<T>* square) {
  CKREG_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) square[i] = load_widened<T, kType>(base + offsets[i], length);
  transpose<T>(square);
}

// Transposes a square that has `lanes` real offsets and `length` elements at each. The other
// offsets must be readable too.
template <class T, DType kType>
__attribute__((noinline)) void transpose_edge(const Storage<kType>* base, const int64_t* offsets,
                                              int lanes, int length, T* to, int64_t pitch) {
  Vec<T> square[kLanes<T>];
  load_transposed<T, kType>(base, offsets, length, square);
  for (int j = 0; j < length; ++j) {
    if (lanes == kLanes<T>)
      store(to + j * pitch, square[j]);
    else
      store_first(to + j * pitch, square[j], lanes * sizeof(T));
  }
}

template <class T, DType kType>
CKREG_INLINE void transpose_square(const Storage<kType>* base, const int64_t* offsets, int lanes,
                                   int length, T* to, int64_t pitch) {
  if (lanes < kLanes<T> || length < kLanes<T>)
    return transpose_edge<T, kType>(base, offsets, lanes, length, to, pitch);
  Vec<T> square[kLanes<T>];
  load_transposed<T, kType>(base, offsets, kLanes<T>, square);
  CKREG_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) store(to + j * pitch, square[j]);
}

// For a matrix that is contiguous along one of the modes of K.
template <class T, DType kType>
void pack_along_depth(const Matrix& matrix, const int64_t* rows, int64_t count, Range depth,
                      const Panels& panels, T* to) {
  // K is cut once into stretches that are contiguous in memory.
  struct Run {
    int64_t offset;
    int32_t k, length;
  } runs[kMaxPackedDepth];
  const UnitMode unit = UnitMode::of(matrix.columns);
  int run_count = 0;
  for_each_unit_run(matrix.columns, depth, [&](int64_t k, int64_t offset, int64_t length) {
    runs[run_count++] = {offset, int32_t(k), int32_t(length)};
  });

  const auto* base = reinterpret_cast<const Storage<kType>*>(matrix.base);
  const int64_t step = unit.period * panels.pitch;
  for (int64_t first = 0; first < count; first += panels.width, to += panels.panel_stride) {
    for (int64_t i = 0; i < lesser(panels.width, count - first); i += kLanes<T>) {
      for (int r = 0; r < run_count; ++r) {
        const Run run = runs[r];
        T* target = to + run.k * panels.pitch + i;
        for (int j = 0; j < run.length; j += kLanes<T>) {
          // A ragged last square overlaps the one before it.
          const int at = greater(0, lesser(j, run.length - kLanes<T>));
          transpose_square<T, kType>(base + run.offset + at, rows + first + i, kLanes<T>,
                                     run.length, target + at * step, step);
        }
      }
    }
  }
}

// For a matrix that runs across panels. They must be side by side.
template <class T, DType kType>
void pack_across_panels(const Matrix& matrix, Range range, const int64_t* rows,
                        const int64_t* columns, int64_t depth, int64_t pitch, T* to) {
  const auto* base = reinterpret_cast<const Storage<kType>*>(matrix.base);
  const UnitMode unit = UnitMode::of(matrix.rows);
  const int64_t count = range.size(), period = unit.period;
  if (count % kLanes<T>) clear<T>({to + count / kLanes<T> * kLanes<T>, depth, kLanes<T>, pitch});
  for (int64_t start = 0, width; start < lesser(period, count); start += width) {
    width =
        lesser<int64_t>(kLanes<T>, lesser(period - start, period - (range.begin + start) % period));
    for (int64_t i = start; i < count;) {
      const int lanes = lesser(width, count - i);
      const int length = lesser<int64_t>(
          kLanes<T>, lesser(left_in_mode(unit, range.begin + i), (count - i - lanes) / period + 1));
      int64_t offsets[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane)
        offsets[lane] = rows[i + lesser(lane, lanes - 1)];
      for (int64_t k = 0; k < depth; ++k)
        transpose_square<T, kType>(base + columns[k], offsets, lanes, length, to + k * pitch + i,
                                   period);
      i += length * period;
    }
  }
}

// For a matrix with no run that is worth a vector.
template <class T, DType kType>
void pack_one_by_one(const Matrix& matrix, const int64_t* rows, int64_t count,
                     const int64_t* columns, int64_t depth, const Panels& panels, T* to) {
  const auto* base = reinterpret_cast<const Storage<kType>*>(matrix.base);
  const int64_t pitch = panels.pitch;
  constexpr int64_t kChunk = 16;  // of K, whose cache lines the next rows may share
  for (int64_t start = 0; start < depth; start += kChunk) {
    T* panel = to;
    for (int64_t first = 0; first < count; first += panels.width, panel += panels.panel_stride) {
      for (int64_t i = 0; i < lesser(panels.width, count - first); i += kLanes<T>) {
        for (int64_t k = start; k < lesser(start + kChunk, depth); ++k) {
          const Storage<kType>* const from = base + columns[k];
          Storage<kType> elements[kLanes<T>];
          CKREG_UNROLL
          for (int j = 0; j < kLanes<T>; ++j) elements[j] = from[rows[first + i + j]];
          store(panel + k * pitch + i, load_widened<T, kType>(elements));
        }
      }
    }
  }
}

// Vectors run along the matrix's rows. The last is padded with values that are never used.
template <class T>
void pack_member(const Matrix& matrix, Range range, Range depth, const Panels& panels, T* to,
                 const Scratch& scratch) {
  const int64_t count = range.size();
  int64_t* rows = scratch.offsets;
  int64_t* columns = scratch.offsets + kMaxColumns + kLanes<T>;
  const int64_t stride = matrix.rows.stride[0];
  const bool in_lines = stride == 0 || (stride == 1 && matrix.rows.extent[0] >= kShortestRun);
  if (!in_lines && is_operand_type<T>(matrix.type)) {
    list_padded_offsets<T>(matrix.rows, range, rows);
    return with_dtype(matrix.type, [&]<DType kType>() {
      if constexpr (is_operand_type<T>(kType)) {
        if (UnitMode::of(matrix.columns).within(depth.size()) >= kShortestRun)
          return pack_along_depth<T, kType>(matrix, rows, count, depth, panels, to);
        list_offsets(matrix.columns, depth, columns);
        if (panels.is_plain() && runs_across_panels(matrix, count))
          return pack_across_panels<T, kType>(matrix, range, rows, columns, depth.size(),
                                              panels.pitch, to);
        pack_one_by_one<T, kType>(matrix, rows, count, columns, depth.size(), panels, to);
      }
    });
  }

  list_offsets(matrix.columns, depth, columns);
  // A few lines at a time across all panels, so that memory is read as a few long streams.
  constexpr int64_t kStreams = 16;
  const Matrix lines = matrix.transposed();
  for (int64_t k = 0; k < depth.size(); k += kStreams) {
    T* panel = to + k * panels.pitch;
    for (int64_t i = range.begin; i < range.end; i += panels.width, panel += panels.panel_stride)
      load_lines<T>(
          {lines, columns + k, lesser(kStreams, depth.size() - k), range.from(i, panels.width)},
          panel, panels.pitch);
  }
}

template <class T>
void pack_panels(const Tile& tile, const Operand& operand, Range range, Range depth,
                 const Panels& panels, T* to, const Scratch& scratch) {
  pack_member(tile.member(operand), range, depth, panels, to, scratch);
  T* member = static_cast<T*>(scratch.member);
  for (int i = 1; i < operand.members; ++i) {
    pack_member(tile.member(operand, i), range, depth, panels, member, scratch);
    for (int64_t first = 0, at = 0; first < range.size();
         first += panels.width, at += panels.panel_stride)
      apply_step<T>(
          operand.steps[i - 1],
          {to + at, depth.size(), lesser(panels.width, range.size() - first), panels.pitch},
          member + at, panels.pitch);
  }
}

// As words, for an operand in blocks.
inline void dequantize_panels(const Quantized& operand, Range range, Range depth,
                              const Panels& panels, float* to) {
  for (int64_t first = range.begin; first < range.end;
       first += panels.width, to += panels.panel_stride) {
    for (int64_t i = 0; i < lesser(panels.width, range.end - first); i += kLanes<float>) {
      int64_t rows[kLanes<float>];
      list_rows(range, first + i, rows);
      with_float_code(operand.code, [&]<Code kCode>() {
        dequantize_columns<kCode>(operand, rows, depth, to + i, panels.pitch);
      });
    }
  }
}

// Vectors run along K. The last is padded with zeros.
template <class T>
void pack_lines(const Tile& tile, const Operand& operand, Range range, Range depth, T* to,
                int64_t pitch, const Scratch& scratch) {
  if constexpr (kSame<T, float>)
    if (operand.is_blocked())
      return dequantize_lines({tile, operand, tile.batch}, range, depth, to, pitch);
  T* member = static_cast<T*>(scratch.member);
  for (int i = 0; i < operand.members; ++i) {
    const Matrix matrix = tile.member(operand, i);
    const bool one_row = i > 0 && matrix.rows.broadcast();
    list_offsets(matrix.rows, range, scratch.offsets);
    load_lines<T>({matrix, scratch.offsets, one_row ? 1 : range.size(), depth}, i ? member : to,
                  pitch);
    if (i)
      apply_step<T>(operand.steps[i - 1], {to, range.size(), depth.size(), pitch}, member,
                    one_row ? 0 : pitch);
  }
  if (operand.members > 1)  // an infinite factor turns the padding to NaN
    for (int64_t row = 0; row < range.size(); ++row)
      for (int64_t k = depth.size(); k % kLanes<T>; ++k) to[row * pitch + k] = 0;
}

}  // namespace ckreg::cpu::inline CKREG_ISA
