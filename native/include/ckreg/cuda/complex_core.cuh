// The complex core. An element is worth four multiplications, which pays for loading each through
// a table of offsets, so any strides and any number of modes run at one speed. It multiplies tiles,
// or gives results that share nothing a thread or some blocks each.
#pragma once

#include "ckreg/complex.h"
#include "ckreg/cuda/gather_core.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda::complex {

constexpr int kThreads = 256;
constexpr int kSide = 4;                    // of a thread's sums
constexpr int kStep = 8;                    // of K
constexpr int kListedDepth = kThreads / 2;  // whose offsets are found at once

using DepthOffsets = int64_t[2][kListedDepth];

CKREG_DEVICE void list_depth(DepthOffsets& offsets, const Group& group, int64_t k, int64_t end) {
  const int side = threadIdx.x / kListedDepth, i = threadIdx.x % kListedDepth;
  if (k + i < end) offsets[side][i] = group.modes(side, kK).offset(k + i);
}

template <class T>
CKREG_DEVICE void multiply_add(Complex<T>& sum, Complex<T> a, Complex<T> b) {
  sum = {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
}
template <class T>
CKREG_DEVICE void multiply_add(Complex<T>& sum, T a, Complex<T> b) {
  sum = {fma(a, b.re, sum.re), fma(a, b.im, sum.im)};
}

template <class T>
CKREG_DEVICE Complex<T> finished(const Problem& problem, const Group& group, Complex<T> x,
                                 int64_t batch, int64_t m, int64_t n) {
  return apply_epilogue(problem, x, [&](int d) {
    const int64_t offset = group.modes(d, kBatch).offset(batch) + group.modes(d, kM).offset(m) +
                           group.modes(d, kN).offset(n);
    return group.base(d) + offset * size_of(problem.dtype(d));
  });
}

// One operand's part of a tile: `kLines` rows of A, or columns of B.
template <class Element, int kLines>
struct Operand {
  // The padding spreads a load along K over the banks.
  alignas(16) Element stages[2][kStep][kLines + 16 / sizeof(Element)];
  const Element* lines[kLines];
  int64_t in_result[kLines];

  CKREG_DEVICE void find(const Problem& problem, const Group& group, Side side, const Tile& tile) {
    const Axis axis = side == kA ? kM : kN;
    if (threadIdx.x >= (side == kA ? tile.rows : tile.columns)) return;
    const int64_t line = (side == kA ? tile.m : tile.n) + threadIdx.x;
    lines[threadIdx.x] = reinterpret_cast<const Element*>(group.base(side)) +
                         group.modes(side, kBatch).offset(tile.batch) +
                         group.modes(side, axis).offset(line);
    in_result[threadIdx.x] = group.modes(problem.e(), axis).offset(line);
  }

  // What lies outside the tile is left as it was, and reaches only sums that are not stored.
  CKREG_DEVICE void load(int stage, const int64_t* depth_offsets, int depth, int count,
                         bool along_k) {
    const int first_k = along_k ? threadIdx.x % kStep : threadIdx.x / kLines;
    const int first_line = along_k ? threadIdx.x / kStep : threadIdx.x % kLines;
    const int k_step = along_k ? 0 : kThreads / kLines, line_step = along_k ? kThreads / kStep : 0;
#pragma unroll 1
    for (int k = first_k, line = first_line; k < depth && line < count;
         k += k_step, line += line_step)
      copy_async<sizeof(Element)>(&stages[stage][k][line], lines[line] + depth_offsets[k],
                                  sizeof(Element));
  }
};

template <class T, class Left, int kRows>
struct TileMemory {
  static constexpr int kColumns = kThreads * kSide * kSide / kRows;

  Operand<Left, kRows> a;
  Operand<Complex<T>, kColumns> b;
  DepthOffsets depth_offsets;
  Tile tile;  // or it would take the registers of the sums
  int64_t words[ProblemParameter::kWords];
};

// Whether the tensor's neighbours along `first` are nearer than those along `second`.
CKREG_DEVICE bool is_nearer(const Group& group, int tensor, Axis first, Axis second) {
  const auto step = [&](Axis axis) {
    return uint64_t(magnitude(*group.modes(tensor, axis).stride));
  };
  return step(first) - 1 < step(second) - 1;  // a stride of zero is the furthest
}

template <class T, class Left, int kRows, class Scheduler>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    multiply_tiles(const __grid_constant__ ProblemParameter parameter, Scheduler scheduler) {
  using Memory = TileMemory<T, Left, kRows>;
  constexpr int kDown = kRows / kSide, kAcross = Memory::kColumns / kSide;  // threads
  extern __shared__ __align__(16) char complex_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(complex_memory);
  parameter.copy_words<kThreads>(memory.words);
  const Problem problem = parameter.view(Scheduler::kFlat, memory.words);

  const Tile& tile = memory.tile;
  for (int64_t index = blockIdx.x;; index += gridDim.x) {
    __syncthreads();
    Tile found;
    if (!scheduler.locate(problem, {kRows, Memory::kColumns, kRows}, index, found)) return;
    if (threadIdx.x == 0) memory.tile = found;
    Group group = problem.group(found.group);
    memory.a.find(problem, group, kA, found);
    memory.b.find(problem, group, kB, found);
    list_depth(memory.depth_offsets, group, 0, found.k_end);
    const bool a_along_k = is_nearer(group, kA, kK, kM), b_along_k = is_nearer(group, kB, kK, kN);
    // Neighbouring threads store neighbouring results.
    const bool down = is_nearer(group, problem.e(), kM, kN);
    const int row = down ? threadIdx.x % kDown : threadIdx.x / kAcross;
    const int column = down ? threadIdx.x / kDown : threadIdx.x % kAcross;

    // The step before the first only loads.
    Complex<T> sums[kSide][kSide] = {};
    __syncthreads();
#pragma unroll 1
    for (int64_t k = -kStep; k < tile.k_end; k += kStep) {
      const int stage = int(k) / kStep & 1;
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
      if (const int64_t next = k + kStep; next < tile.k_end) {
        const int listed = next & (kListedDepth - 1),
                  depth = lesser<int64_t>(kStep, tile.k_end - next);
        if (next && !listed) {
          list_depth(memory.depth_offsets, problem.group(tile.group), next, tile.k_end);
          __syncthreads();
        }
        memory.a.load(stage ^ 1, memory.depth_offsets[kA] + listed, depth, tile.rows, a_along_k);
        memory.b.load(stage ^ 1, memory.depth_offsets[kB] + listed, depth, tile.columns, b_along_k);
      }
      const int depth = k < 0 ? 0 : lesser<int64_t>(kStep, tile.k_end - k);
#pragma unroll 2
      for (int step = 0; step < depth; ++step) {
        Complex<T> columns[kSide];
#pragma unroll
        for (int j = 0; j < kSide; ++j)
          columns[j] = memory.b.stages[stage][step][column + j * kAcross];
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          const Left x = memory.a.stages[stage][step][row + i * kDown];
#pragma unroll
          for (int j = 0; j < kSide; ++j) multiply_add(sums[i][j], x, columns[j]);
        }
      }
    }

    group = problem.group(tile.group);
    Complex<T>* const e = reinterpret_cast<Complex<T>*>(group.base(problem.e())) +
                          group.modes(problem.e(), kBatch).offset(tile.batch);
    const bool has_steps = problem.step_count();
    const auto store = [&](int i, int j, auto value) {
      const int m = row + i * kDown, n = column + j * kAcross;
      if (m < tile.rows && n < tile.columns)
        e[memory.a.in_result[m] + memory.b.in_result[n]] = value(m, n);
    };
    Complex<T>
        waiting[kSide * kSide];  // in local memory, so that the epilogue's code is not repeated
#pragma unroll
    for (int at = 0; at < kSide * kSide; ++at) {
      const int i = at % kSide, j = at / kSide;
      if (has_steps)
        waiting[at] = sums[i][j];
      else
        store(i, j, [&](int, int) { return sums[i][j]; });
    }
#pragma unroll 1
    for (int at = 0; has_steps && at < kSide * kSide; ++at) {
      store(at % kSide, at / kSide, [&](int m, int n) {
        return finished(problem, group, waiting[at], tile.batch, tile.m + m, tile.n + n);
      });
    }
  }
}

// A thread for each batch, of a problem with one group, one row and one column.
template <class T, class Left>
__global__ void __launch_bounds__(kThreads, 4)
    sum_each(const __grid_constant__ ProblemParameter parameter, int64_t results, int64_t depth) {
  __shared__ int64_t words[ProblemParameter::kWords];
  __shared__ DepthOffsets depth_offsets;
  parameter.copy_words<kThreads>(words);
  __syncthreads();
  const Problem problem = parameter.view(false, words);
  const Group group = problem.group(0);
  const Modes in_a = group.modes(kA, kBatch), in_b = group.modes(kB, kBatch);
  const Modes in_e = group.modes(problem.e(), kBatch);
  const int64_t stride = int64_t(gridDim.x) * kThreads;
  bool listed = false;
  for (int64_t first = int64_t(blockIdx.x) * kThreads; first < results; first += stride) {
    const int64_t batch = first + threadIdx.x;
    const Left* a = reinterpret_cast<const Left*>(group.base(kA));
    const Complex<T>* b = reinterpret_cast<const Complex<T>*>(group.base(kB));
    Complex<T>* e = reinterpret_cast<Complex<T>*>(group.base(problem.e()));
    int64_t rest = lesser(batch, results - 1);
    for (int mode = 0; mode < in_e.rank; ++mode) {
      const int64_t at = mode + 1 < in_e.rank ? take_coordinate(rest, in_e.extent[mode]) : rest;
      a += at * in_a.stride[mode], b += at * in_b.stride[mode], e += at * in_e.stride[mode];
    }

    Complex<T> sum = {};
    for (int64_t k = 0; k < depth; k += kListedDepth) {
      if (!listed) {
        __syncthreads();
        list_depth(depth_offsets, group, k, depth);
        __syncthreads();
        listed = depth <= kListedDepth;
      }
      const int count = lesser<int64_t>(kListedDepth, depth - k);
#pragma unroll 4
      for (int i = 0; i < count; ++i)
        multiply_add(sum, a[depth_offsets[kA][i]], b[depth_offsets[kB][i]]);
    }
    if (batch < results)
      *e = problem.step_count() ? finished(problem, group, sum, batch, 0, 0) : sum;
  }
}

template <class T>
CKREG_DEVICE void store_result(const Problem& problem, int64_t batch, Complex<T> sum) {
  const Group group = problem.group(0);
  Complex<T>* const e = reinterpret_cast<Complex<T>*>(group.base(problem.e()));
  e[group.modes(problem.e(), kBatch).offset(batch)] = finished(problem, group, sum, batch, 0, 0);
}

// The same for long sums: a block for each of a batch's `splits`.
template <class T, class Left>
__global__ void __launch_bounds__(kThreads, 4)
    sum_together(const __grid_constant__ ProblemParameter parameter, int64_t results, int64_t depth,
                 int64_t splits, Complex<T>* partial) {
  __shared__ int64_t words[ProblemParameter::kWords];
  __shared__ Complex<T> of_warps[kThreads / 32];
  parameter.copy_words<kThreads>(words);
  const Problem problem = parameter.view(false, words);
  const int64_t share = round_up(ceil_div(depth, splits), kThreads);
  for (int64_t unit = blockIdx.x; unit < results * splits; unit += gridDim.x) {
    __syncthreads();
    const Group group = problem.group(0);
    const Modes in_a = group.modes(kA, kK), in_b = group.modes(kB, kK);
    int64_t batch = unit;
    const int64_t begin = take_coordinate(batch, splits) * share,
                  end = lesser(begin + share, depth);
    const Left* const a =
        reinterpret_cast<const Left*>(group.base(kA)) + group.modes(kA, kBatch).offset(batch);
    const Complex<T>* const b =
        reinterpret_cast<const Complex<T>*>(group.base(kB)) + group.modes(kB, kBatch).offset(batch);
    Complex<T> sum = {};
    if (in_a.rank == 1) {
      const int64_t a_step = *in_a.stride, b_step = *in_b.stride;
#pragma unroll 4
      for (int64_t k = begin + threadIdx.x; k < end; k += kThreads)
        multiply_add(sum, a[k * a_step], b[k * b_step]);
    } else {
      for (int64_t k = begin + threadIdx.x; k < end; k += kThreads)
        multiply_add(sum, a[in_a.offset(k)], b[in_b.offset(k)]);
    }

    for (int lane = 16; lane; lane /= 2) {
      sum.re += __shfl_xor_sync(kWholeWarp, sum.re, lane);
      sum.im += __shfl_xor_sync(kWholeWarp, sum.im, lane);
    }
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < kThreads / 32; ++warp) multiply_add(sum, T(1), of_warps[warp]);
      if (splits > 1)
        partial[unit] = sum;
      else
        store_result(problem, batch, sum);
    }
  }
}

template <class T>
__global__ void add_splits(const __grid_constant__ ProblemParameter parameter, int64_t results,
                           int64_t splits, const Complex<T>* partial) {
  const int64_t batch = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (batch >= results) return;
  Complex<T> sum = {};
#pragma unroll 16
  for (int64_t split = 0; split < splits; ++split)
    multiply_add(sum, T(1), partial[batch * splits + split]);
  store_result(parameter.view(false), batch, sum);
}

// The workspace holds the problem, if it is too long to be a parameter, and then `more_bytes`.
class TabledKernel : public Kernel {
 public:
  int64_t workspace_bytes() const override { return problem_bytes_ + more_bytes_; }

  void bind(const Buffers& buffers) const override {
    if (!workspace_bytes()) return;
    const DeviceScope scope(problem_);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    ProblemParameter::bind(problem_.at(buffers.addresses), addresses(), buffers.workspace, stream);
    bind_more(buffers.workspace + problem_bytes_, stream);
  }

 protected:
  explicit TabledKernel(const Problem& problem)
      : problem_(problem),
        problem_bytes_(round_up(ProblemParameter::table_bytes(problem, addresses()), 256)) {}

  virtual void bind_more(char*, cudaStream_t) const {}
  int64_t addresses() const { return problem_.header->groups * problem_.tensors(); }
  ProblemParameter parameter(const Buffers& buffers) const {
    return {problem_.at(buffers.addresses), addresses(), buffers.workspace};
  }

  const Problem problem_;
  const int64_t problem_bytes_;
  int64_t more_bytes_ = 0;
};

template <class Schedule, class T, class Left, int kRows>
class TilesKernel final : public TabledKernel {
  using Memory = TileMemory<T, Left, kRows>;

 public:
  explicit TilesKernel(const Problem& problem)
      : TabledKernel(problem), schedule_(problem, {kRows, Memory::kColumns, kRows}) {
    more_bytes_ = schedule_.table_bytes;
    allow_shared_memory(problem, multiply_tiles<T, Left, kRows, typename Schedule::Scheduler>,
                        sizeof(Memory));
  }

  void launch(const Buffers& buffers) const override {
    if (!schedule_.tiles) return;
    const DeviceScope scope(problem_);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const auto scheduler =
        schedule_.scheduler(problem_, buffers.workspace + problem_bytes_, stream);
    const unsigned blocks = lesser<int64_t>(schedule_.tiles, 1 << 30);
    multiply_tiles<T, Left, kRows>
        <<<blocks, kThreads, sizeof(Memory), stream>>>(parameter(buffers), scheduler);
    check(cudaGetLastError());
  }

 private:
  void bind_more(char* table, cudaStream_t stream) const override { schedule_.bind(table, stream); }

  const Schedule schedule_;
};

// The family's second word is the blocks for each sum, or zero for a thread.
template <class T, class Left>
class SumsKernel final : public TabledKernel {
 public:
  explicit SumsKernel(const Problem& problem)
      : TabledKernel(problem),
        results_(problem.group(0).extent(kBatch)),
        depth_(problem.group(0).extent(kK)),
        splits_(problem.header->family[1]),
        most_blocks_(32 * multiprocessors(problem)) {
    if (splits_ > 1) more_bytes_ = results_ * splits_ * sizeof(Complex<T>);
  }

  void launch(const Buffers& buffers) const override {
    if (!results_) return;
    const DeviceScope scope(problem_);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const ProblemParameter problem = parameter(buffers);
    const int64_t wanted = splits_ ? results_ * splits_ : ceil_div(results_, kThreads);
    const unsigned blocks = lesser(wanted, most_blocks_);
    auto* const partial = reinterpret_cast<Complex<T>*>(buffers.workspace + problem_bytes_);
    if (splits_)
      sum_together<T, Left>
          <<<blocks, kThreads, 0, stream>>>(problem, results_, depth_, splits_, partial);
    else
      sum_each<T, Left><<<blocks, kThreads, 0, stream>>>(problem, results_, depth_);
    if (splits_ > 1)
      add_splits<<<ceil_div(results_, 32), 32, 0, stream>>>(problem, results_, splits_, partial);
    check(cudaGetLastError());
  }

 private:
  const int64_t results_, depth_, splits_, most_blocks_;
};

// The family's first word is the height of a tile.
template <class Schedule, class T, class Left>
Kernel* make_typed(const Problem& problem) {
  if constexpr (!Schedule::Scheduler::kFlat) {
    if (has_no_reuse(problem.group(0))) return new SumsKernel<T, Left>(problem);
  }
  if (problem.header->family[0] == 16) return new TilesKernel<Schedule, T, Left, 16>(problem);
  return new TilesKernel<Schedule, T, Left, 64>(problem);
}

template <class Schedule>
Kernel* make_kernel(const Problem& problem) {
  validate_for_complex_cores(problem);
  const bool real = !is_complex(problem.dtype(kA));
  if (problem.dtype(kB) == DType::c128)
    return (real ? make_typed<Schedule, double, double>
                 : make_typed<Schedule, double, Complex<double>>)(problem);
  return (real ? make_typed<Schedule, float, float>
               : make_typed<Schedule, float, Complex<float>>)(problem);
}

}  // namespace ckreg::cuda::complex
