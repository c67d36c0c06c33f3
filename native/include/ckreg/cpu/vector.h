// The vector type of the instruction set that this translation unit is compiled for. All
// intrinsics are here, in words.h or in bytes.h, so that the rest of the core is written once.
#pragma once

#include "ckreg/problem.h"

// Each instruction set has its own namespace, or the linker would merge their templates.
#if defined(__AVX512BF16__) && defined(__AVX512VBMI__)
#define CKREG_ISA avx512bf16
#define CKREG_VECTOR_BYTES 64
#define CKREG_PAIRED 1
#elif defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define CKREG_ISA avx512
#define CKREG_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define CKREG_ISA avx2
#define CKREG_VECTOR_BYTES 32
#else
#define CKREG_ISA generic
#define CKREG_VECTOR_BYTES 16
#endif

#ifndef CKREG_PAIRED
#define CKREG_PAIRED 0
#endif

#if CKREG_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define CKREG_UNROLL _Pragma("GCC unroll 16")

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr bool kPaired = CKREG_PAIRED;  // operands are multiplied as pairs of bfloat16

template <class T, class U>
inline constexpr bool kSame = false;
template <class T>
inline constexpr bool kSame<T, T> = true;

// Integer sums are unsigned so that they wrap.
using Wrapping = uint32_t;

template <class T, int kCount>
struct PackOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Pack = typename PackOf<T, kCount>::type;

template <class T>
inline constexpr int kLanes = CKREG_VECTOR_BYTES / sizeof(T);
template <class T>
using Vec = Pack<T, kLanes<T>>;

template <class To, class From>
CKREG_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
CKREG_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class V>
CKREG_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
CKREG_INLINE Vec<T> load(const T* from) {
  return load_as<Vec<T>>(from);
}

template <class V>
CKREG_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// Copies fewer than 2 * kBytes bytes in pieces of constant size, since a call would cost more.
template <int kBytes>
CKREG_INLINE void copy_few(char* to, const char* from, int bytes) {
  if (bytes >= 2 * kBytes) __builtin_unreachable();
  if (bytes >= kBytes) {
    __builtin_memcpy(to, from, kBytes);
    __builtin_memcpy(to + (bytes & (kBytes - 1)), from + (bytes & (kBytes - 1)), kBytes);
  } else if constexpr (kBytes > 1) {
    copy_few<kBytes / 2>(to, from, bytes);
  }
}

// Reads only the first `bytes`, which are fewer than a V holds. The other lanes are zero.
template <class V>
CKREG_INLINE V load_first(const void* from, int bytes) {
#if CKREG_VECTOR_BYTES == 64
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, from);
  return load_as<V>(&wide);
#else
#if CKREG_VECTOR_BYTES == 32
  if constexpr (sizeof(V) == 32 && sizeof(V{}[0]) >= 4) {
    const auto mask = Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < bytes;
    return bits_as<V>(_mm256_maskload_ps(static_cast<const float*>(from), bits_as<__m256i>(mask)));
  }
#endif
  V v{};
  copy_few<sizeof(V) / 2>(reinterpret_cast<char*>(&v), static_cast<const char*>(from), bytes);
  return v;
#endif
}

inline constexpr bool kMaskedStores = CKREG_VECTOR_BYTES == 64;

// Writes only the first `bytes`, which are whole lanes and fewer than a V holds.
template <class V>
CKREG_INLINE void store_first(void* to, V v, int bytes) {
#if CKREG_VECTOR_BYTES == 64
  // A mask of bytes takes nearly twice as long.
  if constexpr (sizeof(V) == 64 && sizeof(v[0]) >= 4)
    return _mm512_mask_storeu_epi32(to, (1u << unsigned(bytes) / 4) - 1, bits_as<__m512i>(v));
  if constexpr (sizeof(V) == 64)
    return _mm512_mask_storeu_epi8(to, (uint64_t(1) << bytes) - 1, bits_as<__m512i>(v));
#endif
  // AVX2's masked store is very slow on AMD processors.
  copy_few<sizeof(V) / 2>(static_cast<char*>(to), reinterpret_cast<const char*>(&v), bytes);
}

// a * b + c. It is spelt out because compilers fuse some loops and not others.
template <class V>
CKREG_INLINE V multiply_add(V a, V b, V c) {
#if CKREG_VECTOR_BYTES == 64
  if constexpr (kSame<V, Vec<float>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (kSame<V, Vec<double>>) return _mm512_fmadd_pd(a, b, c);
#elif CKREG_VECTOR_BYTES == 32
  if constexpr (kSame<V, Vec<float>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (kSame<V, Vec<double>>) return _mm256_fmadd_pd(a, b, c);
#endif
  return a * b + c;
}

// Keeps the compiler from loading a value again for each instruction that uses it.
template <class V>
CKREG_INLINE V in_register(V v) {
#if CKREG_VECTOR_BYTES > 16
  asm("" : "+v"(v));
#endif
  return v;
}

// Keeps the compiler from vectorising or rewriting the short loop that counts with `value`.
template <class Scalar>
CKREG_INLINE Scalar in_scalar(Scalar value) {
  asm("" : "+r"(value));
  return value;
}

// Small integers as 32-bit lanes. The compiler's own conversions take several instructions.
template <class From>
CKREG_INLINE Vec<int32_t> extend(From v) {
  [[maybe_unused]] constexpr bool kFromInt8 = sizeof(v[0]) == 1;
#if CKREG_VECTOR_BYTES == 64
  if constexpr (kFromInt8)
    return bits_as<Vec<int32_t>>(_mm512_maskz_cvtepi8_epi32(0xffff, bits_as<__m128i>(v)));
  else
    return bits_as<Vec<int32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(v)));
#elif CKREG_VECTOR_BYTES == 32
  if constexpr (kFromInt8)
    return bits_as<Vec<int32_t>>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(v))));
  else
    return bits_as<Vec<int32_t>>(_mm256_cvtepu16_epi32(bits_as<__m128i>(v)));
#else
  return __builtin_convertvector(v, Vec<int32_t>);
#endif
}

template <class Bytes>
CKREG_INLINE Vec<int16_t> extend_to_shorts(Bytes v) {
#if CKREG_VECTOR_BYTES == 64
  return bits_as<Vec<int16_t>>(_mm512_maskz_cvtepi8_epi16(~0u, bits_as<__m256i>(v)));
#elif CKREG_VECTOR_BYTES == 32
  return bits_as<Vec<int16_t>>(_mm256_cvtepi8_epi16(bits_as<__m128i>(v)));
#else
  return __builtin_convertvector(v, Vec<int16_t>);
#endif
}

using Halves = Pack<uint16_t, kLanes<float>>;

CKREG_INLINE Vec<float> from_float16(Halves h) {
#if CKREG_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(h));
#elif CKREG_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(bits_as<__m128i>(h));
#else
  const Vec<int32_t> all = extend(h), size = all & 0x7fff;
  const Vec<int32_t> normal = (size << 13) + (112 << 23);
  const auto subnormal =
      bits_as<Vec<int32_t>>(__builtin_convertvector(size, Vec<float>) * 0x1p-24f);
  const Vec<int32_t> finite = size < 0x400 ? subnormal : normal;
  return bits_as<Vec<float>>((size < 0x7c00 ? finite : normal | 0x7f800000) | (all ^ size) << 16);
#endif
}

// Rounds to nearest even.
CKREG_INLINE Halves to_float16(Vec<float> x) {
#if CKREG_VECTOR_BYTES == 64
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif CKREG_VECTOR_BYTES == 32
  return bits_as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec<uint32_t> all = bits_as<Vec<uint32_t>>(x), size = all & 0x7fffffff;
  const Vec<uint32_t> normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
  const auto subnormal = bits_as<Vec<uint32_t>>(bits_as<Vec<float>>(size) + 0.5f) - 0x3f000000;
  Vec<uint32_t> h = size < 113 << 23 ? subnormal : normal;
  h = size < 143 << 23 ? h : splat(0x7c00u);
  h = size > 0x7f800000 ? splat(0x7e00u) : h;
  return __builtin_convertvector(h | (all ^ size) >> 16, Halves);
#endif
}

}  // namespace ckreg::cpu::inline CKREG_ISA
