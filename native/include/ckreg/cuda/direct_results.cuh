// Adds the parts of the direct core's sums, applies the epilogue, and stores element by element.
#pragma once

#include "ckreg/cuda/direct_instructions.cuh"

namespace ckreg::cuda::direct {

// Adds the images of a tile into the first, sixteen at a time.
template <class Acc>
CKREG_DEVICE void fold_images(const Plan& plan) {
  const uint32_t data = plan.rows[kResult].data;
#pragma unroll 1
  for (uint32_t images = plan.images; images > 1;) {
    const uint32_t end = images * plan.image_bytes;
    images = (images + 15) / 16;
    const uint32_t apart = images * plan.image_bytes;
#pragma unroll 1
    for (uint32_t first = threadIdx.x * sizeof(Acc); first < apart;
         first += kThreads * sizeof(Acc)) {
      Acc sum = 0;
#pragma unroll 1
      for (uint32_t at = first; at < end; at += 4 * apart) {
        Acc parts[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          parts[i] = at + i * apart < end ? shared<Acc>(data + at + i * apart) : 0;
        sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
      }
      shared<Acc>(data + first) = sum;
    }
    __syncthreads();
  }
}

// Applies the steps to some sums, and stores those whose address is not zero.
// `locate(d, offsets)` says where they lie in a D.
template <class Acc, int kCount>
CKREG_DEVICE void finish(const Epilogue& epilogue, Acc (&x)[kCount],
                         const uint64_t (&addresses)[kCount], auto locate) {
#pragma unroll 1
  for (int i = 0, next = 0; i < epilogue.step_count; ++i) {
    const Step& step = epilogue.steps[i];
    Acc d[kCount] = {};
    if (step.reads_tensor()) {
      int64_t offsets[kCount];
      locate(next, offsets);
      const Epilogue::D& tensor = epilogue.ds[next++];
      visit_dtype<true>(tensor.dtype, [&]<class T>(T) {
#pragma unroll
        for (int j = 0; j < kCount; ++j)
          if (addresses[j]) d[j] = convert<Acc>(global<T>(tensor.address + offsets[j] * sizeof(T)));
      });
    }
    apply(step.op, Acc(step.alpha), Acc(step.beta), x, d);
  }
  visit_dtype<true>(epilogue.dtype, [&]<class T>(T) {
    if constexpr (!std::is_integral_v<T>) {
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        if (addresses[j]) global<T>(addresses[j]) = convert<T>(x[j]);
    }
  });
}

// For a tile that shared memory holds as sums.
template <class Acc>
CKREG_DEVICE void finish_tile(const Plan& plan, const Visit& visit) {
  constexpr int kCount = 16 / sizeof(Acc);
  const Rows& rows = plan.rows[kResult];
  const uint32_t elements = rows.count * rows.elements.value, size = size_of(plan.epilogue.dtype);
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < elements; first += kCount * kThreads) {
    Acc x[kCount];
    uint64_t addresses[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      uint32_t index = lesser(first + j * kThreads, elements - 1);
      const uint32_t along = rows.elements.take(index);
      const Row row = shared<Row>(rows.table + index * sizeof(Row));
      const bool inside = first + j * kThreads < elements &&
                          along * sizeof(Acc) < visit.length[kResult] &&
                          !((row.coordinates + visit.bias) & plan.guards & ~kVoidGuards);
      x[j] = shared<Acc>(rows.data + row.shared + along * sizeof(Acc));
      addresses[j] = inside ? visit.address[kResult] + row.global + along * size : 0;
    }
    finish(plan.epilogue, x, addresses, [&](int d, int64_t (&offsets)[kCount]) {
      uint32_t rest[kCount];
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        rest[j] = first + j * kThreads, offsets[j] = visit.d_offset[d];
#pragma unroll 1
      for (int m = 0; m < plan.kept_rank; ++m)
#pragma unroll
        for (int j = 0; j < kCount; ++j)
          offsets[j] += plan.box[m].take(rest[j]) * plan.epilogue.ds[d].stride[m];
    });
  }
}

// Adds the splits in a fixed order, so the bits never vary.
template <class Params, class Acc>
static __global__ void __launch_bounds__(kThreads)
    direct_totals(const __grid_constant__ Totals totals) {
  const int lanes = 1 << totals.lane_bits, share = threadIdx.x >> totals.lane_bits;
  const int64_t element = int64_t(blockIdx.x) * lanes + (threadIdx.x & (lanes - 1));
  Acc x[1] = {};
  if (element < totals.elements) {
#pragma unroll 4
    for (int64_t split = share; split < totals.splits; split += kThreads >> totals.lane_bits)
      x[0] += global<Acc>(totals.sums + (split * totals.elements + element) * sizeof(Acc));
  }
#pragma unroll 1
  for (int half = kThreads / 2; half >= lanes; half /= 2) {
    if (threadIdx.x / half == 1) shared<Acc>(threadIdx.x * sizeof(Acc)) = x[0];
    __syncthreads();
    if (threadIdx.x < half) x[0] += shared<Acc>((threadIdx.x + half) * sizeof(Acc));
  }
  if (share || element >= totals.elements) return;
  const Modes modes = {totals.extent, totals.stride, greater(totals.rank, 1)};
  const uint64_t addresses[] = {totals.address + modes.offset(element)};
  finish(totals.epilogue, x, addresses, [&](int d, int64_t (&offsets)[1]) {
    offsets[0] = Modes{totals.extent, totals.epilogue.ds[d].stride, modes.rank}.offset(element);
  });
}

}  // namespace ckreg::cuda::direct
