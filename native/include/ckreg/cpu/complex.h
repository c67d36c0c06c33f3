// The vector loops of the CPU's complex core. Vectors hold whole complex numbers of B. They are
// multiplied by the real and the imaginary part of A apart, and the two sums meet once, at the end.
#pragma once

#include "ckreg/cpu/complex_routines.h"
#include "ckreg/cpu/shuffle.h"

namespace ckreg::cpu::complex::inline CKREG_ISA {

// Lane i of the result is lane (i & kAnd ^ kXor) >> kShift.
template <int kAnd, int kXor, int kShift>
constexpr int picked(int lane) {
  return ((lane & kAnd) ^ kXor) >> kShift;
}
template <int kAnd, int kXor, int kShift = 0, class V>
CKREG_INLINE V moved(V v) {
  return shuffle<picked<kAnd, kXor, kShift>>(v, v);
}

// The sum of all the elements, in the first.
template <class T, int kHalf = kLanes<T> / 2>
CKREG_INLINE Vec<T> folded(Vec<T> v) {
  if constexpr (kHalf > 1) return folded<T, kHalf / 2>(v + moved<~0, kHalf>(v));
  return v;
}

// x + i y
template <class T>
CKREG_INLINE Vec<T> combined(Vec<T> x, Vec<T> y) {
  Vec<T> signs;
  CKREG_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) signs[lane] = lane % 2 ? 1 : -1;
  return multiply_add(moved<~0, 1>(y), signs, x);
}

inline constexpr int kPanelAhead = 1024;  // bytes

// An element of A has `kParts`. With one vector, each multiply-add would need a load of its own.
template <int kParts>
inline constexpr int kPanelVectors = CKREG_VECTOR_BYTES == 64 ? 4 / kParts : 2;
inline constexpr int kMostSums = CKREG_VECTOR_BYTES == 64 ? 24 : 12;  // vectors, in registers

template <class T, int kParts, int kRows>
void multiply_rows(const Strip& strip, const void* panel, int64_t depth, char* sums, int64_t pitch,
                   bool add) {
  constexpr int kVectors = kPanelVectors<kParts>;
  const T* rows[kRows];
  CKREG_UNROLL
  for (int i = 0; i < kRows; ++i)
    rows[i] = static_cast<const T*>(strip.start) + strip.rows[i] * kParts;
  const T* b = static_cast<const T*>(panel);
  const int64_t step = strip.step * kParts;
  Vec<T> total[kRows * kParts][kVectors] = {};
  for (int64_t k = 0; depth > 0; --depth, k += step, b += kVectors * kLanes<T>) {
    Vec<T> columns[kVectors];
    CKREG_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = in_register(load(b + v * kLanes<T>));
    CKREG_UNROLL
    for (int line = 0; line < kVectors * CKREG_VECTOR_BYTES; line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(b) + kPanelAhead + line);
    CKREG_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      const Vec<T> part = splat(rows[i / kParts][k + i % kParts]);
      CKREG_UNROLL
      for (int v = 0; v < kVectors; ++v) total[i][v] = multiply_add(part, columns[v], total[i][v]);
    }
  }
  CKREG_UNROLL
  for (int row = 0; row < kRows; ++row) {
    CKREG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* const to = reinterpret_cast<T*>(sums + row * pitch) + v * kLanes<T>;
      Vec<T> sum = total[row * kParts][v];
      if constexpr (kParts == 2) sum = combined<T>(sum, total[row * 2 + 1][v]);
      store(to, add ? sum + load(to) : sum);
    }
  }
}

// In two halves, if the registers cannot hold a whole strip's sums.
template <class T, int kParts, int kRows>
void multiply(const Strip& strip, const void* panel, int64_t depth, char* sums, int64_t pitch,
              bool add) {
  constexpr int kFirst =
      kRows * kParts * kPanelVectors<kParts> > kMostSums ? (kRows + 1) / 2 : kRows;
  multiply_rows<T, kParts, kFirst>(strip, panel, depth, sums, pitch, add);
  if constexpr (kFirst < kRows) {
    const Strip rest{strip.start, strip.rows + kFirst, strip.step};
    multiply_rows<T, kParts, kRows - kFirst>(rest, panel, depth, sums + kFirst * pitch, pitch, add);
  }
}

// `kCount` lanes, from the pairs that `pair(i)` gives.
template <class T, int kCount, int kFirst = 0, class Pair, int... kIndex>
CKREG_INLINE Pack<T, kCount> joined(Pair pair) {
  if constexpr (kCount == 2)
    return pair(kFirst);
  else if constexpr (sizeof...(kIndex) < kCount)
    return joined<T, kCount, kFirst, Pair, kIndex..., sizeof...(kIndex)>(pair);
  else
    return __builtin_shufflevector(joined<T, kCount / 2, kFirst>(pair),
                                   joined<T, kCount / 2, kFirst + kCount / 4>(pair), kIndex...);
}

// A vector of elements from `at[0]` on. A real one fills both of its lanes. Only a gather can stop
// at `count`, and it then repeats the last.
template <class T, int kParts, Access kAccess>
CKREG_INLINE Vec<T> elements(const T* from, const int64_t* at, int count) {
  const T* const first = from + kParts * at[0];
  const auto place = [&](int i) { return from + kParts * at[lesser(i, count - 1)]; };
  if constexpr (kAccess == kDense) {
    if constexpr (kParts == 2) return load(first);
    return moved<~0, 0, 1>(load_first<Vec<T>>(first, CKREG_VECTOR_BYTES / 2));
  } else if constexpr (kAccess == kRepeated) {
    if constexpr (kParts == 1) return splat(*first);
    if constexpr (sizeof(T) == 4) return bits_as<Vec<T>>(splat(load_as<int64_t>(first)));
    return joined<T, kLanes<T>>([&](int) { return load_as<Pack<T, 2>>(first); });
  } else {
    return joined<T, kLanes<T>>([&](int i) {
      return kParts == 2 ? load_as<Pack<T, 2>>(place(i)) : Pack<T, 2>{*place(i), *place(i)};
    });
  }
}

template <class T, int kParts>
struct Total {
  Vec<T> by_real = {}, by_imaginary = {};

  CKREG_INLINE void add(Vec<T> a, Vec<T> b) {
    by_real = multiply_add(kParts == 2 ? moved<~1, 0>(a) : a, b, by_real);
    if constexpr (kParts == 2) by_imaginary = multiply_add(moved<~1, 1>(a), b, by_imaginary);
  }

  CKREG_INLINE Vec<T> value() const {
    return kParts == 2 ? combined<T>(by_real, by_imaginary) : by_real;
  }
};

template <class T, int kParts, Access kLeft, Access kRight>
void sum_along_results(const Sums& given) {
  constexpr int kCount = kLanes<T> / 2;
  const Sums s = given;
  const T *const a = static_cast<const T*>(s.operands[kA]), *const b = static_cast<const T*>(
                                                                s.operands[kB]);
  const auto sum = [&]<Access kX, Access kY>(int64_t i, int count) __attribute__((always_inline)) {
    Total<T, kParts> total;
    for (int64_t k = 0; k < s.others; ++k) {
      total.add(elements<T, kParts, kX>(a + kParts * s.across[kA][k], s.along[kA] + i, count),
                elements<T, 2, kY>(b + 2 * s.across[kB][k], s.along[kB] + i, count));
    }
    T* const to = static_cast<T*>(s.sums) + 2 * i;
    if (count == kCount) return store(to, s.add ? total.value() + load(to) : total.value());
    const int bytes = 2 * count * sizeof(T);
    store_first(to, s.add ? total.value() + load_first<Vec<T>>(to, bytes) : total.value(), bytes);
  };
  for (int64_t i = 0; i < s.lanes;) {
    const int64_t end = lesser(i + s.run, s.lanes);
    for (; i + kCount <= end; i += kCount) sum.template operator()<kLeft, kRight>(i, kCount);
    if (i < end) sum.template operator()<kGathered, kGathered>(i, int(end - i));
    i = end;
  }
}

template <class T, int kParts, Access kLeft, Access kRight>
void sum_along_terms(const Sums& given) {
  constexpr int kCount = kLanes<T> / 2;
  const Sums s = given;
  for (int64_t i = 0; i < s.others; ++i) {
    const T* const a = static_cast<const T*>(s.operands[kA]) + kParts * s.across[kA][i];
    const T* const b = static_cast<const T*>(s.operands[kB]) + 2 * s.across[kB][i];
    Total<T, kParts> total;
    for (int64_t k = 0; k < s.lanes;) {
      const int64_t end = lesser(k + s.run, s.lanes);
      for (; k + kCount <= end; k += kCount) {
        total.add(elements<T, kParts, kLeft>(a, s.along[kA] + k, kCount),
                  elements<T, 2, kRight>(b, s.along[kB] + k, kCount));
      }
      if (const int count = int(end - k)) {
        Vec<T> numbers;
        CKREG_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = T(lane / 2);
        const auto inside = numbers < T(count);
        total.add(inside ? elements<T, kParts, kGathered>(a, s.along[kA] + k, count) : Vec<T>{},
                  inside ? elements<T, 2, kGathered>(b, s.along[kB] + k, count) : Vec<T>{});
      }
      k = end;
    }
    const Vec<T> sum = folded<T>(total.value());
    T* const to = static_cast<T*>(s.sums) + 2 * i;
    to[0] = s.add ? to[0] + sum[0] : sum[0], to[1] = s.add ? to[1] + sum[1] : sum[1];
  }
}

template <class T, int kParts, int kIndex = 0>
constexpr void list_sums(Routines& routines) {
  constexpr Access kLeft = Access(kIndex / 3), kRight = Access(kIndex % 3);
  routines.results[kLeft][kRight] = sum_along_results<T, kParts, kLeft, kRight>;
  // Terms are taken along only if B has them side by side, or A has and B is gathered.
  if constexpr (kRight == kDense || (kLeft == kDense && kRight == kGathered))
    routines.terms[kLeft][kRight] = sum_along_terms<T, kParts, kLeft, kRight>;
  if constexpr (kIndex < 8) list_sums<T, kParts, kIndex + 1>(routines);
}

template <class T, int kParts>
inline constexpr Routines kRoutines = [] {
  Routines routines{CKREG_VECTOR_BYTES,
                    kPanelVectors<kParts> * CKREG_VECTOR_BYTES,
                    {multiply<T, kParts, 1>, multiply<T, kParts, 2>, multiply<T, kParts, 3>,
                     multiply<T, kParts, 4>, multiply<T, kParts, 5>, multiply<T, kParts, 6>},
                    {},
                    {}};
  list_sums<T, kParts>(routines);
  return routines;
}();

// A template, so that a target with no row of this core compiles none of it.
template <class Single = float, class Double = double>
Kernel* make_kernel(const Problem& problem) {
  const bool real = has_real_a(problem);
  if (problem.dtype(problem.e()) == DType::c128)
    return complex::make_kernel(problem, real ? kRoutines<Double, 1> : kRoutines<Double, 2>);
  return complex::make_kernel(problem, real ? kRoutines<Single, 1> : kRoutines<Single, 2>);
}

}  // namespace ckreg::cpu::complex::inline CKREG_ISA
