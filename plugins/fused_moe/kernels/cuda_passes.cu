#include <new>

#include "cuda_nonlinearity.cuh"
#include "cuda_passes.h"

namespace fused_moe {
namespace {

using namespace ckreg;
using namespace ckreg::cuda;

constexpr int kSortThreads = 1024, kPassThreads = 128, kMostBlocks = 1 << 20;

// A block owns a range of experts, and reads every id twice: to count, and to place its own. So
// the blocks need nothing from one another, and one launch does.
template <class Id>
__global__ void __launch_bounds__(kSortThreads, 1)
    sort_choices(const Routing routing, int owned, uint32_t* counters, int64_t count) {
  __shared__ int next_row[kSortThreads], earlier_rows;
  let_next_kernel_start();
  const int first = blockIdx.x * owned, lane = threadIdx.x % 32;
  owned = lesser(owned, routing.experts - first);
  const auto for_each_choice = [&](auto visit) {
    constexpr int kAtOnce = 16;
    for (int start = threadIdx.x; start < routing.choices; start += kAtOnce * kSortThreads) {
      Id ids[kAtOnce];  // none is looked at until all have been asked for
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (start + i * kSortThreads < routing.choices)
          ids[i] = routing.id_as<Id>(start + i * kSortThreads);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (start + i * kSortThreads < routing.choices)
          visit(start + i * kSortThreads, routing.expert_named(ids[i]));
    }
  };
  const auto owns = [&](int expert) { return uint32_t(expert - first) < uint32_t(owned); };

  for (int64_t i = blockIdx.x * kSortThreads + threadIdx.x; i < count;
       i += gridDim.x * kSortThreads)
    counters[i] = 0;
  next_row[threadIdx.x] = earlier_rows = 0;
  __syncthreads();
  int earlier = 0;
  for_each_choice([&](int, int expert) {
    earlier += uint32_t(expert) < uint32_t(first);
    if (owns(expert)) atomicAdd(next_row + (expert - first), 1);
  });
  earlier = __reduce_add_sync(kWholeWarp, earlier);
  if (lane == 0 && earlier) atomicAdd(&earlier_rows, earlier);
  __syncthreads();

  if (threadIdx.x < 32) {
    if (first == 0 && lane == 0) routing.starts[0] = 0;
    for (int i = lane, start = earlier_rows; i - lane < owned; i += 32) {
      const int end = start + int(running_sum(next_row[i]));
      if (i < owned) routing.starts[first + i + 1] = end;
      next_row[i] = end - next_row[i];
      start = __shfl_sync(kWholeWarp, end, 31);
    }
  }
  __syncthreads();

  for_each_choice([&](int choice, int expert) {
    if (owns(expert)) {
      const int row = atomicAdd(next_row + (expert - first), 1);
      routing.rows[choice] = row, routing.tokens[row] = choice / routing.top_k;
    } else if (expert < 0 && first == 0) {
      routing.rows[choice] = -1;
    }
  });
}

__global__ void clear_counters(uint32_t* counters, int count) {
  let_next_kernel_start();
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
}

template <class Acc, int kRun>
CKREG_DEVICE void store_floats(const Acc (&run)[kRun], char* base, const Layout& layout,
                               int64_t row, int64_t column, int count) {
  visit_dtype<true>(layout.type, [&]<class T>(T) {
    if constexpr (!std::is_integral_v<T>)
      store_run(run, reinterpret_cast<T*>(base) + row * layout.row + column * layout.column,
                layout.column, count);
  });
}

template <class Acc>
__global__ void __launch_bounds__(kPassThreads)
    activate_rows(const Activation<Acc> f, const int32_t* rows, int64_t columns, bool interleaved,
                  const Acc* wide, int64_t pitch, char* hidden, const Layout layout) {
  const int64_t elements = *rows * columns;
  for (int64_t i = blockIdx.x * kPassThreads + threadIdx.x; i < elements;
       i += gridDim.x * kPassThreads) {
    int64_t row = i;
    const int64_t column = take_coordinate(row, columns);
    const Acc* const place = wide + row * pitch + (column << interleaved);
    Acc x[1] = {*place}, up[1] = {place[!f.gated ? 0 : interleaved ? 1 : columns]};
    f.template apply<false>(x, up);
    store_floats(x, hidden, layout, row, column, 1);
  }
}

struct Sum {
  const int32_t* rows;
  Terms terms;
  const char* weights;
  char* y;
  Layout of_weights, of_y;
  int64_t tokens, top_k, columns;
};

template <class Term>
constexpr int kTermRun = 16 / sizeof(Term);

// A warp takes a stretch of one token. Its lanes look up a term each, and then all add each term in
// turn. The routing weights are applied here, after the terms' rounding, so they lose nothing to
// it.
template <class Term>
__global__ void __launch_bounds__(kPassThreads) add_weighted_terms(const Sum sum) {
  using Acc = Accumulator<Term>;
  constexpr int kRun = kTermRun<Term>, kAtOnce = 8, kWarps = kPassThreads / 32;
  const int lane = threadIdx.x % 32, splits = sum.terms.splits;
  const int64_t across = ceil_div(sum.columns, 32 * kRun), count = sum.top_k * splits;
  for (int64_t stretch = blockIdx.x * kWarps + threadIdx.x / 32; stretch < sum.tokens * across;
       stretch += gridDim.x * kWarps) {
    int64_t token = stretch;
    const int64_t column = (take_coordinate(token, across) * 32 + lane) * kRun;
    const Term* const terms = reinterpret_cast<const Term*>(sum.terms.data) + column;
    Acc total[kRun] = {};
    for (int64_t first = 0; first < count; first += 32) {
      int64_t slot = lesser(first + lane, count - 1);
      const int64_t split = take_coordinate(slot, splits);
      Acc weight[1];
      load_run(weight, sum.of_weights.type, sum.weights,
               token * sum.of_weights.row + slot * sum.of_weights.column, 0, 1);
      wait_for_previous_kernel();
      const int row = __ldcg(sum.rows + token * sum.top_k + slot);
      const int64_t own = row < 0 || first + lane >= count
                              ? -1
                              : (split * sum.tokens * sum.top_k + row) * sum.terms.pitch;
      for (int next = 0; next < 32 && first + next < count; next += kAtOnce) {
        uint4 loaded[kAtOnce];
        Acc factors[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int64_t offset = __shfl_sync(kWholeWarp, own, next + i);
          factors[i] = __shfl_sync(kWholeWarp, own < 0 ? 0 : weight[0], next + i);
          loaded[i] = offset >= 0 && column < sum.columns
                          ? __ldcg(reinterpret_cast<const uint4*>(terms + offset))
                          : uint4{};
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Term* const values = reinterpret_cast<const Term*>(loaded + i);
#pragma unroll
          for (int j = 0; j < kRun; ++j) total[j] += factors[i] * Acc(values[j]);
        }
      }
    }
    if (column < sum.columns)
      store_floats(total, sum.y, sum.of_y, token, column,
                   lesser<int64_t>(kRun, sum.columns - column));
  }
}

template <class Term>
void launch_sum(const Sum& sum, bool overlaps, cudaStream_t stream) {
  const int64_t threads = sum.tokens * round_up(ceil_div(sum.columns, kTermRun<Term>), 32);
  cudaLaunchAttribute attribute = may_overlap(true);
  const dim3 grid(lesser<int64_t>(ceil_div(threads, kPassThreads), kMostBlocks));
  const cudaLaunchConfig_t config = {grid, dim3(kPassThreads), 0, stream, &attribute, overlaps};
  check(cudaLaunchKernelEx(&config, add_weighted_terms<Term>, sum));
}

}  // namespace

int64_t Arena::reserve(int64_t rows, int64_t row_bytes) {
  if (double(rows) * row_bytes > 0x1p58) throw std::bad_alloc();
  const int64_t place = bytes_;
  bytes_ += round_up(rows * row_bytes, 256);
  return place;
}

Passes::Passes(const Problem& down, const Layer& layer, Arena& arena)
    : layer_(layer),
      experts_(down.group(0).extent(kBatch)),
      choices_(down.group(0).extent(kM)),
      hidden_(down.group(0).extent(kN)),
      intermediate_(down.group(0).extent(kK)),
      starts_(arena.reserve(experts_ + 1, sizeof(int32_t))),
      tokens_(arena.reserve(choices_, sizeof(int32_t))),
      rows_(arena.reserve(choices_, sizeof(int32_t))) {
  require(greater(experts_, choices_) <= 1 << 30,
          "too many experts or choices: ", greater(experts_, choices_));
}

Routing Passes::routing(const uint64_t* addresses, char* workspace) const {
  const auto list = [&](int64_t place) { return reinterpret_cast<int32_t*>(workspace + place); };
  return {reinterpret_cast<const char*>(addresses[kIds]),
          layer_.ids,
          int(choices_),
          int(layer_.top_k),
          int(experts_),
          list(starts_),
          list(tokens_),
          list(rows_)};
}

void Passes::sort(const Routing& routing, uint32_t* counters, int64_t count,
                  cudaStream_t stream) const {
  // More blocks would read no less each, and would keep the next kernel from their multiprocessors.
  const int64_t wanted = lesser<int64_t>(choices_ / kSortThreads + 1, 32);
  const int owned = int(lesser<int64_t>(experts_ / wanted + 1, kSortThreads));
  const auto kernel = layer_.ids.type == DType::i64 ? sort_choices<int64_t> : sort_choices<int32_t>;
  kernel<<<greater<int64_t>(ceil_div(experts_, owned), 1), kSortThreads, 0, stream>>>(
      routing, owned, counters, count);
  check(cudaGetLastError());
}

void Passes::clear(uint32_t* counters, int count, cudaStream_t stream) const {
  clear_counters<<<1, 32, 0, stream>>>(counters, count);
  check(cudaGetLastError());
}

void Passes::activate(const Routing& routing, const char* wide, char* hidden,
                      cudaStream_t stream) const {
  const int blocks =
      lesser<int64_t>(ceil_div(choices_ * intermediate_, 4 * kPassThreads), kMostBlocks);
  const auto launch = [&]<class Acc>(Acc) {
    activate_rows<<<blocks, kPassThreads, 0, stream>>>(
        Activation<Acc>(layer_.nonlinearity), routing.starts + experts_, intermediate_,
        layer_.nonlinearity.gate == Gate::interleaved, reinterpret_cast<const Acc*>(wide),
        layer_.wide.row, hidden, layer_.hidden);
  };
  if (blocks) layer_.wide.type == DType::f64 ? launch(double()) : launch(float());
  check(cudaGetLastError());
}

void Passes::add_terms(const Routing& routing, const Terms& terms, const uint64_t* addresses,
                       bool overlaps, cudaStream_t stream) const {
  const Sum sum{routing.rows,
                terms,
                reinterpret_cast<const char*>(addresses[kWeights]),
                reinterpret_cast<char*>(addresses[kY]),
                layer_.weights,
                layer_.y,
                layer_.tokens,
                layer_.top_k,
                hidden_};
  if (terms.type == DType::f16) return launch_sum<Half>(sum, overlaps, stream);
  if (terms.type == DType::bf16) return launch_sum<BFloat>(sum, overlaps, stream);
  if (terms.type == DType::f32) return launch_sum<float>(sum, overlaps, stream);
  require(terms.type == DType::f64, "the layer has no terms of dtype code ", terms.type);
  launch_sum<double>(sum, overlaps, stream);
}

}  // namespace fused_moe
