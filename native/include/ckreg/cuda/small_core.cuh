// For many small groups, whose time goes to waiting for memory. Each tile has a block of its own,
// which finds all that it needs in one line of a table and loads by cp.async, with no tensor map to
// fetch. Several blocks share a multiprocessor and wait together. The tile scheduler runs on the
// host, to write that table.
//
// Every axis has one mode. Each tensor is contiguous in whole chunks, E along N.
#pragma once

#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/cuda/tile_scheduler.cuh"
#include "ckreg/cuda/tma_work_tile.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda {

constexpr int kChunk = 8;  // elements

struct alignas(16) SmallTile {
  char* start[3];    // in A, B and E
  int32_t pitch[3];  // in elements
  int32_t group, n, k;
  int16_t extent[2];  // rows and columns
  bool transposed[2];
};

template <class Params>
struct SmallMemory {
  struct Stage {
    char a[Params::tile_m / kBoxRows][kBoxBytes], b[Params::tile_n / kBoxRows][kBoxBytes];
  };
  union {
    Stage stages[Params::stages];
    char results[Params::tile_n / kBoxRows][Params::tile_m * kLineBytes];
  };
  FoldedEpilogue<Params::tile_n> epilogue;
};

// Starts to copy a step of K, with zeros past its end. Rows past the tile's last keep stale values,
// which reach only sums that are never stored.
template <Side kSide, int kBoxes>
CKREG_DEVICE void load_small(char (&boxes)[kBoxes][kBoxBytes], const SmallTile& tile, int k) {
  constexpr int kLinesAtOnce = kWarpgroup / 8;
  const int line = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const bool transposed = tile.transposed[kSide];
  const int64_t pitch = int64_t(tile.pitch[kSide]) * 2;
#pragma unroll 1
  for (int row = 0; row < tile.extent[kSide]; row += kBoxRows) {
    const int rows = tile.extent[kSide] - row, depth = tile.k - k;
    if (transposed && chunk * kChunk >= rows) break;
    const int lines = (transposed ? kBoxRows : rows) - line;
    const int filled = transposed ? depth - line : chunk * kChunk < depth ? kBoxRows : 0;
    const char* from = tile.start[kSide] + ((transposed ? k : row) + line) * pitch +
                       ((transposed ? row : k) + chunk * kChunk) * int64_t(2);
    char* const to = boxes[row / kBoxRows] + chunk_offset(line, chunk);
#pragma unroll
    for (int i = 0; i < kBoxRows; i += kLinesAtOnce, from += kLinesAtOnce * pitch)
      if (i < lines)
        copy_async<kChunkBytes>(to + i * kLineBytes, from, i < filled ? kChunkBytes : 0);
  }
}

template <class Params, class T>
static __global__ void __launch_bounds__(kWarpgroup, Params::blocks)
    small_kernel(const SmallTile* tiles, const __grid_constant__ ProblemParameter parameter) {
  constexpr int kTileM = Params::tile_m, kBlocks = Params::tile_n / kBoxRows;
  constexpr int kStages = Params::stages;
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<SmallMemory<Params>*>(bytes);
  const SmallTile tile = tiles[blockIdx.x];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int rows = tile.extent[kA], columns = tile.extent[kB];
  const int steps = (tile.k + kTmaStep - 1) / kTmaStep;
  const bool plain = parameter.header.step_count == 0;

  // Negative steps only load. One copy of each part keeps the code short, since it is cold too.
  float sums[kBlocks][kTileM / 2] = {};
#pragma unroll 1
  for (int step = -kStages; step < steps; ++step) {
    auto& stage = memory.stages[(step + kStages) % kStages];
    if (step >= 0) {
      wait_for_copies<kStages - 1>();
      publish_to_async_proxy();
      __syncthreads();
      pin(sums);
      visit_layouts(tile.transposed[kA], tile.transposed[kB], [&](auto a_layout, auto b_layout) {
        start_step<T, kTileM, a_layout, b_layout>(sums, shared_address(stage.a),
                                                  shared_address(stage.b));
        wgmma_wait<0>();
      });
      pin(sums);
      __syncthreads();
    }
    if (step + kStages < steps) {
      load_small<kA>(stage.a, tile, (step + kStages) * kTmaStep);
      load_small<kB>(stage.b, tile, (step + kStages) * kTmaStep);
    }
    commit_copies();
  }

  if (!plain) {
    const Tile whole = {.group = tile.group, .n = tile.n, .k_end = tile.k, .columns = columns};
    if (warp == 0) memory.epilogue.fold(parameter.view(true), whole, 1, true);
    __syncthreads();
    memory.epilogue.apply(sums);
  }

  // The results take the stages' place, as lines of a row's columns.
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const uint32_t own = shared_address(memory.results[block]) +
                         chunk_offset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int row = 0; row < kTileM; row += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack<T>(sums[block][row / 2 + 2 * i], sums[block][row / 2 + 2 * i + 1]);
      store_matrices_transposed(own + row * kLineBytes, pairs);
    }
  }
  __syncthreads();
  constexpr int kChunks = Params::tile_n / kChunk;
  const int chunk = threadIdx.x % kChunks;
  if (chunk * kChunk >= columns) return;
#pragma unroll 4
  for (int row = threadIdx.x / kChunks; row < rows; row += kWarpgroup / kChunks)
    __stwb(
        reinterpret_cast<uint4*>(tile.start[kE] + int64_t(row) * tile.pitch[kE] * 2) + chunk,
        *reinterpret_cast<const uint4*>(memory.results[chunk / 8] + chunk_offset(row, chunk % 8)));
}

template <class Params, class T>
class SmallKernel final : public Kernel {
 public:
  explicit SmallKernel(const Problem& problem)
      : problem_{problem.header, problem.words, nullptr, true},
        address_count_(problem.header->groups * problem.tensors()),
        schedule_(problem_, kShape) {
    allow_shared_memory(problem, small_kernel<Params, T>, kBytes);
  }

  int64_t workspace_bytes() const override {
    return tile_bytes() + ProblemParameter::table_bytes(problem_, address_count_);
  }

  void bind(const Buffers& buffers) const override {
    const Problem problem = problem_.at(buffers.addresses);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const DeviceScope scope(problem);
    std::vector<SmallTile> tiles;
    const GroupedScheduler scheduler = schedule_.on_host();
    for (Tile tile; scheduler.locate(problem, kShape, tiles.size(), tile);)
      tiles.push_back(describe(problem, tile));
    upload(buffers.workspace, tiles.data(), tile_bytes(), stream);
    if (problem.step_count())
      ProblemParameter::bind(problem, address_count_, buffers.workspace + tile_bytes(), stream);
  }

  void launch(const Buffers& buffers) const override {
    if (!schedule_.tiles) return;
    const Problem problem = problem_.at(buffers.addresses);
    const DeviceScope scope(problem);
    small_kernel<Params, T>
        <<<schedule_.tiles, kWarpgroup, kBytes, static_cast<cudaStream_t>(buffers.stream)>>>(
            reinterpret_cast<const SmallTile*>(buffers.workspace),
            {problem, address_count_, buffers.workspace + tile_bytes()});
    check(cudaGetLastError());
  }

 private:
  static constexpr TileShape kShape{Params::tile_m, Params::tile_n, kChunk};
  static constexpr int kBytes = sizeof(SmallMemory<Params>);

  int64_t tile_bytes() const { return schedule_.tiles * sizeof(SmallTile); }

  static SmallTile describe(const Problem& problem, const Tile& tile) {
    const Group group = problem.group(tile.group);
    const auto stride = [&](int tensor, Axis axis) { return group.modes(tensor, axis).stride[0]; };
    SmallTile small = {};
    small.group = int(tile.group), small.n = int(tile.n), small.k = int(tile.k_end);
    small.extent[kA] = tile.rows, small.extent[kB] = tile.columns;
    for (const int place : {int(kA), int(kB), kE}) {
      const int tensor = place == kE ? problem.e() : place;
      const Axis rows = place == kB ? kN : kM;
      const bool transposed = place != kE && stride(tensor, kK) != 1;
      if (transposed) small.transposed[place] = true;
      small.pitch[place] = int(stride(tensor, transposed ? kK : rows));
      small.start[place] =
          group.base(tensor) +
          (tile.m * stride(tensor, kM) + tile.n * stride(tensor, kN)) * int(sizeof(T));
    }
    return small;
  }

  Problem problem_;
  int64_t address_count_;
  GroupedSchedule schedule_;
};

}  // namespace ckreg::cuda
