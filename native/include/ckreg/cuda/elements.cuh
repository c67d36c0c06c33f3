// Conversions, element ops, and short runs of elements whose dtype is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/tile.cuh"

namespace ckreg::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;

template <class T>
using Accumulator =
    std::conditional_t<std::is_same_v<T, int8_t>, int32_t,
                       std::conditional_t<std::is_same_v<T, double>, double, float>>;

// One rounding, to nearest even.
template <class To, class From>
CKREG_DEVICE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (sizeof(From) == 2) {
    return To(float(x));
  } else if constexpr (sizeof(To) == 2 && !std::is_same_v<From, float>) {
    return To(double(x));
  } else {
    return To(x);
  }
}

// Two values rounded to a 16-bit type, the first in the low half.
template <class T>
CKREG_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

// The greater of each half of two such pairs, or a NaN.
template <class T>
CKREG_DEVICE uint32_t greater_pair(uint32_t pair, uint32_t other) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  }
  return pair;
}

// Calls `visit` with a value of the dtype's C++ type. Integer sums never meet floating-point
// inputs.
template <bool kFloats, class Visit>
CKREG_DEVICE void visit_dtype(DType dtype, Visit visit) {
  if (dtype == DType::i8) return visit(int8_t());
  if constexpr (kFloats) {
    if (dtype == DType::f16) return visit(Half());
    if (dtype == DType::bf16) return visit(BFloat());
    if (dtype == DType::f32) return visit(float());
    if (dtype == DType::f64) return visit(double());
  }
  if (dtype == DType::i32) return visit(int32_t());
  __builtin_unreachable();  // see validate_for_cores
}

template <class T, int kCount>
struct alignas(lesser<size_t>(16, sizeof(T) * kCount)) Vector {
  T at[kCount];

  static CKREG_DEVICE bool fits(const T* first, int64_t stride, int count) {
    return stride == 1 && count == kCount && uintptr_t(first) % alignof(Vector) == 0;
  }
};

// `count` elements, at least one, `stride` apart. The rest of the run repeats the last.
template <class Acc, int kRun>
CKREG_DEVICE void load_run(Acc (&run)[kRun], DType dtype, const char* base, int64_t offset,
                           int64_t stride, int count) {
  visit_dtype<!std::is_integral_v<Acc>>(dtype, [&]<class T>(T) {
    const T* first = reinterpret_cast<const T*>(base) + offset;
    Vector<T, kRun> values;
    if (values.fits(first, stride, count)) {
      values = *reinterpret_cast<const Vector<T, kRun>*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values.at[i] = first[lesser(i, count - 1) * stride];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = convert<Acc>(values.at[i]);
  });
}

template <class T, class Acc, int kRun>
CKREG_DEVICE void store_run(const Acc (&run)[kRun], T* first, int64_t stride, int count) {
  Vector<T, kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] = convert<T>(run[i]);
  if (values.fits(first, stride, count)) {
    *reinterpret_cast<Vector<T, kRun>*>(first) = values;
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if (i < count) first[i * stride] = values.at[i];
  }
}

// One instruction each, good to about 22 bits.
CKREG_DEVICE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CKREG_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// SiLU and tanh-GELU are both x * sigmoid(x * (linear + cubic * x^2)). The hardware's tanh would be
// cheaper, but it has only 11 good bits, and none in the negative tail.
constexpr double kGeluLinear = 1.5957691216057307, kGeluCubic = kGeluLinear * 0.044715;

struct SigmoidGate {
  static constexpr double kMinusLog2E = -1.4426950408889634;
  float linear, cubic;

  static CKREG_DEVICE SigmoidGate of(Op op) {
    constexpr float kNoCubic = -0x1p-100f;  // zero would make a NaN of infinity
    if (op == Op::silu) return {kMinusLog2E, kNoCubic};
    if (op == Op::fast_gelu) return {kGeluLinear * kMinusLog2E, kGeluCubic * kMinusLog2E};
    return {0, 0};  // for a branch that is not taken, or for a tile of zeros
  }

  CKREG_DEVICE float operator()(float x) const {
    return x * reciprocal(1.f + two_to_the(x * fmaf(x * cubic, x, linear)));
  }

  // Two for one reciprocal, since the special-function unit is what limits an epilogue.
  CKREG_DEVICE void apply_to_pair(float& x, float& y) const {
    const auto denominator = [&](float v) {
      return 1.f + two_to_the(fminf(v * fmaf(v * cubic, v, linear), 62));
    };
    const float of_x = denominator(x), of_y = denominator(y);
    const float both = reciprocal(of_x * of_y);
    // A sigmoid whose power was capped becomes exactly zero, however large its factor is.
    x *= __saturatef(fmaf(both, of_y, -0x1p-61f)), y *= __saturatef(fmaf(both, of_x, -0x1p-61f));
  }
};

// Fast GELU in the fewest instructions, for the epilogues that the tensor cores wait for. Its
// argument comes times kFactor, which makes the cubic term's coefficient one.
struct ScaledGelu {
  static constexpr float kFactor = 0.468668693;  // the cube root of kGeluCubic * log2(e)

  // Four for one reciprocal. The powers are capped so that their product is finite, and a sigmoid
  // that small becomes zero. With kUnit the last two factors make one instruction.
  static CKREG_DEVICE void apply_to_four(float* x) {
    constexpr float kLinear = -kGeluLinear * SigmoidGate::kMinusLog2E / kFactor;
    constexpr float kUnit = 4 * kFactor;
    float denominators[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      denominators[i] =
          fmaf(two_to_the(fminf(-x[i] * fmaf(x[i], x[i], kLinear), 30)), kUnit, kUnit);
    const float pairs[2] = {denominators[0] * denominators[1], denominators[2] * denominators[3]};
    const float all = reciprocal(pairs[0] * pairs[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x[i] = x[i] * __saturatef(fmaf(all * pairs[i / 2 ^ 1], denominators[i ^ 1], -0x1p-30f)) * 4;
  }
};

// Steps that are affine in one column, as sum * scale + bias. One that reads no tensor gets a `d`
// of zero.
struct Affine {
  float scale = 1.f, bias = -0.f;

  CKREG_DEVICE void fold(const Step& step, float d) {
    const float factor = step.op == Op::multiply ? d : float(step.alpha);
    scale *= factor;
    if (bias != 0) bias *= factor;  // an infinite factor must not make a NaN of no bias
    if (step.op != Op::multiply) bias += float(step.beta) * d;
  }
};

template <class Acc>
CKREG_DEVICE Acc relu(Acc x) {
  return x < 0 ? Acc(0) : x;  // keeps a NaN
}

// Out of line: each is hundreds of instructions in float64.
static __device__ __noinline__ double smooth_activation(Op op, double x) {
  if (op == Op::gelu) return x * 0.5 * erfc(-x * 0.7071067811865476);
  __builtin_assume(is_sigmoid(op));  // by validate_for_cores. A test would cost the mainloop spills
  return x / (1 + exp(op == Op::silu ? -x : -x * (kGeluLinear + kGeluCubic * x * x)));
}

// `d` matters only to a step that reads a tensor.
template <class Acc, int kRun>
CKREG_DEVICE void apply(Op op, Acc first, Acc second, Acc (&x)[kRun], const Acc (&d)[kRun]) {
  // Integers wrap, which C++ promises only when they are unsigned.
  using Value = std::conditional_t<std::is_integral_v<Acc>, uint32_t, Acc>;
  const Value alpha = first, beta = second;
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = function(x[i], d[i]);
  };
  if (op == Op::add || op == Op::bilinear) {
    each([&](Value v, Value w) { return alpha * v + beta * w; });
  } else if (op == Op::multiply) {
    each([](Value v, Value w) { return v * w; });
  } else if (op == Op::scale) {
    each([&](Value v, Value) { return alpha * v; });
  } else if (op == Op::relu) {
    each([](Acc v, Acc) { return relu(v); });
  } else if constexpr (std::is_same_v<Acc, double>) {
    each([&](double v, double) { return smooth_activation(op, v); });
  } else if constexpr (std::is_same_v<Acc, float>) {
    if (op == Op::gelu) {
      each([](float v, float) { return v * 0.5f * (1.f + erff(v * 0.70710678f)); });
    } else if (is_sigmoid(op)) {
      each([gate = SigmoidGate::of(op)](float v, float) { return gate(v); });
    } else {
      __builtin_unreachable();  // see validate_for_cores
    }
  }
}

}  // namespace ckreg::cuda
