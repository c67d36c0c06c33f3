// For a contraction that B and E are contiguous along different modes of N, so that no flat tile
// suits both. A tile is a stack of small products, one for each step along E's contiguous mode.
// A thread has the same places in each of them, and so whole runs of E in its registers.
//
// M, N and K have one mode each. B is contiguous along N, and E along the batch's first mode.
// The family's first word says whether the Ds vary along M, and not along N.
#pragma once

#include "ckreg/cuda/runtime.h"
#include "ckreg/cuda/tile_scheduler.cuh"
#include "ckreg/cuda/tma_work_tile.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda {

constexpr int kStackThreads = 3 * kWarpgroup;
constexpr int kStackHeight = 16;  // products, which make a sector of a 16-bit E
constexpr int kStackRows = 16;    // of each of the two consumers
constexpr int kStageLayers = 4, kStackParts = kStackHeight / kStageLayers;

struct Stack {
  int batch, m, n;
  int layers, rows, columns;
};

// The tile scheduler sees a stack's layers as one batch, and its columns as one column. Stacks that
// run together are then neighbours in B and in E, whose lines they share through L2.
struct StackGrid {
  int height, n, k;
  int width;    // the same for every stack, so that they keep in step
  int storeys;  // stacks in the height
  BatchedScheduler scheduler;

  static CKREG_INLINE TileShape shape() { return {2 * kStackRows, 1, 2 * kStackRows}; }

  explicit StackGrid(const Group& group)
      : height(int(group.words[0])),
        n(int(group.extent(kN))),
        k(int(group.extent(kK))),
        width(int(round_up(ceil_div(n, ceil_div(n, kBoxRows)), 8))),
        storeys(int(ceil_div(height, kStackHeight))),
        scheduler(BatchedScheduler::of(storeys * (group.extent(kBatch) / height), group.extent(kM),
                                       ceil_div(n, width), k, shape())) {}

  CKREG_INLINE int64_t count() const { return scheduler.tiles; }

  CKREG_INLINE Stack at(int64_t index) const {
    Tile tile = scheduler.tile(shape(), index);
    const int layer = int(take_coordinate(tile.batch, storeys)) * kStackHeight;
    const int column = int(tile.n) * width;
    return {.batch = int(tile.batch) * height + layer,
            .m = int(tile.m),
            .n = column,
            .layers = lesser(kStackHeight, height - layer),
            .rows = tile.rows,
            .columns = lesser(width, n - column)};
  }
};

// What the scheduler warps work out for the consumers.
template <class T>
struct StackWork {
  // The epilogue's affine steps, for each layer of each column or, if a D varies along M, of each
  // row. The padding spreads them over the banks.
  alignas(16) Affine affine[kBoxRows][kStackHeight + 2];
  Stack stack;
  T* start;  // in E
};

// A stage is some layers of B, for a step of K. The step's A arrives with its first stage.
template <class T, int kStages>
struct StackMemory {
  static_assert(kStages <= kStackParts + 1, "or A would be overwritten while in use");
  char a[2][kBoxBytes], b[kStages][kStageLayers][kBoxBytes];
  StackWork<T> work_tiles[2];
  Barrier full[kStages], empty[kStages], planned[2], done[2];
  int64_t words[ProblemParameter::kWords];
};

using StackSums = float[kStackParts][kStageLayers][kStackRows / 2];

// A whole warp calls this: a lane for each layer of B, and one for A.
template <class T, int kStages>
CKREG_DEVICE void load_stacks(StackMemory<T, kStages>& memory, const StackGrid& grid,
                              const GroupMaps& maps, const Dimensions& dimensions) {
  const int lane = threadIdx.x % 32;
  const Side side = lane < kStackHeight ? kB : kA;
  const bool transposed = maps.facts.transposed[side];
  PipelineState<kStages> at;
  PipelineState<2> step;
  for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x) {
    const Stack stack = grid.at(index);
    Corner corner =
        corner_at(dimensions.of[side], stack.batch + (side == kB ? lane : 0), stack.m, stack.n);
    for (int k = 0; k < grid.k; k += kTmaStep, step.next()) {
      corner.at[0] = transposed ? corner.at[0] : k, corner.at[1] = transposed ? k : corner.at[1];
      for (int first = 0; first < kStackHeight; first += kStageLayers, at.next()) {
        const int layers = greater(lesser(kStageLayers, stack.layers - first), 0);
        memory.empty[at.index].wait(at.phase ^ 1);
        if (lane == 0) memory.full[at.index].arrive_expecting((layers + (first == 0)) * kBoxBytes);
        __syncwarp();
        if (unsigned(lane - first) < unsigned(layers) || (lane == kStackHeight && first == 0))
          load_box<1>(side == kA ? memory.a[step.index] : memory.b[at.index][lane - first],
                      maps.of + side, corner, memory.full[at.index]);
      }
    }
  }
}

// A thread for each column or row calls this.
template <class T>
CKREG_DEVICE void plan_stack(StackWork<T>& work, const Problem& problem, const Stack& stack) {
  constexpr int kEach = 4;
  const Group group = problem.group(0);
  const bool by_row = problem.header->family[0];
  const int line = threadIdx.x % kBoxRows, e = problem.e();
  if (line == 0) {
    work.stack = stack;
    work.start = reinterpret_cast<T*>(group.base(e)) + group.modes(e, kBatch).offset(stack.batch) +
                 stack.m * group.modes(e, kM).stride[0] + stack.n * group.modes(e, kN).stride[0];
  }
  if (line >= (by_row ? stack.rows : stack.columns)) return;
#pragma unroll 1
  for (int layer = 0; layer < stack.layers; layer += kEach) {
    Affine affine[kEach];
#pragma unroll 1
    for (int i = 0, tensor = problem.first_d(); i < problem.step_count(); ++i) {
      const Step step = problem.epilogue()[i];
      if (!is_affine(step.op)) break;
      float d[kEach] = {};
      if (step.reads_tensor()) {
        const Modes batch = group.modes(tensor, kBatch);
        const int64_t along = group.modes(tensor, by_row ? kM : kN).stride[0];
        load_run(d, problem.dtype(tensor), group.base(tensor),
                 batch.offset(stack.batch + layer) + ((by_row ? stack.m : stack.n) + line) * along,
                 batch.stride[0], kEach);
        ++tensor;
      }
#pragma unroll
      for (int j = 0; j < kEach; ++j) affine[j].fold(step, d[j]);
    }
#pragma unroll
    for (int j = 0; j < kEach; ++j) work.affine[line][layer + j] = affine[j];
  }
}

// Neighbouring lanes trade half runs, so that one store fills a sector between them.
template <class T>
CKREG_DEVICE void store_stack(const StackSums& sums, const StackWork<T>& work, bool by_row,
                              Op activation, int64_t down, int64_t across) {
  const int lane = threadIdx.x % 32, upper = lane % 2;
  const int first_row = threadIdx.x / kWarpgroup * kStackRows + lane % 4 * 2;
  const int first_column = threadIdx.x / 32 % 4 * 16 + lane / 4;
  const int rows = upper * kStackHeight / 2 < work.stack.layers ? work.stack.rows : 0;
  const int columns = work.stack.columns;
  if (first_column - lane / 4 >= columns) return;
  T* const start = work.start + upper * kStackHeight / 2;
  const SigmoidGate gate = SigmoidGate::of(activation);

#pragma unroll
  for (int place = 0; place < kStackRows / 2; ++place) {
    const int row = first_row + place / 4 * 8 + place % 2;
    const int column = first_column + place / 2 % 2 * 8;
    const auto* affine = reinterpret_cast<const float4*>(work.affine[by_row ? row : column]);
    float x[kStackHeight];
#pragma unroll
    for (int i = 0; i < kStackHeight; i += 2) {
      const auto& part = sums[i / kStageLayers];
      const float4 two = affine[i / 2];
      x[i] = fmaf(part[i % kStageLayers][place], two.x, two.y);
      x[i + 1] = fmaf(part[i % kStageLayers + 1][place], two.z, two.w);
    }
    if (is_activation(activation)) {
#pragma unroll
      for (float& each : x) each = activation == Op::relu ? relu(each) : gate(each);
    }

    Vector<uint32_t, 4> runs[2];  // of the even lane's row, and of the odd lane's
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = pack<T>(x[2 * i], x[2 * i + 1]),
                     high = pack<T>(x[2 * i + 8], x[2 * i + 9]);
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, upper ? low : high, 1);
      runs[0].at[i] = upper ? traded : low, runs[1].at[i] = upper ? high : traded;
    }
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int own = row + 2 * (run - upper);
      if (own < rows && column < columns)
        __stwb(reinterpret_cast<uint4*>(start + own * down + column * across),
               *reinterpret_cast<const uint4*>(runs + run));
    }
  }
}

template <class Params, class T>
static __global__ void __launch_bounds__(kStackThreads, 1)
    stack_kernel(const __grid_constant__ GroupMaps maps,
                 const __grid_constant__ Dimensions dimensions,
                 const __grid_constant__ ProblemParameter parameter, const StackGrid grid) {
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<StackMemory<T, Params::stages>*>(bytes);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const Problem problem = parameter.view(false, memory.words);
  PipelineState<2> work_state;
  if (threadIdx.x == 2 * kWarpgroup) {
    for (Barrier& barrier : memory.full) barrier.init(1);
    for (Barrier& barrier : memory.empty) barrier.init(8);
    for (Barrier& barrier : memory.planned) barrier.init(kBoxRows);
    for (Barrier& barrier : memory.done) barrier.init(8);
    publish_to_async_proxy();
  }
  parameter.copy_words<kStackThreads>(memory.words);
  __syncthreads();

  if (warp >= 8) {
    // A producer, a spare warp and two scheduler warps.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    if (warp == 8) load_stacks(memory, grid, maps, dimensions);
    if (warp < 10) return;
    for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x, work_state.next()) {
      memory.done[work_state.index].wait(work_state.phase ^ 1);
      plan_stack(memory.work_tiles[work_state.index], problem, grid.at(index));
      memory.planned[work_state.index].arrive();
    }
    return;
  }

  // Consumers.
  asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
  const bool a_transposed = maps.facts.transposed[kA];
  const int own_rows = warp / 4 * kStackRows * (a_transposed ? sizeof(T) : kLineBytes);
  const Op activation = problem.last_op();
  const int64_t down = problem.group(0).modes(problem.e(), kM).stride[0];
  const int64_t across = problem.group(0).modes(problem.e(), kN).stride[0];
  PipelineState<Params::stages> at;
  PipelineState<2> step;
  for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x, work_state.next()) {
    StackSums sums = {};
    for (int k = 0; k < grid.k; k += kTmaStep, step.next()) {
      const uint32_t a = shared_address(memory.a[step.index]) + own_rows;
#pragma unroll
      for (int part = 0; part < kStackParts; ++part, at.next()) {
        memory.full[at.index].wait(at.phase);
        pin(sums[part]);
        visit_layouts(a_transposed, grid.k - k <= kTmaStep / 2, [&](auto a_layout, auto is_half) {
          start_step<T, kStackRows, a_layout, true, is_half ? 2 : 4>(
              sums[part], a, shared_address(memory.b[at.index]));
          wgmma_wait<0>();
        });
        pin(sums[part]);
        if (threadIdx.x % 32 == 0) memory.empty[at.index].arrive();
      }
    }
    memory.planned[work_state.index].wait(work_state.phase);
    store_stack(sums, memory.work_tiles[work_state.index], problem.header->family[0], activation,
                down, across);
    __syncwarp();
    if (threadIdx.x % 32 == 0) memory.done[work_state.index].arrive();
  }
}

template <class Params, class T>
class StackKernel final : public Kernel {
 public:
  explicit StackKernel(const Problem& problem)
      : problem_(problem),
        grid_(problem.group(0)),
        blocks_(int(lesser<int64_t>(grid_.count(), multiprocessors(problem)))) {
    if (ProblemParameter::table_bytes(problem, problem.tensors()))
      throw std::invalid_argument("this problem has too many modes to be stacked");
    allow_shared_memory(problem, stack_kernel<Params, T>, kBytes);
  }

  void launch(const Buffers& buffers) const override {
    const Problem problem = problem_.at(buffers.addresses);
    const DeviceScope scope(problem);
    Dimensions dimensions;
    const GroupMaps maps = describe_group(problem, 0, kBoxRows, dimensions);
    stack_kernel<Params, T>
        <<<blocks_, kStackThreads, kBytes, static_cast<cudaStream_t>(buffers.stream)>>>(
            maps, dimensions, {problem, problem.tensors(), nullptr}, grid_);
    check(cudaGetLastError());
  }

 private:
  static constexpr int kBytes = sizeof(StackMemory<T, Params::stages>);

  Problem problem_;
  StackGrid grid_;
  int blocks_;
};

}  // namespace ckreg::cuda
