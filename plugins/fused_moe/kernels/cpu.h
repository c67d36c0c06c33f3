// The layer's passes over rows, for the instruction set of this translation unit.
#pragma once

#include "ckreg/cpu/core.h"
#include "cpu_layer.h"

namespace fused_moe::inline CKREG_ISA {

using namespace ckreg;
using namespace ckreg::cpu;

CKREG_INLINE Vec<float> tanh(Vec<float> x) {
  const Vec<float> size = absolute(x), small = decay(-2 * size);
  const Vec<float> far = (1 - small) / (1 + small);
  // Near zero that difference would lose its digits.
  const Vec<float> near =
      x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  return size >= 0.25f ? (x < 0 ? -far : far) : near;
}

CKREG_INLINE Vec<double> tanh(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_tanh(x[i]);
  return x;
}

template <class T>
CKREG_INLINE Vec<T> capped(Vec<T> x, T cap) {
  return cap == T(__builtin_inf()) ? x : cap * tanh(x * (1 / cap));
}

// These comparisons keep a NaN.
template <class T>
CKREG_INLINE Vec<T> at_most(Vec<T> x, T limit) {
  return x > limit ? splat(limit) : x;
}

template <class T>
CKREG_INLINE Vec<T> opened(const Nonlinearity& f, Vec<T> x) {
  x = at_most<T>(x, f.clamp);
  if (f.op == Op::silu)
    x = capped<T>(x, f.gate_cap) * sigmoid(T(f.alpha) * x);
  else if (f.op == Op::relu)
    x = x < 0 ? Vec<T>{} : x;
  else if (f.op == Op::gelu)
    x = activate<T, Op::gelu>(x);
  else if (f.op == Op::fast_gelu)
    x = activate<T, Op::fast_gelu>(x);
  return at_most<T>(f.square ? x * x : x, f.clamp_after);
}

template <class T>
void activate_row(const Layer& layer, const char* from, char* to, int64_t columns) {
  const Nonlinearity f = layer.nonlinearity;
  const T* const row = reinterpret_cast<const T*>(from);
  const T limit = lesser(f.clamp, f.clamp_after);
  for (int64_t i = 0; i < columns; i += kLanes<T>) {
    Vec<T> x = load(row + i), up{};
    if (f.gate == Gate::halves) up = load(row + columns + i);
    if (f.gate == Gate::interleaved) {
      const Vec<T> a = load(row + 2 * i), b = load(row + 2 * i + kLanes<T>);
      x = shuffle<every_other<0>>(a, b);
      up = shuffle<every_other<1>>(a, b);
    }
    x = opened<T>(f, x);
    if (f.gate != Gate::none)
      x *= capped<T>(-at_most(-at_most(up, limit), limit), f.up_cap) + T(f.shift);
    with_dtype(layer.hidden.type, [&]<DType kType>() {
      if constexpr (is_floating(kType))
        store_narrowed<T, kType>(reinterpret_cast<Storage<kType>*>(to) + i, x);
    });
  }
}

template <class T>
void add_row(const Layer& layer, const char* weight, const char* term, char* sums,
             int64_t columns) {
  Vec<T> factor{};
  with_dtype(layer.weights.type, [&]<DType kType>() {
    factor = splat(load_widened<T, kType>(reinterpret_cast<const Storage<kType>*>(weight), 1)[0]);
  });
  const T* const from = reinterpret_cast<const T*>(term);
  T* const to = reinterpret_cast<T*>(sums);
  for (int64_t i = 0; i < columns; i += kLanes<T>)
    store(to + i, multiply_add(factor, load(from + i), load(to + i)));
}

template <class T>
void store_row(const Layer& layer, const char* sums, char* y, int64_t columns) {
  const int64_t first = 0;
  const Matrix row{y, layer.y.type, {}, {&columns, &layer.y.column, 1}};
  store_lines<T>({row, &first, 1, {0, columns}}, reinterpret_cast<const T*>(sums), 0);
}

template <class T, class Params>
const TileCore& core_for(const Layer& layer, const Problem& product) {
  if constexpr (kSame<T, float>) return float_core<Params>(product, layer.activations == Op::int8);
  return kTileCore<T, Params>;
}

template <class T, class Params>
inline constexpr Routines kRoutines{core_for<T, Params>, activate_row<T>, add_row<T>, store_row<T>};

}  // namespace fused_moe::inline CKREG_ISA

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& up) {
  using namespace fused_moe;
  static_assert(Params::dtypes == (kPaired ? "bfloat16" : "all"));
  if constexpr (!kPaired)
    if (up.dtype(0) == DType::f64) return make_layer(up, kRoutines<double, Params>);
  return make_layer(up, kRoutines<float, Params>);
}
