#include "cpu_pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "cpu_clock.h"

namespace ckreg::cpu {
namespace {

// Bridges the Python between two launches, and soon leaves the core to other libraries.
constexpr int64_t kLinger = 250 * kMicrosecond;
constexpr int64_t kBetweenLooks = 20 * kMicrosecond;  // at whether a thread has lost its core
constexpr int64_t kLongWait = 1000 * kMicrosecond;    // beside which waking up costs little

// A helper sleeps on its own bit, so that one call wakes just those that a job wants.
uint32_t bit_of(int number) { return 1u << std::min(number, 31); }
uint32_t bits_below(int number) { return number > 31 ? ~0u : bit_of(number) - 1; }

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, uint32_t bits = 0,
           const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation | FUTEX_PRIVATE_FLAG, value, timeout, nullptr, bits);
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Returns whether `done()` came true in time.
bool spin_until(int64_t deadline, auto done) {
  while (!done()) {
    if (nanoseconds() > deadline) return false;
    relax();
  }
  return true;
}

thread_local Pool* sharing = nullptr;               // while this thread is its worker 0
thread_local std::atomic<bool>* working = nullptr;  // if this thread is a helper

}  // namespace

Pool::~Pool() {
  ending_ = true;
  announce(INT_MAX);
  for (const Helper& helper : helpers_) pthread_join(helper.thread, nullptr);
}

void Pool::share(Job job, int workers) {
  hire(workers);
  keep_off_this_core();
  job_ = job;
  workers_.store(workers, std::memory_order_relaxed);
  state_.store(kOpen, std::memory_order_release);
  announce(workers);
  sharing = this;
  job.body(job.context, 0);
  sharing = nullptr;
  if (state_.fetch_and(~kOpen) != kOpen) await_helpers();
}

// If the system has no more threads to give, those that there are do the work.
void Pool::hire(int workers) {
  const auto start = [](void* argument) -> void* {
    Helper& helper = *static_cast<Helper*>(argument);
    helper.pool->serve(helper);
    return nullptr;
  };
  for (int number = helpers_.size() + 1; number < workers; ++number) {
    Helper& helper = helpers_.emplace_back();
    helper.pool = this;
    helper.number = number;
    if (pthread_create(&helper.thread, nullptr, start, &helper)) return helpers_.pop_back();
    pthread_setname_np(helper.thread, "ckreg");
    pthread_getcpuclockid(helper.thread, &helper.clock);
    avoided_core_ = -1;
  }
}

// When no core is idle, Linux tends to wake a thread on its waker's, where it adds nothing.
void Pool::keep_off_this_core() {
  const int core = sched_getcpu();
  cpu_set_t others;
  if (core == avoided_core_ || sched_getaffinity(0, sizeof others, &others)) return;
  CPU_CLR(core, &others);
  for (const Helper& helper : helpers_)
    pthread_setaffinity_np(helper.thread, sizeof others, &others);
  avoided_core_ = core;
}

void Pool::announce(int workers) {
  ++announcements_;
  if (sleepers_) futex(announcements_, FUTEX_WAKE_BITSET, INT_MAX, bits_below(workers));
}

// It spins only while every helper that holds a task has a core of its own.
void Pool::await_helpers() {
  const auto done = [&] { return (state_.load(std::memory_order_acquire) & ~kAwaited) == 0; };
  const int64_t start = nanoseconds();
  bool lent = false;
  while (!spin_until(nanoseconds() + (lent ? 0 : kBetweenLooks), done)) {
    lent = lent || lend_this_core();
    if (!lent && nanoseconds() - start < kLongWait) continue;
    const timespec timeout{0, kLongWait};
    const uint32_t state = state_ |= kAwaited;
    if (state != kAwaited) futex(state_, FUTEX_WAIT, state, 0, &timeout);
  }
  if (lent) keep_off_this_core();
}

void Pool::await(const std::atomic<int>& flag) {
  const auto is_set = [&] { return flag.load(std::memory_order_acquire); };
  if (is_set()) return;
  const int64_t deadline = nanoseconds() + kLinger;
  while (!spin_until(nanoseconds() + kBetweenLooks, is_set)) {
    const bool lent = sharing && sharing->lend_this_core();
    if (!lent && nanoseconds() < deadline) continue;
    if (working) *working = false;  // or its sleep would look like the loss of its core
    flag.wait(false);
    if (working) *working = true;
    if (lent) sharing->keep_off_this_core();
  }
}

// A helper that lost its core in the middle of a task would wait milliseconds for its next turn.
bool Pool::lend_this_core() {
  const auto stalled = std::ranges::find_if(
      helpers_, [](const Helper& helper) { return helper.working && !is_running(helper.clock); });
  if (stalled == helpers_.end()) return false;
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(sched_getcpu(), &here);
  pthread_setaffinity_np(stalled->thread, sizeof here, &here);
  avoided_core_ = -1;
  return true;
}

void Pool::serve(Helper& helper) {
  working = &helper.working;
  bool wanted = true;
  for (uint32_t seen = 0; seen = await_job(helper, seen, wanted), !ending_;) {
    wanted = helper.number < workers_.load(std::memory_order_relaxed);
    if (!wanted) continue;
    helper.working = true;
    uint32_t state = state_.load(std::memory_order_relaxed);
    while (state & kOpen && !state_.compare_exchange_weak(state, state + 1)) relax();
    if (state & kOpen) {
      // This may be a later job than the one that was announced.
      if (helper.number < workers_.load(std::memory_order_relaxed))
        job_.body(job_.context, helper.number);
      if (--state_ == kAwaited) futex(state_, FUTEX_WAKE, 1);
    }
    helper.working = false;
  }
}

uint32_t Pool::await_job(const Helper& helper, uint32_t seen, bool expected) {
  const auto announced = [&] { return announcements_ != seen; };
  if (expected) spin_until(nanoseconds() + kLinger, announced);
  while (!announced()) {
    ++sleepers_;
    futex(announcements_, FUTEX_WAIT_BITSET, seen, bit_of(helper.number));
    --sleepers_;
  }
  return announcements_;
}

}  // namespace ckreg::cpu
