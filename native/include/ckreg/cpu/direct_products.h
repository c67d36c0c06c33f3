// The direct core's arithmetic: blocks of sums in registers, over tables of offsets.
#pragma once

#include "ckreg/cpu/direct_moves.h"

namespace ckreg::cpu::direct::inline CKREG_ISA {

// The first lanes of a vector, or all of them. The others are read as zero.
template <class T>
class Edge {
 public:
  CKREG_INLINE explicit Edge(int lanes) : words_(lanes * sizeof(T) / 4) {}

  CKREG_INLINE Vec<T> read(const char* from) const {
#if CKREG_VECTOR_BYTES == 64
    return bits_as<Vec<T>>(_mm512_maskz_loadu_epi32((1 << words_) - 1, from));
#elif CKREG_VECTOR_BYTES == 32
    return load_first<Vec<T>>(from, 4 * words_);
#else
    if (words_ == 4) return load_as<Vec<T>>(from);
    const auto word = [&](int i) { return i < words_ ? load_as<int32_t>(from + 4 * i) : 0; };
    return bits_as<Vec<T>>(Vec<int32_t>{word(0), word(1), word(2), 0});
#endif
  }

  // Without masks, it must not be all of them.
  CKREG_INLINE void write(char* to, Vec<T> v) const {
#if CKREG_VECTOR_BYTES == 64
    _mm512_mask_storeu_epi32(to, (1 << words_) - 1, bits_as<__m512i>(v));
#else
    write_some(to, bits_as<Vec<int32_t>>(v));
#endif
  }

 private:
  // AVX2's masked store is very slow on AMD processors.
  template <class Words>
  CKREG_INLINE void write_some(char* to, Words v) const {
    constexpr int kHalf = sizeof(Words) / 8;
    auto rest = half_of<0>(v);
    if (words_ & kHalf) {
      store(to, rest);
      to += sizeof rest;
      rest = half_of<1>(v);
    }
    if constexpr (kHalf > sizeof(T) / 4) write_some(to, rest);
  }

  int words_;
};

// sums[row, lanes] = the sum over the depth of x[lanes] * y[row], or of x[lanes] * y[row, lanes].
template <class T, int kRows, int kVectors, bool kPairs>
void multiply_lanes(const Patch& given, Cursor x, Cursor y, Cursor sums, bool adds) {
  constexpr int kSize = sizeof(Vec<T>);
  const Patch patch = given;  // which no store can then be thought to change
  const Edge<T> edge(patch.edge);
  const auto read = [&](const char* from, int v) {
    return v == kVectors - 1 ? edge.read(from + v * kSize) : load_as<Vec<T>>(from + v * kSize);
  };
  // A row that is not aligned ends in one more line.
  const int64_t last_byte = (kVectors - 1) * kSize + patch.edge * sizeof(T) - 1;
  const auto request = [&](const char* row, int64_t ahead) {
    if (!ahead) return;
    const char* const next = opaque(row + ahead);
    CKREG_UNROLL
    for (int v = 0; v < kVectors; v += kLineVectors) prefetch(next, v * kSize);
    prefetch(next, last_byte);
  };
  const Offsets* const last_k = patch.depth.entries + patch.depth.count;

  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; ++repeat) {
    for (const Offsets *row = patch.rows.entries, *last_row = row + patch.rows.count;
         row != last_row; row += kRows) {
      const char *y_rows[kRows], *const y_next = y.at + repeat->y + y.ahead;
      CKREG_UNROLL
      for (int r = 0; r < kRows; ++r) {
        y_rows[r] = y.at + repeat->y + row[r].y;
        if (!kPairs) prefetch(y_rows[r], y.ahead);
      }
      for (int64_t lane = patch.begin * kSize; lane < patch.end * kSize; lane += kVectors * kSize) {
        const char* const x_block = opaque(x.at + repeat->x + lane);
        Vec<T> block[kRows][kVectors] = {};
        const Offsets *k = patch.depth.entries, *turn = row;
        do {
          Vec<T> xs[kVectors];
          const char* const x_row = opaque(x_block + k->x);
          request(x_row, x.ahead);
          CKREG_UNROLL
          for (int v = 0; v < kVectors; ++v)
            xs[v] = kRows > 1 ? in_register(read(x_row, v)) : read(x_row, v);
          // The rows take turns, which reaches every line whether Y runs along them or along K.
          if (kRows > 1 && y.ahead) {
            prefetch(y_next + turn->y, k->y);
            turn = turn == row ? row + kRows - 1 : turn - 1;
          }
          CKREG_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const char* const y_row = kPairs ? opaque(y_rows[r] + k->y + lane) : y_rows[r] + k->y;
            if (kPairs) request(y_row, y.ahead);
            CKREG_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const Vec<T> factor = kPairs ? read(y_row, v) : splat(load_as<T>(y_row));
              block[r][v] = multiply_add(xs[v], factor, block[r][v]);
            }
          }
        } while (++k != last_k);

        // Each question is asked once for all the rows, since short sums leave no time for more.
        const auto each_row = [&](auto body) __attribute__((always_inline)) {
          char* const sums_block = opaque(sums.at + repeat->sums + lane);
          CKREG_UNROLL
          for (int r = 0; r < kRows; ++r) body(opaque(sums_block + row[r].sums), block[r]);
        };
        if (adds) {
          each_row([&](const char* to, Vec<T>* vectors) {
            CKREG_UNROLL
            for (int v = 0; v < kVectors; ++v) vectors[v] += read(to, v);
          });
        }
        const auto write = [&](auto last) __attribute__((always_inline)) {
          each_row([&](char* to, const Vec<T>* vectors) __attribute__((always_inline)) {
            CKREG_UNROLL
            for (int v = 0; v < kVectors - 1; ++v) store(to + v * kSize, vectors[v]);
            last(to + (kVectors - 1) * kSize, vectors[kVectors - 1]);
          });
        };
        if (kMaskedStores || patch.edge < kLanes<T>)
          write([&](char* to, Vec<T> v) { edge.write(to, v); });
        else
          write([](char* to, Vec<T> v) { store(to, v); });
        if (!sums.ahead) continue;
        each_row([&](const char* to, const Vec<T>*) __attribute__((always_inline)) {
          CKREG_UNROLL
          for (int v = 0; v < kVectors; v += kLineVectors) prefetch(to + v * kSize, sums.ahead);
        });
        if (lane + kVectors * kSize == patch.end * kSize)
          each_row([&](const char* to, const Vec<T>*) { prefetch(to, sums.ahead + last_byte); });
      }
    }
  }
}

// sums[repeat, lanes] = x[lanes] * y, or x[lanes] * y[lanes]. With no sum there is nothing to keep
// in registers, and memory is quickest when one run is finished before the next.
template <class T, bool kPairs>
void multiply_runs(const Patch& given, Cursor x, Cursor y, Cursor sums, bool) {
  constexpr int kSize = sizeof(Vec<T>);
  const Patch patch = given;
  const Edge<T> edge(patch.edge);
  const int64_t last_lane = (patch.end - 1) * kSize;
  const auto whole = [](const char* from) { return load_as<Vec<T>>(from); };
  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; ++repeat) {
    const char *const x_run = x.at + repeat->x, *const y_run = y.at + repeat->y;
    char* const run = sums.at + repeat->sums;
    const Vec<T> factor = kPairs ? Vec<T>{} : splat(load_as<T>(y_run));
    const auto product = [&](int64_t lane, auto read) {
      return multiply_add(read(x_run + lane), kPairs ? read(y_run + lane) : factor, Vec<T>{});
    };
    const auto request = [&](int64_t lane) {
      prefetch(run + lane, sums.ahead);
      if (x.ahead) prefetch(x_run + lane, x.ahead);
      if (kPairs && y.ahead) prefetch(y_run + lane, y.ahead);
    };
    int64_t lane = 0;
    for (; lane + kLineBytes <= last_lane; lane = in_scalar(lane + kLineBytes)) {
      request(lane);
      CKREG_UNROLL
      for (int i = 0; i < kLineBytes; i += kSize) store(run + lane + i, product(lane + i, whole));
    }
    request(lane);
    if constexpr (kLineVectors > 1)
      for (; lane < last_lane; lane = in_scalar(lane + kSize))
        store(run + lane, product(lane, whole));
    if (patch.edge == kLanes<T>)
      store(run + lane, product(lane, whole));
    else
      edge.write(run + lane, product(lane, [&](const char* from) { return edge.read(from); }));
  }
}

// The same with X, the result and a Y of vectors in 16 bits. Through buffers, the reading and the
// writing would take turns.
template <DType kType, bool kPairs>
void multiply_halves(const Patch& given, Cursor x, Cursor y, Cursor sums, bool) {
  using Half = Storage<kType>;
  constexpr int kWidth = kLanes<float>, kLine = kLineBytes / sizeof(Half);
  const Patch patch = given;
  const int64_t count = (patch.end - 1) * kWidth + patch.edge;
  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; ++repeat) {
    const char *const x_run = x.at + repeat->x, *const y_run = y.at + repeat->y;
    Half* const run = reinterpret_cast<Half*>(sums.at + repeat->sums);
    const Vec<float> factor = kPairs ? Vec<float>{} : splat(load_as<float>(y_run));
    const auto product = [&](int64_t i, int lanes = kLanes<float>) {
      const auto read = [&](const char* from) {
        return load_widened<float, kType>(reinterpret_cast<const Half*>(from) + i, lanes);
      };
      return multiply_add(read(x_run), kPairs ? read(y_run) : factor, Vec<float>{});
    };
    const auto request = [&](int64_t i) {
      prefetch(reinterpret_cast<char*>(run + i), sums.ahead);
      prefetch(x_run + i * sizeof(Half), x.ahead);
      if (kPairs) prefetch(y_run + i * sizeof(Half), y.ahead);
    };
    int64_t i = 0;
    for (; i + kLine <= count; i = in_scalar(i + kLine)) {
      request(i);
      CKREG_UNROLL
      for (int j = 0; j < kLine; j += kWidth << (kType == DType::bf16)) {
        if constexpr (kType == DType::bf16)
          store(run + i + j, pair_to_bfloat16(product(i + j), product(i + j + kWidth)));
        else
          store_narrowed<float, kType>(run + i + j, product(i + j));
      }
    }
    for (; i < count; i = in_scalar(i + kWidth)) {
      const int lanes = lesser<int64_t>(kWidth, count - i);
      request(i);
      store_narrowed<float, kType>(run + i, product(i, lanes), lanes);
    }
  }
}

// Sums the lanes of each vector. A lone sum is spread over all of its row's.
template <class T, int kRows, int kRepeats>
CKREG_INLINE void write_dots(Vec<T> (&block)[kRows][kDotRepeats], char* sums, const Offsets* rows,
                             bool adds) {
  CKREG_UNROLL
  for (int r = 0; r < kRows; ++r) {
    char* const to = sums + rows[r].sums;
    const auto finish = [&]<class V>(char* at, V v) { store(at, adds ? v + load_as<V>(at) : v); };
    Vec<T>* const parts = block[r];
    if constexpr (kRepeats == 1) {
      if (kRows == 1) parts[0] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      const auto cell = add_cells<T, kLanes<T>>(parts[0]);
      T total = cell[0] + cell[1];
      if constexpr (kCell<T> == 4) total += cell[2] + cell[3];
      finish(to, total);
    } else {
      CKREG_UNROLL
      for (int p = 0; p < kRepeats; p += kCell<T>)
        finish(to + p * sizeof(T), sum_lanes<T>(parts + p));
    }
  }
}

// sums[row, repeat] = the sum over the depth and the lanes of x[repeat] * y[row, repeat].
// Neighbouring repeats have neighbouring sums.
template <class T, int kRows, int kRepeats>
void multiply_dots(const Patch& given, Cursor x, Cursor y, Cursor sums, bool adds) {
  constexpr int kSize = sizeof(Vec<T>);
  constexpr int kYs = kRows > 1 ? kRows : kRepeats;
  const Patch patch = given;
  const Edge<T> edge(patch.edge);
  const int64_t last_lane = (patch.end - 1) * kSize;
  const Offsets* const last_k = patch.depth.entries + patch.depth.count;

  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; repeat += kRepeats) {
    for (const Offsets *row = patch.rows.entries, *last_row = row + patch.rows.count;
         row != last_row; row += kRows) {
      Vec<T> block[kRows][kDotRepeats] = {};
      const Offsets* k = patch.depth.entries;
      do {
        const char *x_rows[kRepeats], *y_rows[kYs];
        CKREG_UNROLL
        for (int p = 0; p < kRepeats; ++p) x_rows[p] = x.at + repeat[p].x + k->x;
        CKREG_UNROLL
        for (int i = 0; i < kYs; ++i)
          y_rows[i] = y.at + k->y + (kRows > 1 ? repeat->y + row[i].y : repeat[i].y + row->y);

        const auto request = [&](int64_t lane) __attribute__((always_inline)) {
          const int64_t x_next = opaque(lane + x.ahead), y_next = opaque(lane + y.ahead);
          if (x.ahead) {
            CKREG_UNROLL
            for (int p = 0; p < kRepeats; ++p) prefetch(x_rows[p], x_next);
          }
          if (!y.ahead) return;
          CKREG_UNROLL
          for (int i = 0; i < kYs; ++i) prefetch(y_rows[i], y_next);
        };
        const auto add = [&](int64_t lane, int chain, bool starts_line,
                             auto read) __attribute__((always_inline)) {
          lane = opaque(lane);
          if (starts_line) request(lane);
          Vec<T> ys[kYs];
          CKREG_UNROLL
          for (int i = 0; i < kYs; ++i) ys[i] = in_register(read(y_rows[i] + lane));
          CKREG_UNROLL
          for (int p = 0; p < kRepeats; ++p) {
            const Vec<T> xs =
                kRows > 1 ? in_register(read(x_rows[p] + lane)) : read(x_rows[p] + lane);
            CKREG_UNROLL
            for (int r = 0; r < kRows; ++r)
              block[r][p + chain] = multiply_add(xs, ys[kRows > 1 ? r : p], block[r][p + chain]);
          }
        };
        const auto whole = [](const char* from) { return load_as<Vec<T>>(from); };
        // One sum alone would wait for each addition and each line, so it is taken in parts.
        constexpr int kParts = kRows * kRepeats == 1 ? kDotRepeats : 1;
        const int64_t part = uint64_t(last_lane) / (kParts * kLineBytes) * kLineBytes;
        for (int64_t lane = 0; lane < part; lane += kLineBytes) {
          CKREG_UNROLL
          for (int i = 0; i < kParts * kLineVectors; ++i)
            add(lane + i % kParts * part + i / kParts * kSize, i % kParts, i < kParts, whole);
        }
        if constexpr (kParts * kLineVectors > 1)
          for (int64_t lane = kParts * part; lane < last_lane; lane = in_scalar(lane + kSize))
            add(lane, 0, true, whole);
        add(last_lane, 0, true, [&](const char* from) { return edge.read(from); });
        request(last_lane + patch.edge * sizeof(T) - 1);
      } while (++k != last_k);

      write_dots<T, kRows, kRepeats>(block, sums.at + repeat->sums, row, adds);
    }
  }
}

}  // namespace ckreg::cpu::direct::inline CKREG_ISA
