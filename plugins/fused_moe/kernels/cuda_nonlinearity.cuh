// The activation and its modifiers, on a thread's run of sums.
#pragma once

#include "ckreg/cuda/elements.cuh"
#include "layer.h"

namespace fused_moe {

template <class Acc>
struct Activation {
  ckreg::Op op;
  bool modified, gated, square;
  bool is_swiglu;  // a gate of SiLU, with at most `alpha`, `clamp` and `shift`
  Acc alpha, gate_cap, up_cap, clamp, clamp_after, shift;

  explicit Activation(const Nonlinearity& f)
      : op(f.op),
        modified(f.modified),
        gated(f.gate != ckreg::Gate::none),
        square(f.square),
        is_swiglu(gated && op == ckreg::Op::silu && !square && f.gate_cap == INFINITY &&
                  f.up_cap == INFINITY && f.clamp_after == INFINITY),
        alpha(f.alpha),
        gate_cap(f.gate_cap),
        up_cap(f.up_cap),
        clamp(f.clamp),
        clamp_after(f.clamp_after),
        shift(f.shift) {}

  // The result replaces `x`. A few bits may be lost `kQuickly`, if it is then rounded to 16.
  template <bool kQuickly, int kRun>
  CKREG_DEVICE void apply(Acc (&x)[kRun], Acc (&up)[kRun]) const {
    using namespace ckreg;
    using namespace ckreg::cuda;
    const auto each = [](Acc(&run)[kRun], auto function) {
#pragma unroll
      for (Acc& v : run) v = function(v);
    };
    const auto at_most = [](Acc v, Acc limit) { return v > limit ? limit : v; };  // keeps a NaN
    const auto capped = [](Acc v, Acc cap) {
      return cap * tanh(v * (kQuickly ? ckreg::cuda::reciprocal(cap) : 1 / cap));
    };
    const auto sigmoid = [&](Acc v) {
      if constexpr (kQuickly)
        return reciprocal(1 + two_to_the(v * (alpha * float(SigmoidGate::kMinusLog2E))));
      else
        return 1 / (1 + exp(-alpha * v));
    };

    if (modified) each(x, [&](Acc v) { return at_most(v, clamp); });
    if (op != Op::silu) {
      cuda::apply(op, Acc(1), Acc(1), x, up);
    } else if (gate_cap != Acc(INFINITY)) {
      each(x, [&](Acc v) { return capped(v, gate_cap) * sigmoid(v); });
    } else {
      each(x, [&](Acc v) { return v * sigmoid(v); });
    }
    if (square) each(x, [](Acc v) { return v * v; });
    if (!gated) return;
    if (modified) {
      const Acc limit = lesser(clamp, clamp_after);
      each(x, [&](Acc v) { return at_most(v, clamp_after); });
      each(up, [&](Acc v) { return -at_most(-at_most(v, limit), limit); });
      if (up_cap != Acc(INFINITY)) each(up, [&](Acc v) { return capped(v, up_cap); });
      each(up, [&](Acc v) { return v + shift; });
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] *= up[i];
  }

  // The same as `apply<true>`, in the fewest instructions.
  template <int kRun>
  CKREG_DEVICE void apply_swiglu(float (&x)[kRun], float (&up)[kRun]) const {
    using namespace ckreg::cuda;
    if (modified) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x[i]) : "f"(clamp));
        asm("{ min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2; }"
            : "+f"(up[i])
            : "f"(clamp), "f"(-clamp));
        up[i] += shift;
      }
    }
    // No two share a reciprocal, or a row's bits would depend on where the sort happens to put it.
    const float factor = alpha * float(SigmoidGate::kMinusLog2E);
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = x[i] * reciprocal(1 + two_to_the(x[i] * factor)) * up[i];
  }
};

}  // namespace fused_moe
