// For contractions that memory bounds, in any order of indices and at any alignment.
//
// A tile is a box: a range of every mode. A block reads A and B and writes E each in the order of
// its own memory, and the elements change order in shared memory, on their way through the tensor
// cores. float32 is multiplied and summed in float64.
#pragma once

#include <stdexcept>

#include "ckreg/cuda/box_plan.h"
#include "ckreg/cuda/box_warp.cuh"
#include "ckreg/cuda/runtime.h"
#include "ckreg/cuda/unaligned.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda::box {

constexpr int32_t kOutside = -(1 << 24);  // makes any sum of places negative, which means spare

// A thread's part in moving one tensor's box.
class Mover {
 public:
  // The block must meet at a barrier before the first move.
  CKREG_DEVICE Mover(const Walk& walk, char* memory) {
    const Digits& digits = walk.digits;
    for (int line = threadIdx.x; line < walk.lines; line += kThreads)
      reinterpret_cast<Place*>(memory + walk.table)[line] =
          digits.place(line, walk.line_digits, digits.count);
    const uint32_t line = quotient<uint32_t>(threadIdx.x, walk.line_length);
    own_ = digits.place(threadIdx.x - line * walk.line_length, 0, walk.line_digits);
    own_.shared += walk.start;
    stride_ = quotient<uint32_t>(kThreads, walk.line_length);
    first_line_ = line < stride_ ? line : walk.lines;
  }

  // Elements with one of the `marks` become zeros.
  template <int kSize>
  CKREG_DEVICE void load(const Walk& walk, const char* corner, uint32_t marks, char* memory) const {
    const Place* table = reinterpret_cast<const Place*>(memory + walk.table);
    corner += own_.global;
    if (kSize == 2 && walk.width == 2) {
      load_halves(table, walk.lines, corner, marks, memory);
    } else if (kSize <= 4 && walk.width == 4) {
      load_async<4>(table, walk.lines, corner, marks, memory);
    } else if (walk.width == 8) {
      load_async<8>(table, walk.lines, corner, marks, memory);
    } else {
      load_async<16>(table, walk.lines, corner, marks, memory);
    }
  }

  template <int kLeastSize>
  CKREG_DEVICE void store(const Plan& plan, char* corner, const char* memory) const {
    const Walk& walk = plan.walk[kResult];
    const Place* table = reinterpret_cast<const Place*>(memory + walk.table);
    if (kLeastSize <= 4 && plan.run_bytes) {
      return walk.width == 2 ? store_runs<uint16_t>(table, plan, corner, memory)
                             : store_runs<uint32_t>(table, plan, corner, memory);
    }
    corner += own_.global, memory += own_.shared;
    if (kLeastSize == 2 && walk.width == 2) {
      store_as<uint16_t>(table, walk.lines, corner, memory);
    } else if (kLeastSize <= 4 && walk.width == 4) {
      store_as<uint32_t>(table, walk.lines, corner, memory);
    } else if (walk.width == 8) {
      store_as<uint2>(table, walk.lines, corner, memory);
    } else {
      store_as<uint4>(table, walk.lines, corner, memory);
    }
  }

 private:
  // A thread's next lines. Past the end they are the last one again.
  template <int kCount>
  CKREG_DEVICE void look_up(Place (&places)[kCount], const Place* table, int first,
                            int lines) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) places[i] = table[lesser(first + i * stride_, lines - 1)];
  }

  template <int kWidth>
  CKREG_DEVICE void load_async(const Place* table, int lines, const char* corner, uint32_t marks,
                               char* memory) const {
#pragma unroll 1
    for (int first = first_line_; first < lines; first += 4 * stride_) {
      Place places[4];
      look_up(places, table, first, lines);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t shared = own_.shared + places[i].shared;
        if (first + i * stride_ < lines)
          copy_or_zero<kWidth>(memory + (shared & ~kMarks), corner + places[i].global,
                               shared & marks);
      }
    }
  }

  // No asynchronous copy is this narrow, so many wait in registers at once.
  CKREG_DEVICE void load_halves(const Place* table, int lines, const char* corner, uint32_t marks,
                                char* memory) const {
    constexpr int kAtOnce = 12;
#pragma unroll 1
    for (int first = first_line_; first < lines; first += kAtOnce * stride_) {
      Place places[kAtOnce];
      look_up(places, table, first, lines);
      uint16_t values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = __ldg(reinterpret_cast<const uint16_t*>(corner + places[i].global));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t shared = own_.shared + places[i].shared;
        *reinterpret_cast<uint16_t*>(memory + (shared & ~kMarks)) = shared & marks ? 0 : values[i];
      }
    }
  }

  template <class Element>
  CKREG_DEVICE void store_as(const Place* table, int lines, char* corner,
                             const char* memory) const {
#pragma unroll 1
    for (int first = first_line_; first < lines; first += 4 * stride_) {
      Place places[4];
      look_up(places, table, first, lines);
      Element values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = *reinterpret_cast<const Element*>(memory + places[i].shared);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + i * stride_ < lines)
          *reinterpret_cast<Element*>(corner + places[i].global) = values[i];
    }
  }

  // Sectors that are written in parts are slow, so only a run's ends are.
  template <class Element>
  CKREG_DEVICE void store_runs(const Place* table, const Plan& plan, char* corner,
                               const char* memory) const {
#pragma unroll 1
    for (int line = first_line_; line < plan.walk[kResult].lines; line += stride_) {
      const Place place = table[line];
      char* const run = corner + place.global;
      const int lead = reinterpret_cast<uint64_t>(run) % 16, offset = own_.global - lead;
      const int shared = own_.shared + place.shared - lead;
      const Chunk* const chunks = reinterpret_cast<const Chunk*>(memory + (shared & -16));
      store_part<Element>(run + offset, shifted(chunks[0], chunks[1], shared % 16), -offset,
                          plan.run_bytes - offset);
    }
  }

  Place own_;
  int first_line_, stride_;
};

struct Corners {
  char* at[3];
  uint32_t marks;

  // Moves to the box that `index` numbers among these cuts.
  CKREG_DEVICE void advance(const Plan& plan, uint32_t index, int first_cut, int last_cut) {
#pragma unroll 1
    for (int i = first_cut; i < last_cut; ++i) {
      const Plan::Cut& cut = plan.cuts[i];
      const uint32_t rest = quotient(index, cut.count), coordinate = index - rest * cut.count;
      const uint32_t start = lesser(coordinate * cut.span, cut.last);
      if (coordinate + 1 == cut.count) marks |= cut.marks;
#pragma unroll
      for (int tensor = 0; tensor < 3; ++tensor) at[tensor] += start * cut.stride[tensor];
      index = rest;
    }
  }
};

// Writes a warp's sums where the result's walk will find them.
template <class T, class Operand>
CKREG_DEVICE void stage_as(const Plan& plan, const Warp<Operand>& warp, const Unit& unit,
                           char* memory) {
  const auto table = [&](int axis) {
    return reinterpret_cast<const int32_t*>(memory + plan.axis_table[axis]);
  };
  const int lane = threadIdx.x % 32, base = plan.walk[kResult].start + table(kBatch)[unit.batch];
  int32_t rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = base + table(kM)[unit.m + 8 * i + lane / 4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (8 * j >= unit.columns) break;
    const int2 columns = *reinterpret_cast<const int2*>(table(kN) + unit.n + 8 * j + lane % 4 * 2);
    Pair<T> pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = rounded<T>(warp.sums[i / 2][j][i % 2 * 2], warp.sums[i / 2][j][i % 2 * 2 + 1]);
    const auto at = [&](int i, int32_t column) { return memory + greater(rows[i] + column, 0); };
    if (sizeof(T) < 8 && plan.paired) {
#pragma unroll
      for (int i = 0; i < 4; ++i) *reinterpret_cast<Pair<T>*>(at(i, columns.x)) = pairs[i];
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<T*>(at(i, columns.x)) = pairs[i].first;
        *reinterpret_cast<T*>(at(i, columns.y)) = pairs[i].second;
      }
    }
  }
}

// A sum that was taken first is float32, whatever the result is.
template <class T>
CKREG_DEVICE void stage(const Plan& plan, const Warp<T>& warp, const Unit& unit, char* memory) {
  if constexpr (sizeof(T) == 4) {
    if (plan.result == DType::f16) return stage_as<Half>(plan, warp, unit, memory);
    if (plan.result == DType::bf16) return stage_as<BFloat>(plan, warp, unit, memory);
  }
  stage_as<T>(plan, warp, unit, memory);
}

// Only with several chunks of K do sums stay in registers during a load.
template <class T, bool kChunked>
CKREG_DEVICE void run_block(const Plan& plan, char* memory) {
  constexpr int kSize = sizeof(T), kLeastResult = kSize == 8 ? 8 : 2;
  const Mover a(plan.walk[kA], memory), b(plan.walk[kB], memory), e(plan.walk[kResult], memory);
#pragma unroll 1
  for (int axis = 0; axis < 3; ++axis)
    for (int i = threadIdx.x; i < (axis ? (plan.spans[axis] + kUnit - 1) & -kUnit : plan.spans[0]);
         i += kThreads)
      reinterpret_cast<int32_t*>(memory + plan.axis_table[axis])[i] =
          i < plan.spans[axis] ? plan.axes[axis].place(i, 0, plan.axes[axis].count).shared
                               : kOutside;
  // The padding of K stays zero.
  for (int i = threadIdx.x * 16; i < plan.operand_bytes; i += kThreads * 16)
    *reinterpret_cast<uint4*>(memory + i) = {};
  __syncthreads();

  const uint32_t down = (plan.spans[kM] + kUnit - 1) / kUnit,
                 across = (plan.spans[kN] + kUnit - 1) / kUnit,
                 units = plan.spans[0] * down * across;
  const uint32_t chunks = kChunked ? plan.chunks : 1;
  Warp<T> warp;
  char* finished = nullptr;  // where the staged result goes
  for (uint32_t tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      Corners corners = {};
#pragma unroll
      for (int tensor = 0; tensor < 3; ++tensor)
        corners.at[tensor] = reinterpret_cast<char*>(plan.address[tensor]);
      corners.advance(plan, tile, plan.depth_cuts, plan.cut_count);
      if (kChunked) corners.advance(plan, chunk, 0, plan.depth_cuts);
      const uint32_t marks = kChunked ? corners.marks : 0;
      const bool first = tile == blockIdx.x && chunk == 0;
      if (first || !plan.operand[kA].stays)
        a.load<kSize>(plan.walk[kA], corners.at[kA], marks, memory);
      if (first || !plan.operand[kB].stays)
        b.load<kSize>(plan.walk[kB], corners.at[kB], marks, memory);
      // The last tile leaves while this one arrives.
      if (finished) e.store<kLeastResult>(plan, finished, memory);
      finished = chunk + 1 == chunks ? corners.at[kResult] : nullptr;
      wait_for_copies();
      __syncthreads();

      // With several chunks, a warp has one unit at most.
      for (uint32_t index = threadIdx.x / 32; index < units; index += kWarps) {
        const uint32_t rest = quotient(index, across), batch = quotient(rest, down);
        const int m = (rest - batch * down) * kUnit, n = (index - rest * across) * kUnit;
        const Unit unit = {int(batch), m, n, plan.spans[kM] - m, plan.spans[kN] - n};
        if (chunk == 0) warp = {};
        warp.multiply(plan, unit, memory);
        if (chunk + 1 == chunks) stage(plan, warp, unit, memory);
      }
      __syncthreads();
    }
  }
  if (finished) e.store<kLeastResult>(plan, finished, memory);
}

#ifdef __CUDACC__
template <class T, bool kChunked>
static __global__ void __launch_bounds__(kThreads, blocks_for(sizeof(T), kChunked))
    box_kernel(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(128) char box_memory[];
  run_block<T, kChunked>(plan, box_memory);
}

// The family's words are the alignments of A, B and E.
template <class T>
class BoxKernel final : public Kernel {
 public:
  explicit BoxKernel(const Problem& problem) : problem_(problem) {
    Shape shape(problem, problem.header->family);
    if (shape.modes.size() > kMostModes) throw std::invalid_argument("a box has too many indices");
    choose_spans(shape, multiprocessors(problem));
    plan_ = Planner(shape).plan();
    plan_.result = problem.dtype(kResult);
    constexpr int kMostBytes = 227 * 1024;
    // Wider sums leave room for two blocks either way.
    kernel_ = plan_.chunks > 1 ? box_kernel<T, true> : box_kernel<T, (sizeof(T) > 2)>;
    allow_shared_memory(problem, kernel_, kMostBytes);
    const int fitting = lesser(blocks_for(sizeof(T), plan_.chunks > 1),
                               (kMostBytes + 1024) / (plan_.shared_bytes + 1024));
    const int64_t resident = multiprocessors(problem) * greater(fitting, 1);
    blocks_ = lesser<int64_t>(plan_.tiles, resident);
  }

  void launch(const Buffers& buffers) const override {
    Plan plan = plan_;
    std::copy_n(buffers.addresses, 3, plan.address);
    const DeviceScope scope(problem_);
    kernel_<<<blocks_, kThreads, plan.shared_bytes, cudaStream_t(buffers.stream)>>>(plan);
    check(cudaGetLastError());
  }

 private:
  Problem problem_;
  Plan plan_;
  void (*kernel_)(Plan);
  int blocks_;
};

template <class Params>
Kernel* make_kernel(const Problem& problem) {
  const DType dtype = problem.dtype(0), result = problem.dtype(problem.e());
  if (problem.tensors() == 3 && !problem.step_count() && problem.header->k_batch == 1 &&
      problem.dtype(1) == dtype && (result == dtype || (dtype == DType::f32 && is_half(result)))) {
    if (dtype == DType::f16) return new BoxKernel<Half>(problem);
    if (dtype == DType::bf16) return new BoxKernel<BFloat>(problem);
    if (dtype == DType::f32) return new BoxKernel<float>(problem);
    if (dtype == DType::f64) return new BoxKernel<double>(problem);
  }
  throw std::invalid_argument("the box core takes a plain product, in the dtypes that it lists");
}
#endif

}  // namespace ckreg::cuda::box
