// Only the device knows the experts' rows, so each block counts tiles from the offsets itself.
#pragma once

#include <vector>

#include "ckreg/cuda/core.cuh"
#include "offsets.h"

namespace fixed_nk {

using namespace ckreg;
using namespace ckreg::cuda;

// Makes every element of E a NaN, or the least integer. The blocks share the rows among them.
CKREG_DEVICE void spoil(const Problem& problem, int64_t batches) {
  const Group group = problem.group(0);
  const int e = problem.e(), size = size_of(problem.dtype(e));
  const bool integer = problem.dtype(e) == DType::i32;
  const int64_t columns = group.extent(kN) >> (problem.header->gate != Gate::none);
#pragma unroll 1
  for (int64_t batch = 0; batch < batches; ++batch) {
#pragma unroll 1
    for (int64_t row = blockIdx.x; row < group.extent(kM); row += gridDim.x) {
      const int64_t first = group.modes(e, kBatch).offset(batch) + group.modes(e, kM).offset(row);
#pragma unroll 1
      for (int64_t column = threadIdx.x % 32; column < columns; column += 32) {
        char* const place = group.base(e) + (first + group.modes(e, kN).offset(column)) * size;
#pragma unroll 1
        for (int i = 0; i < size / 2; ++i)
          reinterpret_cast<uint16_t*>(place)[i] = integer ? i << 15 : 0xffff;
      }
    }
  }
  __syncwarp();
}

class Schedule {
 public:
  struct Scheduler {
    static constexpr bool kFlat = true, kRagged = true;
    Offsets offsets;
    int64_t experts, rows, n, k;
    bool cuts_k;  // the offsets cut K, and not the rows
    bool checked = false;
    // The warp looks at 32 experts at once. These say where they start.
    int64_t first_expert = 0, first_offset = 0, first_tile = 0;

    CKREG_INLINE int64_t last_offset() const { return cuts_k ? k : rows; }

    CKREG_DEVICE void prefetch() const {
      cuda::prefetch(offsets.data, experts * (offsets.wide ? 8 : 4) * (offsets.stride == 1));
    }

    // Whether the offsets rise from zero and stay within their axis.
    CKREG_DEVICE bool valid() const {
      bool wrong = false;
#pragma unroll 4
      for (int64_t expert = threadIdx.x % 32; expert < experts; expert += 32) {
        const int64_t end = offsets[expert], begin = expert ? offsets[expert - 1] : 0;
        wrong |= (end < begin) | (end > last_offset());
      }
      return !__any_sync(kWholeWarp, wrong);
    }

    CKREG_DEVICE bool locate(const Problem& problem, TileShape shape, int64_t index, Tile& tile) {
      // The host could refuse wrong offsets only by waiting for them, so the result shows it.
      if (!checked && !valid()) {
        spoil(problem, cuts_k ? experts : 1);
        first_expert = experts + 1;
      }
      checked = true;
      const int lane = threadIdx.x % 32;
      for (; first_expert <= experts; first_expert += 32) {
        const int64_t expert = first_expert + lane;  // one more stands for the rows after the last
        // The bounds only keep a race with the offsets' writer inside the tensors.
        const int64_t end = expert < experts
                                ? lesser(greater<int64_t>(offsets[expert], 0), last_offset())
                                : last_offset();
        const int64_t before = __shfl_up_sync(kWholeWarp, end, 1);
        const int64_t begin = lesser(lane ? before : first_offset, end);
        const int64_t count = shape.count(!cuts_k ? end - begin : expert < experts ? rows : 0, n);
        const int64_t past = first_tile + running_sum(count);

        if (const unsigned reached = __ballot_sync(kWholeWarp, index < past)) {
          const int owner = __ffs(reached) - 1;
          const auto owners = [&](int64_t value) { return __shfl_sync(kWholeWarp, value, owner); };
          const int64_t batch = first_expert + owner, from = owners(begin), to = owners(end);
          tile.zero = batch == experts;
          tile.group = 0, tile.batch = tile.zero ? 0 : batch;
          tile.k_begin = cuts_k ? from : 0, tile.k_end = cuts_k ? to : tile.zero ? 0 : k;
          tile.element = cuts_k ? batch * rows * n : 0;
          tile.cut(cuts_k ? 0 : from, cuts_k ? rows : to, n, shape, index - owners(past - count));
          return true;
        }
        first_offset = __shfl_sync(kWholeWarp, end, 31);
        first_tile = __shfl_sync(kWholeWarp, past, 31);
      }
      return false;
    }
  };

  static constexpr int kAddresses = 1;
  int64_t tiles, elements, table_bytes;

  Schedule(const Problem& problem, TileShape shape) {
    const Group group = problem.group(0);
    const int64_t experts = group.extent(kBatch), rows = group.extent(kM),
                  n = Columns(group).count();
    const bool cuts_k = problem.header->ragged_k;
    start_ = {{}, experts, rows, n, group.extent(kK), cuts_k};
    // At worst every boundary between experts adds a row of tiles.
    tiles = cuts_k ? experts * shape.count(rows, n)
                   : lesser(rows, ceil_div(rows, shape.m) + experts) * ceil_div(n, shape.n);
    elements = (cuts_k ? experts : 1) * rows * n;
    table_bytes = Offsets::on_host(problem) ? experts * sizeof(int64_t) : 0;
  }

  void bind(char*, cudaStream_t) const {}

  Scheduler scheduler(const Problem& problem, char* table, cudaStream_t stream) const {
    Scheduler scheduler = start_;
    scheduler.offsets = Offsets::of(problem);
    if (Offsets::on_host(problem)) {
      std::vector<int64_t> ends(start_.experts);
      for (int64_t expert = 0, end = 0; expert < start_.experts; ++expert)
        ends[expert] = end = checked_end(scheduler.offsets, expert, end, start_.last_offset());
      upload(table, ends.data(), table_bytes, stream);
      scheduler.offsets = {table, 1, true};
      scheduler.checked = true;
    }
    return scheduler;
  }

 private:
  Scheduler start_;
};

}  // namespace fixed_nk

template <class Params>
ckreg::Kernel* make_kernel(const ckreg::Problem& problem) {
  return ckreg::cuda::make_kernel<fixed_nk::Schedule, Params>(problem);
}
