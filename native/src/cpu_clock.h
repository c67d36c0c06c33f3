// Clocks, by which a thread can tell whether another has a core.
#pragma once

#include <time.h>

#include <cstdint>

namespace ckreg::cpu {

inline constexpr int64_t kMicrosecond = 1000;

// Negative for the clock of a thread that has ended.
inline int64_t nanoseconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  return clock_gettime(clock, &time) ? -1 : time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Whether the thread with this clock is on a core at this moment.
inline bool is_running(clockid_t clock) {
  const int64_t before = nanoseconds(clock);
  return nanoseconds(clock) > before;
}

}  // namespace ckreg::cpu
