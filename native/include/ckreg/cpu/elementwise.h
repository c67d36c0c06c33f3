// One step of an epilogue or of an operand's combination, over rows of T in scratch memory.
#pragma once

#include "ckreg/cpu/activation.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Rows are padded to whole vectors.
template <class T>
struct Block {
  T* data;
  int64_t rows, columns, pitch;
};

// `d` is the tensor that the step reads, if any. A pitch of zero repeats one row of it.
template <class T>
void apply_step(const Step& step, Block<T> x, const T* d = nullptr, int64_t d_pitch = 0) {
  const auto each = [&](auto function) {
    for (int64_t row = 0; row < x.rows; ++row) {
      T* line = x.data + row * x.pitch;
      for (int64_t i = 0; i < x.columns; i += kLanes<T>)
        store(line + i, function(load(line + i), row * d_pitch + i));
    }
  };
  const auto smooth = [&]<Op kOp>() {
    if constexpr (!kSame<T, Wrapping>) each([](Vec<T> v, int64_t) { return activate<T, kOp>(v); });
  };
  const auto factor = [](double value) {
    return splat(kSame<T, Wrapping> ? T(int64_t(value)) : T(value));
  };
  const Vec<T> alpha = factor(step.alpha), beta = factor(step.beta);
  switch (step.op) {
    case Op::add:
      return each([=](Vec<T> v, int64_t at) { return v + load(d + at); });
    case Op::multiply:
    case Op::int8:
      return each([=](Vec<T> v, int64_t at) { return v * load(d + at); });
    case Op::bilinear:
      return each(
          [=](Vec<T> v, int64_t at) { return multiply_add(alpha, v, beta * load(d + at)); });
    case Op::scale:
      return each([=](Vec<T> v, int64_t) { return alpha * v; });
    case Op::relu:
      return each([](Vec<T> v, int64_t) {
        if constexpr (kSame<T, Wrapping>)
          return bits_as<Vec<int32_t>>(v) < 0 ? Vec<T>{} : v;
        else
          return v < 0 ? Vec<T>{} : v;  // NaN is not less, and so is kept
      });
    case Op::silu:
      return smooth.template operator()<Op::silu>();
    case Op::gelu:
      return smooth.template operator()<Op::gelu>();
    case Op::fast_gelu:
      return smooth.template operator()<Op::fast_gelu>();
    case Op::fp8:
    case Op::mxfp4:
    case Op::int4:
    case Op::zeros:
      break;  // a format with blocks is a loader's business
  }
}

template <class T>
void clear(Block<T> x) {
  for (int64_t row = 0; row < x.rows; ++row)
    __builtin_memset(x.data + row * x.pitch, 0, round_up(x.columns, kLanes<T>) * sizeof(T));
}

}  // namespace ckreg::cpu::inline CKREG_ISA
