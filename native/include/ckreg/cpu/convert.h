// Conversions between the dtypes in memory and the type of the sums, T.
#pragma once

#include "ckreg/cpu/vector.h"

namespace ckreg::cpu::inline CKREG_ISA {

// clang-format off
template <DType> struct StorageOf;
template <> struct StorageOf<DType::f16> { using type = uint16_t; };
template <> struct StorageOf<DType::bf16> { using type = uint16_t; };
template <> struct StorageOf<DType::f32> { using type = float; };
template <> struct StorageOf<DType::f64> { using type = double; };
template <> struct StorageOf<DType::i8> { using type = int8_t; };
template <> struct StorageOf<DType::i32> { using type = int32_t; };
// clang-format on
template <DType kType>
using Storage = typename StorageOf<kType>::type;

// As many stored elements as a Vec<T> has lanes.
template <class T, DType kType>
using Stored = Pack<Storage<kType>, kLanes<T>>;

// The dtype that T is stored as without conversion.
template <class T>
inline constexpr DType kOwnType = kSame<T, float>    ? DType::f32
                                  : kSame<T, double> ? DType::f64
                                                     : DType::i32;

template <class T>
CKREG_INLINE const Storage<kOwnType<T>>* own_storage(const T* elements) {
  return reinterpret_cast<const Storage<kOwnType<T>>*>(elements);
}

// The dtypes that A and B have when the sums are in T. Only these get the fastest loads.
template <class T>
CKREG_INLINE constexpr bool is_operand_type(DType type) {
  if (type == kOwnType<T>) return true;
  if (type == DType::i8) return !kSame<T, double>;
  return kSame<T, float> && (type == DType::bf16 || (type == DType::f16 && !kPaired));
}

// Calls `body.operator()<type>()`, so that a loop is compiled for each dtype.
template <class Body>
CKREG_INLINE void with_dtype(DType type, Body body) {
  switch (type) {
    case DType::f16:
      return body.template operator()<DType::f16>();
    case DType::bf16:
      return body.template operator()<DType::bf16>();
    case DType::f32:
      return body.template operator()<DType::f32>();
    case DType::f64:
      return body.template operator()<DType::f64>();
    case DType::i8:
      return body.template operator()<DType::i8>();
    case DType::i32:
      return body.template operator()<DType::i32>();
    case DType::i64:  // these are refused by validate_for_cores
    case DType::c64:
    case DType::c128:
      return;
  }
}

template <class T, DType kType>
CKREG_INLINE Vec<T> load_widened(const Storage<kType>* from, int count = kLanes<T>) {
  if constexpr (sizeof(Stored<T, kType>) > sizeof(Vec<T>) || (is_half(kType) && !kSame<T, float>)) {
    Vec<T> v{};
    if constexpr (kType == DType::f64) {
      for (int i = 0; i < count; ++i) v[i] = T(from[i]);
    } else {
      const Vec<float> floats = load_widened<float, kType>(from, count);
      for (int i = 0; i < kLanes<T>; ++i) v[i] = T(floats[i]);
    }
    return v;
  } else {
    const auto stored = count == kLanes<T>
                            ? load_as<Stored<T, kType>>(from)
                            : load_first<Stored<T, kType>>(from, count * sizeof(*from));
    if constexpr (kType == DType::f16)
      return from_float16(stored);
    else if constexpr (kType == DType::bf16)
      return bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(extend(stored)) << 16);
    else if constexpr (kType == DType::i8 && sizeof(T) == 4)
      return __builtin_convertvector(extend(stored), Vec<T>);
    else
      return __builtin_convertvector(stored, Vec<T>);
  }
}

CKREG_INLINE Halves to_bfloat16(Vec<float> x) {
  const auto bits = bits_as<Vec<uint32_t>>(x);
  const Vec<uint32_t> rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Halves);
}

// Truncates, and sets the last bit if anything was lost. Rounding the result to 16 bits then gives
// what rounding x would, where rounding to nearest twice might not.
CKREG_INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  if (nearest == x || x != x) return nearest;
  const uint32_t too_far = __builtin_fabs(nearest) > __builtin_fabs(x);
  return bits_as<float>((bits_as<uint32_t>(nearest) - too_far) | 1);
}

// Rounds once, to nearest even.
template <class T, DType kType>
CKREG_INLINE void store_narrowed(Storage<kType>* to, Vec<T> x, int count = kLanes<T>) {
  const auto write = [&](auto stored) {
    if (count * sizeof(*to) == sizeof stored)
      store(to, stored);
    else
      store_first(to, stored, count * sizeof(*to));
  };
  if constexpr (kType == kOwnType<T>) {
    write(x);
  } else if constexpr (is_half(kType)) {
    Vec<float> floats{};
    if constexpr (kSame<T, float>)
      floats = x;
    else
      for (int i = 0; i < count; ++i) floats[i] = round_to_odd(x[i]);
    write(kType == DType::f16 ? to_float16(floats) : to_bfloat16(floats));
  } else {
    for (int i = 0; i < count; ++i) to[i] = Storage<kType>(x[i]);
  }
}

}  // namespace ckreg::cpu::inline CKREG_ISA
