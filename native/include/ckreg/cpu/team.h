// The threads that share a launch. The calling thread is worker 0, and does whatever the others
// do not come for.
#pragma once

#include <cstdint>

#include "ckreg/inline.h"

namespace ckreg::cpu {

// How many workers a launch from this thread may have: OpenMP's count, or the cores that the thread
// may use if they are fewer. It costs a system call.
int team_size();

using TaskBody = void (*)(const void* context, int64_t task, int worker);

// Runs tasks 0 to count - 1, each once, and returns when all are done. `workers` is at most
// team_size(). Each worker has a number below it, starts on its own stretch of the tasks, and then
// helps with the others'. No task may throw or wait for another.
void run_tasks(int64_t count, int workers, TaskBody body, const void* context);

// The same for a `body(task, worker)`.
template <class Body>
CKREG_INLINE void run_tasks(int64_t count, int workers, const Body& body) {
  const TaskBody call = [](const void* context, int64_t task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(count, workers, call, &body);
}

// For workers that claim their own work. Worker 0 calls `body`, and so does each other that arrives
// before that call returns.
struct Job {
  void (*body)(const void* context, int worker);
  const void* context;
};
void share(Job job, int workers);

template <class Body>
CKREG_INLINE void share(int workers, const Body& body) {
  share({[](const void* context, int worker) { (*static_cast<const Body*>(context))(worker); },
         &body},
        workers);
}

}  // namespace ckreg::cpu
