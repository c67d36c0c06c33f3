// The tiles of all slices, as tasks for the team.
#include <algorithm>
#include <cmath>
#include <new>
#include <optional>
#include <vector>

#include "ckreg/cpu/stages.h"
#include "ckreg/cpu/team.h"
#include "cpu_host.h"
#include "cpu_partition.h"
#include "cpu_stretches.h"

namespace ckreg::cpu {
namespace {

constexpr double kWorkPerThread = 1e6;  // less does not repay waking one
constexpr int kTilesPerThread = 16;
constexpr int kSlicesPerTask = 64;  // of cutting them into tiles

class Tiles final : public Stage {
 public:
  Tiles(const Problem& problem, const Slice* slices, int64_t count, const TileCore& core)
      : problem_(problem), core_(core), entries_(new Entry[count]), count_(count) {
    for (int64_t i = 0; i < count; ++i) {
      entries_[i].slice = slices + i;
      entries_[i].work_before = work_;
      work_ += entries_[i].work = work_of(problem_, slices[i], core);
    }
    if (work_ >= 2 * kWorkPerThread)
      threads_ = std::min<double>(team_size(), work_ / kWorkPerThread);

    const double piece = std::max(work_ / (threads_ * kTilesPerThread), kWorkPerThread / 2);
    run_tasks(ceil_div(count, kSlicesPerTask), threads_, [&](int64_t task, int) {
      const Range some = Range{0, count}.from(task * kSlicesPerTask, kSlicesPerTask);
      for (Entry* entry = &entries_[some.begin]; entry != entries_.get() + some.end; ++entry) {
        const int64_t pieces = threads_ > 1 ? std::max(1.0, std::round(entry->work / piece)) : 1;
        const int64_t sharers =
            pieces > 1 ? std::max(1.0, threads_ * entry->work / work_ + 0.5) : 1;
        entry->cut = partition(problem_, *entry->slice, core, {pieces, sharers});
      }
    });
    for (int64_t i = 0; i < count; ++i) place(entries_[i]);

    threads_ = std::clamp<int64_t>(tasks_, 1, threads_);
    if (split_bytes_) split_sums_ = allocate(split_bytes_, kCacheLine);
    stretches_.emplace(threads_, [&](int worker) { return end_of_stretch(worker); });
  }

  int64_t tasks() const override { return tasks_; }
  int workers() const override { return threads_; }
  int64_t work(int worker, const Scratch& scratch) override {
    return work(*stretches_, worker % threads_, scratch);
  }

 private:
  // A task is one split of one tile.
  struct Entry {
    const Slice* slice;
    double work, work_before;
    Partition cut;
    int64_t first_task;
    int64_t sums_offset, sums_stride;  // in bytes; one block for each task if K is split
    int64_t first_counter;

    int64_t tasks() const { return cut.tiles * cut.splits; }
  };

  // Gives the entry its tasks' numbers and their sums.
  void place(Entry& entry) {
    const Partition& cut = entry.cut;
    entry.first_task = tasks_;
    if (cut.splits > 1) {
      entry.sums_offset = split_bytes_;
      entry.sums_stride =
          sum_blocks(problem_) * cut.tile_rows * round_up(cut.tile_columns, 16) * core_.sum_bytes;
      if (split_bytes_ + double(entry.sums_stride) * cut.tiles * cut.splits > 0x1p60)
        throw std::bad_alloc();
      split_bytes_ += entry.sums_stride * cut.tiles * cut.splits;
      entry.first_counter = finished_splits_.size();
      finished_splits_.resize(entry.first_counter + cut.tiles);
    }
    tasks_ += entry.tasks();
  }

  // The stretches hold equal work.
  int64_t end_of_stretch(int worker) const {
    if (worker == threads_ - 1) return tasks_;
    const double wanted = work_ * (worker + 1) / threads_;
    const Entry& entry =
        std::partition_point(entries_.get(), entries_.get() + count_,
                             [&](auto& each) { return each.work_before <= wanted; })[-1];
    const double part =
        entry.work > 0 ? std::min((wanted - entry.work_before) / entry.work, 1.0) : 0;
    return entry.first_task + std::llround(part * entry.tasks());
  }

  struct Task {
    const Entry* entry;
    int64_t index;  // of the tile in its slice
    Tile tile;
  };

  // A thread learns its next task early, so that it can prefetch for it, except near the end, where
  // that would keep the task from an idle thread.
  int64_t work(Stretches& stretches, int place, const Scratch& scratch) {
    const Entry *entry = entries_.get(), *packed_entry = nullptr;
    int64_t packed_block = 0;  // of the right operand in the last tile, among those of its entry
    const auto take = [&](Task& task) {
      int64_t number;
      if (!stretches.claim(place, number)) return false;
      while (number < entry->first_task) --entry;
      while (number >= entry->first_task + entry->tasks()) ++entry;
      task = task_at(*entry, number - entry->first_task);
      const int64_t block = entry->cut.keeps_right ? task.index / entry->cut.row_tiles : -1;
      task.tile.shares_right = block >= 0 && entry == packed_entry && block == packed_block;
      packed_entry = entry;
      packed_block = block;
      return true;
    };

    Task tasks[2];
    Task *current = tasks, *next = tasks + 1;
    int64_t done = 0;
    for (bool known = false; known || take(*current); std::swap(current, next), ++done) {
      known = stretches.left_in(place) >= (threads_ > 1 ? 3 : 1) && take(*next);
      if (known && current->tile.method == next->tile.method) {
        current->tile.next = &next->tile;
        next->tile.follows_another = true;
      }
      core_.compute(current->tile, scratch);
      if (current->tile.split_sums) finish_split(*current, scratch);
    }
    return done;
  }

  char* sums_of(const Entry& entry, int64_t index, int64_t split) const {
    return split_sums_.get() + entry.sums_offset +
           (index * entry.cut.splits + split) * entry.sums_stride;
  }

  Task task_at(const Entry& entry, int64_t index) const {
    const int64_t splits = entry.cut.splits;
    const int64_t split = splits > 1 ? take_coordinate(index, splits) : 0;
    Tile tile = tile_at(problem_, *entry.slice, entry.cut, index);
    if (splits > 1) {
      const int64_t unit = entry.cut.depth_unit, units = ceil_div(tile.depth.size(), unit);
      const int64_t share = units / splits, longer = units % splits;
      const int64_t first = tile.depth.begin + (split * share + std::min(split, longer)) * unit;
      tile.depth = tile.depth.from(first, (share + (split < longer)) * unit);
      tile.split_sums = sums_of(entry, index, split);
    }
    return {&entry, index, tile};
  }

  // Whichever thread finishes a tile's last split adds them all, in order.
  void finish_split(const Task& task, const Scratch& scratch) {
    const Entry& entry = *task.entry;
    int64_t* const finished = &finished_splits_[entry.first_counter + task.index];
    if (__atomic_add_fetch(finished, 1, __ATOMIC_ACQ_REL) < entry.cut.splits) return;
    Tile whole = tile_at(problem_, *entry.slice, entry.cut, task.index);
    whole.split_sums = sums_of(entry, task.index, 0);
    core_.reduce(whole, entry.cut.splits, entry.sums_stride / core_.sum_bytes, scratch);
  }

  const MergedProblem problem_;
  const TileCore& core_;
  const std::unique_ptr<Entry[]> entries_;
  const int64_t count_;
  double work_ = 0;
  int threads_ = 1;
  int64_t tasks_ = 0, split_bytes_ = 0;
  std::vector<int64_t> finished_splits_;
  Memory split_sums_;
  std::optional<Stretches> stretches_;
};

}  // namespace

void run_tiles(const Problem& problem, const Slice* slices, int64_t count, const TileCore& core) {
  Tiles tiles(problem, slices, count, core);
  const Scratch* const scratch = team_scratch(tiles.workers());
  share(tiles.workers(), [&](int worker) { tiles.work(worker, scratch[worker]); });
}

std::unique_ptr<Stage> tile_stage(const Problem& problem, const Slice* slices, int64_t count,
                                  const TileCore& core) {
  return std::make_unique<Tiles>(problem, slices, count, core);
}

}  // namespace ckreg::cpu
