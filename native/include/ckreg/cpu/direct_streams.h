// The direct core's loops for long runs that are read once. The processor's own prefetcher then
// beats any requests, provided that each load keeps one stride. Every vector instruction waits in
// the scheduler for its line, so the fewer there are for each, the more lines are on their way.
#pragma once

#include "ckreg/cpu/direct_products.h"

namespace ckreg::cpu::direct::inline CKREG_ISA {

inline constexpr int kVectorBytes = CKREG_VECTOR_BYTES;

// The compiler would otherwise reorder the loads, and a stream is followed best when it ascends.
template <class V>
CKREG_INLINE void add_in_order(V& sum, V x, V y) {
  sum = multiply_add(x, y, sum);
#ifdef __x86_64__
  asm volatile("" : "+v"(sum));
#endif
}

// Calls `body<kCount>(lane, read, write)` along a run, for kMost vectors and then for one.
template <class T, int kMost, class Body>
CKREG_INLINE void each_vectors(const Patch& patch, Body body) {
  const auto read = [](const char* from) { return load_as<Vec<T>>(from); };
  const auto write = [](char* to, Vec<T> v) { store(to, v); };
  const int64_t end = (patch.end - (patch.edge < kLanes<T>)) * kVectorBytes;
  int64_t lane = 0;
  for (; lane <= end - kMost * kVectorBytes; lane = in_scalar(lane + kMost * kVectorBytes))
    body.template operator()<kMost>(lane, read, write);
  if constexpr (kMost > 1)
    for (; lane < end; lane = in_scalar(lane + kVectorBytes))
      body.template operator()<1>(lane, read, write);
  if (patch.edge == kLanes<T>) return;
  const Edge<T> edge(patch.edge);
  body.template operator()<1>(
      lane, [&](const char* from) { return edge.read(from); },
      [&](char* to, Vec<T> v) { edge.write(to, v); });
}

// As multiply_runs.
template <class T, bool kPairs>
void stream_runs(const Patch& given, Cursor x, Cursor y, Cursor sums, bool) {
  const Patch patch = given;
  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; ++repeat) {
    const char *const x_run = x.at + repeat->x, *const y_run = y.at + repeat->y;
    char* const run = sums.at + repeat->sums;
    const Vec<T> factor = kPairs ? Vec<T>{} : splat(load_as<T>(y_run));
    each_vectors<T, 4>(patch, [&]<int kCount>(int64_t lane, auto read, auto write) {
      CKREG_UNROLL
      for (int v = 0; v < kCount; ++v, lane += kVectorBytes)
        write(run + lane,
              multiply_add(read(x_run + lane), kPairs ? read(y_run + lane) : factor, Vec<T>{}));
    });
  }
}

// One pass along the lanes, for kTerms of the depth and all the rows.
template <class T, int kRows, int kTerms, bool kPairs, bool kAdds>
CKREG_INLINE void sweep(const Patch& patch, const Offsets* k, const char* x, const char* y,
                        char* sums) {
  const char *x_rows[kTerms], *y_rows[kTerms];
  char* sum_rows[kRows];
  Vec<T> factors[kRows][kTerms];
  CKREG_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sum_rows[r] = opaque(sums + patch.rows.entries[r].sums);
    CKREG_UNROLL
    for (int t = 0; t < kTerms; ++t) {
      if (r == 0) x_rows[t] = opaque(x + k[t].x);
      y_rows[t] = opaque(y + k[t].y + patch.rows.entries[r].y);
      factors[r][t] = kPairs ? Vec<T>{} : splat(load_as<T>(y_rows[t]));
    }
  }
  const auto add = [&]<int kCount>(int64_t lane, auto read,
                                   auto write) __attribute__((always_inline)) {
    const auto at = [&](auto* row, int v) { return row + lane + v * kVectorBytes; };
    Vec<T> totals[kRows * kCount];
    CKREG_UNROLL
    for (int i = 0; i < kRows * kCount; ++i)
      totals[i] = kAdds ? read(at(sum_rows[i / kCount], i % kCount)) : Vec<T>{};
    CKREG_UNROLL
    for (int t = 0; t < kTerms; ++t) {
      CKREG_UNROLL
      for (int v = 0; v < kCount; ++v) {
        const Vec<T> xs = kRows > 1 ? in_register(read(at(x_rows[t], v))) : read(at(x_rows[t], v));
        CKREG_UNROLL
        for (int r = 0; r < kRows; ++r)
          add_in_order(totals[r * kCount + v], xs, kPairs ? read(at(y_rows[t], v)) : factors[r][t]);
      }
    }
    CKREG_UNROLL
    for (int i = 0; i < kRows * kCount; ++i) write(at(sum_rows[i / kCount], i % kCount), totals[i]);
  };
  each_vectors<T, kRows == 1 ? 4 : 2>(patch, add);
}

// Takes kTerms of the depth at a time, and what is left in fewer.
template <class T, int kRows, int kTerms, bool kPairs>
CKREG_INLINE void sweeps(const Patch& patch, Table depth, const char* x, const char* y, char* sums,
                         bool adds) {
  for (; depth.count >= kTerms; depth.entries += kTerms, depth.count -= kTerms, adds = true) {
    if (adds)
      sweep<T, kRows, kTerms, kPairs, true>(patch, depth.entries, x, y, sums);
    else
      sweep<T, kRows, kTerms, kPairs, false>(patch, depth.entries, x, y, sums);
  }
  if constexpr (kTerms > 1) sweeps<T, kRows, kTerms / 2, kPairs>(patch, depth, x, y, sums, adds);
}

// As multiply_lanes, but the sums stay in memory. A loop over the depth would send one load to and
// fro between the rows of X.
template <class T, int kRows, bool kPairs>
void stream_lanes(const Patch& given, Cursor x, Cursor y, Cursor sums, bool adds) {
  constexpr int kTerms = kRows == 1 && !kPairs ? 2 * kSweptTerms : kSweptTerms;
  const Patch patch = given;
  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; ++repeat)
    sweeps<T, kRows, kTerms, kPairs>(patch, patch.depth, x.at + repeat->x, y.at + repeat->y,
                                     sums.at + repeat->sums, adds);
}

// As multiply_dots, but the repeats always share Y.
template <class T, int kRows, int kRepeats>
void stream_dots(const Patch& given, Cursor x, Cursor y, Cursor sums, bool adds) {
  const Patch patch = given;
  const Offsets* const row = patch.rows.entries;
  const Offsets* const last_k = patch.depth.entries + patch.depth.count;
  for (const Offsets *repeat = patch.repeats.entries, *last_repeat = repeat + patch.repeats.count;
       repeat != last_repeat; repeat += kRepeats) {
    Vec<T> block[kRows][kDotRepeats] = {};
    for (const Offsets* k = patch.depth.entries; k != last_k; ++k) {
      const char *x_rows[kRepeats], *y_rows[kRows];
      CKREG_UNROLL
      for (int p = 0; p < kRepeats; ++p) x_rows[p] = opaque(x.at + repeat[p].x + k->x);
      CKREG_UNROLL
      for (int r = 0; r < kRows; ++r) y_rows[r] = opaque(y.at + repeat->y + row[r].y + k->y);
      const auto add = [&]<int kCount>(int64_t lane, auto read,
                                       auto) __attribute__((always_inline)) {
        Vec<T> ys[kRows][kCount];
        CKREG_UNROLL
        for (int i = 0; i < kRows * kCount; ++i)
          ys[i / kCount][i % kCount] =
              in_register(read(y_rows[i / kCount] + lane + i % kCount * kVectorBytes));
        CKREG_UNROLL
        for (int i = 0; i < kRepeats * kCount; ++i) {
          const int p = i / kCount, v = i % kCount;
          const char* const from = x_rows[p] + lane + v * kVectorBytes;
          const Vec<T> xs = kRows > 1 ? in_register(read(from)) : read(from);
          // One sum alone would wait for each addition.
          CKREG_UNROLL
          for (int r = 0; r < kRows; ++r)
            add_in_order(block[r][kRows * kRepeats == 1 ? v : p], xs, ys[r][v]);
        }
      };
      each_vectors<T, kRows == 1 ? kDotRepeats : 1>(patch, add);
    }
    write_dots<T, kRows, kRepeats>(block, sums.at + repeat->sums, row, adds);
  }
}

}  // namespace ckreg::cpu::direct::inline CKREG_ISA
