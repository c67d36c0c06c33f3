// Numbered tasks, in one stretch for each worker. A worker thus meets the same memory at each
// launch, and its tasks have operands in common. Once its own are gone it takes the others'.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace ckreg::cpu {

class Stretches {
 public:
  // `end_of(worker)` is where that worker's stretch ends and the next one's begins.
  Stretches(int workers, auto end_of) : workers_(workers), stretches_(new Stretch[workers]) {
    for (int64_t i = 0, begin = 0; i < workers; begin = stretches_[i++].end) {
      stretches_[i].next.store(begin, std::memory_order_relaxed);
      stretches_[i].end = end_of(i);
    }
  }

  // `place` is the stretch to try first, which is at the start the worker's own.
  bool claim(int& place, int64_t& task) {
    for (int tried = 0; tried < workers_; ++tried, place = (place + 1) % workers_) {
      if (left_in(place) <= 0) continue;
      task = stretches_[place].next.fetch_add(1, std::memory_order_relaxed);
      if (task < stretches_[place].end) return true;
    }
    return false;
  }

  int64_t left_in(int place) const {
    return stretches_[place].end - stretches_[place].next.load(std::memory_order_relaxed);
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int workers_;
  const std::unique_ptr<Stretch[]> stretches_;
};

}  // namespace ckreg::cpu
