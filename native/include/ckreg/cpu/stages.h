// Work in stages, as one job of the team. Each stage starts when the one before it has ended.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ckreg/cpu/tile.h"

namespace ckreg::cpu {

// Tasks that any number of workers may come for.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual int64_t tasks() const = 0;
  virtual int workers() const = 0;  // that are worth waking
  // Runs tasks until none is left to claim, and returns how many.
  virtual int64_t work(int worker, const Scratch& scratch) = 0;
};

std::unique_ptr<Stage> tile_stage(const Problem& problem, const Slice* slices, int64_t count,
                                  const TileCore& core);

// Adding a stage may throw std::bad_alloc, and nothing is written before `run`.
class Stages {
 public:
  // As `run_tiles`. The slices and the problem's words and addresses must last until the end.
  void add_tiles(const Problem& problem, const Slice* slices, int64_t count, const TileCore& core);
  // Each task should take a few microseconds, and none may throw.
  void add_tasks(int64_t count, std::function<void(int64_t task)> body);
  void run();

 private:
  std::vector<std::unique_ptr<Stage>> stages_;
};

}  // namespace ckreg::cpu
