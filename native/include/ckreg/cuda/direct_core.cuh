// The direct core: contractions with little reuse, as one pass at the speed of memory.
#pragma once

#include "ckreg/cuda/direct_kernel.cuh"
#include "ckreg/cuda/direct_writer.h"
#include "ckreg/cuda/runtime.h"
#include "ckreg/kernel.h"
#include "ckreg/validate.h"

namespace ckreg::cuda::direct {

using Entry = void (*)(Plan);

template <class Params, class A, class B, int kVariant = 0>
Entry entry_of(int variant) {
  if constexpr (kVariant < kVariantCount) {
    if constexpr (is_compiled(kVariant, sizeof(A), sizeof(B)))
      if (variant == kVariant) return direct_kernel<Params, A, B, kVariant>;
    return entry_of<Params, A, B, kVariant + 1>(variant);
  }
  return nullptr;
}

template <class Params>
Entry entry_of(DType a, DType b, int variant) {
  using enum DType;
  if (a == f16 && b == f16) return entry_of<Params, Half, Half>(variant);
  if (a == f16 && b == f32) return entry_of<Params, Half, float>(variant);
  if (a == bf16 && b == bf16) return entry_of<Params, BFloat, BFloat>(variant);
  if (a == bf16 && b == f32) return entry_of<Params, BFloat, float>(variant);
  if (a == f32 && b == f32) return entry_of<Params, float, float>(variant);
  if (a == f64 && b == f64) return entry_of<Params, double, double>(variant);
  throw std::invalid_argument("the direct core does not multiply these dtypes");
}

// Being a template, it is compiled only for the row that names it.
template <class Params>
class DirectKernel final : public Kernel {
 public:
  explicit DirectKernel(const Problem& problem) : problem_(problem) {
    validate_for_cores(problem);
    std::vector<Shape> shapes = {Shape(problem)};
    if (!shapes[0].results) return;
    if (!shapes[0].b_is_one && shapes[0].dtype[kA] == shapes[0].dtype[kB]) {
      shapes.push_back(shapes[0]);
      shapes.back().exchange_operands();
    }
    const Card card = {multiprocessors(problem),
                       attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
    const Found found = search(shapes, card, Weights());
    const Shape& shape = *found.draft.shape;
    const Writer writer(problem, found);
    plan_ = writer.plan(), totals_ = writer.totals();
    std::copy_n(shape.slot, 3, slots_);
    blocks_ = int(lesser<int64_t>(plan_.units, found.blocks * card.multiprocessors));
    shared_bytes_ = found.draft.shared_bytes(), sum_size_ = shape.sum_size();
    entry_ = entry_of<Params>(shape.dtype[kA], shape.dtype[kB], found.draft.variant);
    // The most that any plan needs, since they all share the attribute.
    allow_shared_memory(problem, entry_, card.shared_bytes / 2);
  }

  int64_t workspace_bytes() const override {
    return plan_.splits > 1 ? plan_.splits * plan_.split_stride : 0;
  }

  void launch(const Buffers& buffers) const override {
    if (!blocks_) return;
    const DeviceScope scope(problem_);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    Plan plan = plan_;
    for (int tensor = 0; tensor < 3; ++tensor)
      plan.rows[tensor].address = buffers.addresses[slots_[tensor]];
    if (plan.b_is_one) plan.rows[kB].address = 0;
    if (plan.splits > 1) plan.rows[kResult].address = uint64_t(buffers.workspace);
    place_ds(plan.epilogue, buffers);
    entry_<<<blocks_, kThreads, shared_bytes_, stream>>>(plan);
    check(cudaGetLastError());
    if (plan.splits == 1) return;

    Totals totals = totals_;
    totals.sums = uint64_t(buffers.workspace), totals.address = buffers.addresses[problem_.e()];
    place_ds(totals.epilogue, buffers);
    const auto add = sum_size_ == 8 ? direct_totals<Params, double> : direct_totals<Params, float>;
    const int64_t blocks = ceil_div(totals.elements, 1 << totals.lane_bits);
    add<<<blocks, kThreads, kThreads * sum_size_, stream>>>(totals);
    check(cudaGetLastError());
  }

 private:
  int attribute(cudaDeviceAttr name) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, int(problem_.header->device)));
    return value;
  }

  void place_ds(Epilogue& epilogue, const Buffers& buffers) const {
    for (int d = 0; d < epilogue.d_count; ++d)
      epilogue.ds[d].address = buffers.addresses[problem_.first_d() + d];
  }

  Problem problem_;
  Plan plan_ = {};
  Totals totals_ = {};
  Entry entry_ = nullptr;
  int slots_[3] = {}, blocks_ = 0, shared_bytes_ = 0, sum_size_ = 0;
};

}  // namespace ckreg::cuda::direct
