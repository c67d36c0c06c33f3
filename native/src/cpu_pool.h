// Threads of our own. Unlike OpenMP's, they need not all turn up for a job to end.
#pragma once

#include <pthread.h>

#include <atomic>
#include <deque>

#include "ckreg/cpu/team.h"

namespace ckreg::cpu {

// Only the thread that made it may use it.
class Pool {
 public:
  ~Pool();
  void share(Job job, int workers);

  // For a worker of any job, until another sets the flag and notifies it.
  static void await(const std::atomic<int>& flag);

 private:
  struct alignas(64) Helper {
    Pool* pool;
    int number;
    pthread_t thread;
    clockid_t clock;
    std::atomic<bool> working = false;
  };

  void hire(int workers);
  void keep_off_this_core();
  void announce(int workers);
  void await_helpers();
  bool lend_this_core();

  void serve(Helper& helper);
  uint32_t await_job(const Helper& helper, uint32_t seen, bool expected);

  std::deque<Helper> helpers_;
  int avoided_core_ = -1;

  // In `state_`, above the count of the helpers that are in the job.
  static constexpr uint32_t kOpen = 1 << 30, kAwaited = 1 << 29;
  alignas(64) std::atomic<uint32_t> announcements_ = 0;
  std::atomic<uint32_t> state_ = 0;
  std::atomic<int> workers_ = 0, sleepers_ = 0;
  std::atomic<bool> ending_ = false;
  Job job_{};
};

}  // namespace ckreg::cpu
