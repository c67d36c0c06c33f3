// The host side of the cores whose tiles a family schedules: the workspace, its tables and the
// split-K reduction.
#pragma once

#include <new>

#include "ckreg/cuda/split_k_reduction.cuh"
#include "ckreg/kernel.h"

namespace ckreg::cuda {

template <class Scheduler>
struct Launch {
  ProblemParameter problem;
  Scheduler scheduler;
  PartialSums partial;
};

// A core has a tile `shape`, a table of its own, `bind` to write it, and `launch`. With
// `kOnHopper`, the reduction can start early and wait for it.
template <class Schedule, class Core>
class TiledKernel final : public Kernel {
 public:
  explicit TiledKernel(const Problem& problem)
      : problem_{problem.header, problem.words, problem.addresses, Schedule::Scheduler::kFlat},
        address_count_(problem.header->groups * problem.tensors() + Schedule::kAddresses),
        schedule_(problem_, Core::shape(problem)),
        core_(problem_, schedule_.tiles * problem.header->k_batch) {
    const int64_t splits = problem.header->k_batch;
    if (double(splits) * schedule_.elements * sizeof(Acc) > 0x1p62) throw std::bad_alloc();
    problem_table_ = reserve(ProblemParameter::table_bytes(problem, address_count_));
    schedule_table_ = reserve(schedule_.table_bytes);
    core_table_ = reserve(core_.table_bytes());
    partial_sums_ = reserve(splits > 1 ? splits * schedule_.elements * sizeof(Acc) : 0);
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void bind(const Buffers& buffers) const override {
    if (!workspace_bytes_) return;
    const Problem problem = problem_.at(buffers.addresses);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const DeviceScope scope(problem);
    ProblemParameter::bind(problem, address_count_, buffers.workspace + problem_table_, stream);
    schedule_.bind(buffers.workspace + schedule_table_, stream);
    core_.bind(problem, buffers.workspace + core_table_, stream);
  }

  void launch(const Buffers& buffers) const override {
    if (!schedule_.tiles) return;
    const Problem problem = problem_.at(buffers.addresses);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const DeviceScope scope(problem);
    const int64_t splits = problem.header->k_batch;
    const Launch<typename Schedule::Scheduler> launch{
        {problem, address_count_, buffers.workspace + problem_table_},
        schedule_.scheduler(problem, buffers.workspace + schedule_table_, stream),
        {splits > 1 ? buffers.workspace + partial_sums_ : nullptr, schedule_.elements}};
    core_.launch(problem, launch, buffers.workspace + core_table_, stream);
    check(cudaGetLastError());
    if (splits == 1) return;

    // A block mostly waits, so each takes the fewest rows that let all of them run at once.
    const int64_t resident = kReduceBlocks * multiprocessors(problem);
    const int64_t lines = schedule_.elements / kReduceColumns * 5 / 4 + 1;  // some are ragged
    const int rows = int(lesser<int64_t>(kReduceRows, round_up(ceil_div(lines, resident), 2)));
    const TileShape shape = Core::shape(problem);
    const int64_t parts = shape.across(shape.n, kReduceColumns) * ceil_div(shape.m, rows);
    const int64_t tiles = lesser(schedule_.tiles, resident);
    const dim3 grid(tiles, lesser(parts, resident / tiles));
    cudaLaunchAttribute early = may_overlap(true);
    const cudaLaunchConfig_t config = {grid, kReduceThreads, 0, stream, &early, Core::kOnHopper};
    check(cudaLaunchKernelEx(&config, reduce_splits<Core, typename Schedule::Scheduler>,
                             launch.problem, launch.scheduler, launch.partial, rows));
  }

 private:
  using Acc = typename Core::Acc;

  int64_t reserve(int64_t bytes) {
    const int64_t place = workspace_bytes_;
    workspace_bytes_ += round_up(bytes, 256);
    return place;
  }

  Problem problem_;
  int64_t address_count_;
  Schedule schedule_;
  Core core_;
  int64_t workspace_bytes_ = 0;
  int64_t problem_table_, schedule_table_, core_table_, partial_sums_;
};

}  // namespace ckreg::cuda
