// The smooth activations. Each is x times a gate that rises from 0 to 1.
#pragma once

#include "ckreg/cpu/vector.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Coefficients are listed from the constant up.
template <class... Rest>
CKREG_INLINE Vec<float> polynomial(Vec<float> x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(constant);
  else
    return multiply_add(polynomial(x, rest...), x, splat(constant));
}

// e to the power of x <= 0, and zero where that would be subnormal.
CKREG_INLINE Vec<float> decay(Vec<float> x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec<float> shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Vec<float> n = shifted - kRounder;
  // x - n ln 2, with the logarithm in two parts so that the first product is exact.
  const Vec<float> r =
      multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const Vec<float> power = polynomial(r, 1.0f, 1.0f, 0.500000001f, 0.166665770f, 0.0416664649f,
                                      0.00836318012f, 0.00139336504f);
  const auto scaled = bits_as<Vec<uint32_t>>(power) + (bits_as<Vec<uint32_t>>(shifted) << 23);
  return x > -86.0f ? bits_as<Vec<float>>(scaled) : Vec<float>{};
}

CKREG_INLINE Vec<float> absolute(Vec<float> x) {
  return bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(x) & 0x7fffffff);
}

CKREG_INLINE Vec<float> sigmoid(Vec<float> x) {
  const Vec<float> small = decay(-absolute(x));
  return (x > 0 ? splat(1.0f) : small) / (1.0f + small);
}

CKREG_INLINE Vec<float> normal_cdf(Vec<float> x) {
  // The tail is t * exp(p(t) - x * x / 2), where p is a least-squares fit at Chebyshev nodes.
  const Vec<float> t = 1.0f / multiply_add(absolute(x), splat(0.35355339f), splat(1.0f));
  const Vec<float> p =
      polynomial(t - 0.5f, -1.36494124f, 1.34528553f, 0.189365218f, -0.375068123f, -0.157604652f,
                 0.27941289f, 0.107941552f, -0.262301772f, -0.0267046323f, 0.142924318f);
  const Vec<float> tail = t * decay(multiply_add(x, -0.5f * x, p));
  return x > 0 ? 1.0f - tail : tail;
}

// float64 needs the accuracy of the C library.
CKREG_INLINE Vec<double> sigmoid(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = 1 / (1 + __builtin_exp(-x[i]));
  return x;
}

CKREG_INLINE Vec<double> normal_cdf(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = 0.5 * __builtin_erfc(x[i] * -0.7071067811865476);
  return x;
}

template <class T, Op kOp>
CKREG_INLINE Vec<T> activate(Vec<T> x) {
  Vec<T> gate;
  if constexpr (kOp == Op::silu)
    gate = sigmoid(x);
  else if constexpr (kOp == Op::gelu)
    gate = normal_cdf(x);
  else if constexpr (kOp == Op::fast_gelu)  // (1 + tanh(u)) / 2 is the sigmoid of 2u
    gate = sigmoid(
        x * multiply_add(x * x, splat(T(0.07135481627260025)), splat(T(1.5957691216057308))));
  else
    static_assert(kOp != kOp, "not a smooth activation");
  return x * gate;
}

}  // namespace ckreg::cpu::inline CKREG_ISA
