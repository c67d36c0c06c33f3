// The core for few rows. Packing the right operand would cost as much as using it, so it is read
// once, where it lies and in the order it is stored, while the few left rows wait in the cache.
#pragma once

#include "ckreg/cpu/epilogue.h"
#include "ckreg/cpu/pack_words.h"
#include "ckreg/cpu/prefetch.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Left rows that share one pass over the right operand. Watching pairs takes registers, and so does
// converting int8 to them.
inline constexpr int kDotRows = kPaired ? 5 : CKREG_VECTOR_BYTES == 64 ? 6 : 3;
inline constexpr int kConvertingRows = kPaired ? 4 : kDotRows;
inline constexpr int kDotColumns = 4;
inline constexpr int kLeadBytes = 8192;  // over all streams, which covers the latency of memory
inline constexpr int kScaledRows = 3, kScaledLines = 8;

// In words. A group of right lines this long stays in the L1 cache from one pass to the next.
template <class T>
inline constexpr int64_t kDotDepth = 4096 / sizeof(T);
template <class T>
inline constexpr int64_t kKeptPitch = line_pitch(kDotDepth<T> * kPerWord);

template <class T>
struct Pass {
  const T* left;  // lines along K, padded with zeros
  int64_t left_pitch;
  const char* right;
  const int64_t* right_lines;  // offsets
  int64_t depth;
  T* sums;  // added to
  int64_t sums_pitch;
  Watch* watch;
  int64_t sums_step = 1;  // between the dot products with neighbouring lines of a group
};

// Memory that will be read next, to be requested at an even rate.
struct Ahead {
  uintptr_t address;
  int64_t step;   // in 65536ths of a byte, for each left element that is multiplied
  int64_t apart;  // of the kDotColumns streams that take the requests in turn, or zero for one
};

// Whether so many rows leave memory the limit, and not the converting of the right operand.
CKREG_INLINE constexpr bool waits_for_memory(int64_t rows, int element_bytes) {
  return element_bytes >= 4 ||
         (rows <= (kDotRows + 1) / 2 && element_bytes * CKREG_VECTOR_BYTES >= 64);
}

// kRows by kDotColumns dot products. With kKeep, the converted right lines are left in `kept`.
template <class T, bool kExact, DType kType, int kRows, bool kKeep>
void dot_products(const Pass<T>& pass, Ahead& ahead, T* kept) {
  using Loaded = Words<T, kType>;
  Vec<T> sums[kRows][kDotColumns] = {};
  const Storage<kType>* right[kDotColumns];
  CKREG_UNROLL
  for (int j = 0; j < kDotColumns; ++j)
    right[j] = reinterpret_cast<const Storage<kType>*>(pass.right) + pass.right_lines[j];
  Watch watch = *pass.watch;
  const T* const left = pass.left;
  const int64_t left_pitch = pass.left_pitch, depth = pass.depth;

  const auto step = [&](uint64_t k, int count) __attribute__((always_inline)) {
    const uint64_t word = k / kPerWord;
    Vec<T> factors[kRows];
    CKREG_UNROLL
    for (int i = 0; i < kRows; ++i) factors[i] = in_register(load(left + i * left_pitch + word));
    CKREG_UNROLL
    for (int j = 0; j < kDotColumns; ++j) {
      const Loaded words = load_words<T, kType>(right[j] + k, count);
      CKREG_UNROLL
      for (int v = 0; v < Loaded::kVectors; ++v) {
        const Vec<T> line = in_register(words.vectors[v]);
        const uint64_t at = word + v * kLanes<T>;
        if constexpr (!kExact && kType == DType::bf16) watch.see(line);
        if constexpr (kKeep) store(kept + j * kKeptPitch<T> + at, line);
        CKREG_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i][j] = multiply_words<kExact>(v ? load(left + i * left_pitch + at) : factors[i],
                                              line, sums[i][j]);
      }
    }
  };

  constexpr int kRequests = ceil_div(kDotColumns * Loaded::kElements * size_of(kType), kCacheLine);
  const int64_t advance = (ahead.step * kRows * Loaded::kElements >> 16) + 1;
  const uintptr_t apart = ahead.apart, between = apart ? apart : advance / kRequests;
  uintptr_t address = ahead.address, stream = 0;
  int64_t k = 0;
  for (; k + Loaded::kElements <= depth; k += Loaded::kElements, address += advance) {
    CKREG_UNROLL
    for (int i = 0; i < kRequests; ++i) prefetch_stream(address + stream + i * between);
    if constexpr (kRequests == 2)
      stream ^= 2 * apart;
    else if constexpr (kRequests == 1 && waits_for_memory(kRows, size_of(kType)))
      stream = stream == 3 * apart ? 0 : stream + apart;
    step(k, Loaded::kElements);
  }
  if (k < depth) step(k, depth % Loaded::kElements);
  *pass.watch = watch;
  ahead.address += ahead.step * kRows * depth >> 16;

  CKREG_UNROLL
  for (int i = 0; i < kRows; ++i) {
    CKREG_UNROLL
    for (int j = 0; j < kDotColumns; j += kCell<T>) {
      T* const to = pass.sums + i * pass.sums_pitch + j * pass.sums_step;
      const auto totals = sum_lanes<T>(&sums[i][j]);
      if (pass.sums_step == 1)
        store(to, load_as<Pack<T, kCell<T>>>(to) + totals);
      else
        for (int lane = 0; lane < kCell<T>; ++lane) to[lane * pass.sums_step] += totals[lane];
    }
  }
}

template <class T, bool kExact, DType kType, int kRows>
CKREG_INLINE void dot_rows(int64_t rows, const Pass<T>& pass, Ahead& ahead) {
  if (rows == kRows) return dot_products<T, kExact, kType, kRows, false>(pass, ahead, nullptr);
  if constexpr (kRows > 1) dot_rows<T, kExact, kType, kRows - 1>(rows, pass, ahead);
}

// All left rows times one group of right lines. Only the first pass converts them.
template <class T, bool kExact, DType kType>
void dot_group(int64_t rows, Pass<T> pass, Ahead& ahead, T* kept) {
  const auto advance = [&](int64_t count) {
    rows -= count;
    pass.left += count * pass.left_pitch;
    pass.sums += count * pass.sums_pitch;
  };
  if constexpr (kType == kWordType<T>) {
    while (rows) {
      const int64_t count = rows > 2 * kDotRows ? kDotRows : rows > kDotRows ? rows / 2 : rows;
      dot_rows<T, kExact, kType, kDotRows>(count, pass, ahead);
      advance(count);
    }
  } else {
    if (rows <= kConvertingRows)
      return dot_rows<T, kExact, kType, kConvertingRows>(rows, pass, ahead);
    dot_products<T, kExact, kType, kConvertingRows, true>(pass, ahead, kept);
    advance(kConvertingRows);
    int64_t lines[kDotColumns];
    for (int j = 0; j < kDotColumns; ++j) lines[j] = j * kKeptPitch<T> * kPerWord;
    pass.right = reinterpret_cast<char*>(kept);
    pass.right_lines = lines;
    dot_group<T, kExact, kWordType<T>>(rows, pass, ahead, kept);
  }
}

template <class T, bool kExact>
void stream_dot_products(const Tile& tile, Range depth, Pass<T> pass, const Scratch& scratch) {
  const Matrix right = tile.member(tile.right);
  const bool in_place =
      tile.right.members == 1 && is_contiguous(right.columns) && loads_as_words<T>(right.type);
  const int64_t rows = tile.rows.size(), element = size_of(right.type);
  const int64_t chunks = ceil_div(depth.size(), kDotDepth<T> * kPerWord);
  const int64_t chunk = round_up(ceil_div(depth.size(), chunks), 64);
  T* const kept = static_cast<T*>(scratch.band);

  // When lines follow one another in memory, later groups are requested during this one. Memory
  // gives most to a few long streams, so a group then has one line from each quarter of the tile.
  const int64_t line_bytes = right.rows.stride[0] * element, bytes = depth.size() * element;
  const int64_t groups = ceil_div(tile.columns.size(), kDotColumns);
  const bool close = line_bytes > 0 && line_bytes <= 2 * bytes;
  const bool spread = close && in_place && right.rows.rank == 1 && depth.size() >= 8 * kLanes<T> &&
                      waits_for_memory(rows, element);
  const bool followed = rows <= kDotRows && element > 1 && hardware_follows(line_bytes);
  const bool dense = spread || (close && !followed);
  const int64_t line_step = spread ? groups : 1, group_step = spread ? 1 : kDotColumns;
  const int64_t ahead_step = dense ? (group_step * line_bytes << 16) / (rows * depth.size()) : 0;
  // The first of several passes reads a chunk faster than it is requested.
  const int64_t distance =
      !spread ? dense * (kDotColumns * line_bytes + kLeadBytes)
              : kLeadBytes / kDotColumns + (rows > kConvertingRows) * chunk * element;

  const T* const left = pass.left;
  int64_t lines[kDotColumns];
  pass.right_lines = lines;
  pass.sums_step = line_step;
  for (int64_t index = 0; index < groups; ++index) {
    const int64_t column = tile.columns.begin + index * group_step;
    const Range group = tile.columns.from(column, kDotColumns);
    for (int j = 0; j < kDotColumns; ++j) {
      // The last line fills the group.
      const int64_t line = lesser(j * line_step, tile.columns.end - 1 - column);
      lines[j] = in_place ? right.rows.offset(column + line) : line * kKeptPitch<T> * kPerWord;
    }
    const int64_t start = right.rows.offset(column) + right.columns.offset(depth.begin);
    Ahead ahead{uintptr_t(right.base) + start * element + distance, ahead_step,
                spread * line_step * line_bytes};
    for (int64_t k = depth.begin; k < depth.end; k += chunk) {
      const Range part = depth.from(k, chunk);
      pass.left = left + (k - depth.begin) / kPerWord;
      pass.depth = part.size();
      pass.right = in_place ? right.base + k * element : reinterpret_cast<char*>(kept);
      if (!in_place) pack_word_lines(tile, tile.right, group, part, kept, kKeptPitch<T>, scratch);
      with_dtype(in_place ? right.type : kWordType<T>, [&]<DType kType>() {
        if constexpr (loads_as_words<T>(kType))
          dot_group<T, kExact, kType>(rows, pass, ahead, kept);
      });
    }
    pass.sums += group_step;
  }
}

// Adds up to kScaledLines right lines, each times an element of a left row, to kRows rows of sums.
template <class T, DType kType, int kRows>
void scaled_vectors(const Pass<T>& pass, int64_t columns, int64_t ahead) {
  const auto* const right = reinterpret_cast<const Storage<kType>*>(pass.right);
  const auto block = [&]<int kVectors>(int64_t column, int lanes) __attribute__((always_inline)) {
    Vec<T> sums[kRows][kVectors];
    T* const to = pass.sums + column;
    const int64_t pitch = pass.sums_pitch;
    CKREG_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = load(to + i / kVectors * pitch + i % kVectors * kLanes<T>);
    for (int64_t k = 0; k < pass.depth; ++k) {
      const Storage<kType>* from = right + pass.right_lines[k] + column;
      CKREG_UNROLL
      for (int at = 0; at < int(kVectors * sizeof(Stored<T, kType>)); at += kCacheLine)
        prefetch(uintptr_t(from) + ahead + at);
      CKREG_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Vec<T> line = load_widened<T, kType>(from + j * kLanes<T>, lanes);
        CKREG_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i][j] = multiply_add(splat(pass.left[i * pass.left_pitch + k]), line, sums[i][j]);
      }
    }
    CKREG_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      store(to + i / kVectors * pitch + i % kVectors * kLanes<T>, sums[i / kVectors][i % kVectors]);
  };
  int64_t column = 0;
  for (; column + 4 * kLanes<T> <= columns; column += 4 * kLanes<T>)
    block.template operator()<4>(column, kLanes<T>);
  for (; column < columns; column += kLanes<T>)
    block.template operator()<1>(column, lesser<int64_t>(kLanes<T>, columns - column));
}

template <class T>
void stream_scaled_vectors(const Tile& tile, Range depth, const Pass<T>& all,
                           const Scratch& scratch) {
  const Matrix right = tile.member(tile.right);
  const bool in_place =
      tile.right.members == 1 && is_contiguous(right.rows) && is_operand_type<T>(right.type);
  const int64_t columns = tile.columns.size(), element = size_of(right.type), pitch = tile.pitch();
  T* const combined = static_cast<T*>(scratch.band);
  int64_t lines[kScaledLines];
  for (int64_t k = depth.begin; k < depth.end; k += kScaledLines) {
    const Range part = depth.from(k, kScaledLines);
    Pass<T> pass = all;
    pass.left += k - depth.begin;
    pass.right_lines = lines;
    pass.depth = part.size();
    if (in_place) {
      list_offsets(right.columns, part, lines);
      pass.right = right.base + tile.columns.begin * element;
    } else {
      for (int i = 0; i < kScaledLines; ++i) lines[i] = i * pitch;
      pack_panels(tile, tile.right, tile.columns, part, {pitch, pitch, pitch}, combined, scratch);
      pass.right = reinterpret_cast<char*>(combined);
    }
    int64_t ahead = in_place ? kScaledLines * right.columns.stride[0] * element : 0;
    for (int64_t rows = tile.rows.size(); rows > 0; rows -= kScaledRows, ahead = 0) {
      with_dtype(in_place ? right.type : kOwnType<T>, [&]<DType kType>() {
        if constexpr (is_operand_type<T>(kType)) {
          if (rows == 1) return scaled_vectors<T, kType, 1>(pass, columns, ahead);
          if (rows == 2) return scaled_vectors<T, kType, 2>(pass, columns, ahead);
          scaled_vectors<T, kType, 3>(pass, columns, ahead);
        }
      });
      pass.left += kScaledRows * pass.left_pitch;
      pass.sums += kScaledRows * pass.sums_pitch;
    }
  }
}

// Returns whether the sums must be made again, with kExact.
template <class T, bool kExact>
bool stream_sums(const Tile& tile, T* sums, const Scratch& scratch) {
  Watch watch;
  T* const left = static_cast<T*>(scratch.packed);
  clear<T>({sums, tile.rows.size(), tile.pitch(), tile.pitch()});
  for (int64_t k = tile.depth.begin; k < tile.depth.end; k += tile.depth_step) {
    const Range depth = tile.depth.from(k, tile.depth_step);
    const int64_t pitch = line_pitch(depth.size());
    const Pass<T> pass{left, pitch, nullptr, nullptr, 0, sums, tile.pitch(), &watch};
    if (tile.method == Method::dot_products) {
      pack_word_lines(tile, tile.left, tile.rows, depth, left, pitch, scratch);
      for (int64_t row = 0; row < tile.rows.size(); ++row)
        watch.see(left + row * pitch, ceil_div(depth.size(), kPerWord));
      stream_dot_products<T, kExact>(tile, depth, pass, scratch);
    } else {
      pack_lines(tile, tile.left, tile.rows, depth, left, pitch, scratch);
      stream_scaled_vectors(tile, depth, pass, scratch);
    }
  }
  return watch.needs_exact();
}

template <class T>
void stream_tile(const Tile& tile, const Scratch& scratch) {
  T* const sums = static_cast<T*>(tile.split_sums ? tile.split_sums : scratch.sums);
  if (stream_sums<T, false>(tile, sums, scratch)) stream_sums<T, kPaired>(tile, sums, scratch);
  if (!tile.split_sums) finish_tile(tile, sums, scratch);
}

}  // namespace ckreg::cpu::inline CKREG_ISA
