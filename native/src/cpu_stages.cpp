#include <algorithm>
#include <atomic>

#include "ckreg/cpu/stages.h"
#include "ckreg/cpu/team.h"
#include "cpu_host.h"
#include "cpu_pool.h"
#include "cpu_stretches.h"

namespace ckreg::cpu {
namespace {

constexpr int kTasksPerWorker = 4;  // fewer do not repay waking one

class Tasks final : public Stage {
 public:
  Tasks(int64_t count, std::function<void(int64_t)> body)
      : count_(count),
        workers_(count < 2 * kTasksPerWorker
                     ? 1
                     : std::min<int64_t>(team_size(), count / kTasksPerWorker)),
        body_(std::move(body)),
        stretches_(workers_, [&](int worker) { return count * (worker + 1) / workers_; }) {}

  int64_t tasks() const override { return count_; }
  int workers() const override { return workers_; }

  int64_t work(int worker, const Scratch&) override {
    int64_t done = 0;
    int place = worker % workers_;
    for (int64_t task; stretches_.claim(place, task); ++done) body_(task);
    return done;
  }

 private:
  const int64_t count_;
  const int workers_;
  const std::function<void(int64_t)> body_;
  Stretches stretches_;
};

struct alignas(kCacheLine) Progress {
  std::atomic<int64_t> done = 0;
  std::atomic<int> ended = false;
};

}  // namespace

void Stages::add_tiles(const Problem& problem, const Slice* slices, int64_t count,
                       const TileCore& core) {
  auto stage = tile_stage(problem, slices, count, core);
  if (stage->tasks()) stages_.push_back(std::move(stage));
}

void Stages::add_tasks(int64_t count, std::function<void(int64_t)> body) {
  if (count) stages_.push_back(std::make_unique<Tasks>(count, std::move(body)));
}

void Stages::run() {
  int workers = 1;
  for (const auto& stage : stages_) workers = std::max(workers, stage->workers());
  const Scratch* const scratch = team_scratch(workers);
  std::vector<Progress> progress(stages_.size());
  share(workers, [&](int worker) {
    for (size_t i = 0; i < stages_.size(); ++i) {
      // It waits only for tasks that others have claimed, so it needs no worker that has not come.
      if (i) Pool::await(progress[i - 1].ended);
      const int64_t done = stages_[i]->work(worker, scratch[worker]);
      if (!done || (progress[i].done += done) < stages_[i]->tasks()) continue;
      progress[i].ended = true;
      progress[i].ended.notify_all();
    }
  });
}

}  // namespace ckreg::cpu
