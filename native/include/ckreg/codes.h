// Made by native/write_codes.py from the tables in ckreg/cores/_codes.py. Edit those.
#pragma once

#include <cstdint>

#include "ckreg/inline.h"

// clang-format off
namespace ckreg {

enum class DType : int64_t {
  f16 = 0,
  bf16 = 1,
  f32 = 2,
  f64 = 3,
  i8 = 4,
  i32 = 5,
  i64 = 6,
  c64 = 7,
  c128 = 8,
};
CKREG_INLINE constexpr bool is_named(DType x) {
  return x == DType::f16 || x == DType::bf16 || x == DType::f32 || x == DType::f64 || x == DType::i8 || x == DType::i32 || x == DType::i64 || x == DType::c64 || x == DType::c128;
}
CKREG_INLINE constexpr bool is_half(DType x) {
  return x == DType::f16 || x == DType::bf16;
}
CKREG_INLINE constexpr bool is_floating(DType x) {
  return x == DType::f16 || x == DType::bf16 || x == DType::f32 || x == DType::f64;
}
CKREG_INLINE constexpr bool is_integer(DType x) {
  return x == DType::i8 || x == DType::i32 || x == DType::i64;
}
CKREG_INLINE constexpr bool is_complex(DType x) {
  return x == DType::c64 || x == DType::c128;
}
CKREG_INLINE constexpr int size_of(DType x) {
  return 1 << (0433203211u >> 3 * int(x) & 7);
}

enum class Op : int64_t {
  add = 0,
  multiply = 1,
  bilinear = 2,
  scale = 3,
  relu = 4,
  silu = 5,
  gelu = 6,
  fast_gelu = 7,
  int8 = 8,
  fp8 = 9,
  mxfp4 = 10,
  int4 = 11,
  zeros = 12,
};
CKREG_INLINE constexpr bool is_named(Op x) {
  return x == Op::add || x == Op::multiply || x == Op::bilinear || x == Op::scale || x == Op::relu || x == Op::silu || x == Op::gelu || x == Op::fast_gelu || x == Op::int8 || x == Op::fp8 || x == Op::mxfp4 || x == Op::int4 || x == Op::zeros;
}
CKREG_INLINE constexpr bool reads_tensor(Op x) {
  return x == Op::add || x == Op::multiply || x == Op::bilinear || x == Op::int8 || x == Op::fp8 || x == Op::mxfp4 || x == Op::int4 || x == Op::zeros;
}
CKREG_INLINE constexpr bool is_affine(Op x) {
  return x == Op::add || x == Op::multiply || x == Op::bilinear || x == Op::scale;
}
CKREG_INLINE constexpr bool is_activation(Op x) {
  return x == Op::relu || x == Op::silu || x == Op::gelu || x == Op::fast_gelu;
}
CKREG_INLINE constexpr bool is_format(Op x) {
  return x == Op::int8 || x == Op::fp8 || x == Op::mxfp4 || x == Op::int4 || x == Op::zeros;
}

enum class Gate : int64_t {
  none = 0,
  halves = 1,
  interleaved = 2,
};
CKREG_INLINE constexpr bool is_named(Gate x) {
  return x == Gate::none || x == Gate::halves || x == Gate::interleaved;
}

}  // namespace ckreg
// clang-format on
