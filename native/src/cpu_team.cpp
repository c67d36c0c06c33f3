// Chooses the threads for a job. OpenMP's spin for milliseconds after a region, such as one of
// torch's, and other threads would have to fight them for the cores. So they get the job while they
// are spinning. At other times our own pool does, since a region waits for its last thread.
#include <omp.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu_clock.h"
#include "cpu_pool.h"
#include "cpu_quota.h"
#include "cpu_stretches.h"

namespace ckreg::cpu {
namespace {

class OpenMpTeam {
 public:
  // Only a region can tell which threads are OpenMP's, so an unknown team is tried once.
  bool is_ready(int size) const {
    if (nanoseconds() < shunned_until_) return false;
    if (std::ssize(clocks_) != size) return true;
    constexpr int kMostLooks = 4;  // they all stop spinning at about the same time
    for (int i = size - 1; i > 0; i -= (size + kMostLooks - 1) / kMostLooks)
      if (!is_running(clocks_[i])) return nanoseconds(clocks_[i]) < 0;
    return true;
  }

  void share(Job job, int workers, int size) {
    clocks_.resize(size, CLOCK_MONOTONIC);
    const int64_t start = nanoseconds();
    int64_t busiest = 0;
    bool whole = true;
    // The whole team starts, since OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel reduction(max : busiest)
    {
      const int number = omp_get_thread_num();
      if (number == 0) whole = omp_get_num_threads() == size;
      clockid_t clock;
      pthread_getcpuclockid(pthread_self(), &clock);
      if (clocks_[number] != clock) clocks_[number] = clock;
      if (number < workers) {
        const int64_t before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
        job.body(job.context, number);
        busiest = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before;
      }
    }
    const int64_t end = nanoseconds();
    note_delay(end - start - busiest, end);
    if (!whole) shunned_until_ = end + 1'000'000 * kMicrosecond;  // as with OMP_DYNAMIC
  }

 private:
  // Our own regions keep the team spinning. If it keeps losing its cores, it is left to fall
  // asleep.
  void note_delay(int64_t delay, int64_t now) {
    constexpr int64_t kUsual = 100 * kMicrosecond, kMostOwed = 2500 * kMicrosecond;
    constexpr int64_t kLongestSpin = 40'000 * kMicrosecond;
    if (delay < kUsual) return;
    owed_ = std::max<int64_t>(owed_ - (now - delayed_at_) / 8, 0) + delay;
    delayed_at_ = now;
    if (owed_ > kMostOwed) shunned_until_ = now + kLongestSpin;
  }

  std::vector<clockid_t> clocks_;
  int64_t owed_ = 0, delayed_at_ = 0, shunned_until_ = 0;
};

// Each thread that launches has its own, as with OpenMP.
struct Team {
  OpenMpTeam openmp;
  Pool pool;
};
thread_local std::unique_ptr<Team> team;

// A child has none of the threads, and would wait for OpenMP's even if another library started
// them.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { omp_pause_resource_all(omp_pause_soft); }, nullptr, [] { (void)team.release(); });

// Read at load, since a fork could copy the lock of a function's static while it is held.
const int core_quota = read_core_quota();

// Threads that the user has bound to places are the ones to use.
bool is_bound() { return omp_get_proc_bind() != omp_proc_bind_false; }

}  // namespace

int team_size() {
  const int asked = omp_in_parallel() ? 1 : omp_get_max_threads();
  if (asked == 1) return 1;
  return std::min({asked, omp_get_thread_limit(), omp_get_num_procs(), core_quota});
}

void share(Job job, int workers) {
  if (workers <= 1) return job.body(job.context, 0);
  if (!team) team = std::make_unique<Team>();
  const int size = omp_get_max_threads();
  if (is_bound() || (team->openmp.is_ready(size) && (size == workers || size == team_size())))
    team->openmp.share(job, workers, size);
  else
    team->pool.share(job, workers);
}

void run_tasks(int64_t count, int workers, TaskBody body, const void* context) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1) {
    for (int64_t task = 0; task < count; ++task) body(context, task, 0);
    return;
  }
  Stretches stretches(workers, [&](int worker) {
    return count / workers * (worker + 1) + std::min<int64_t>(worker + 1, count % workers);
  });
  share(workers, [&](int worker) {
    int place = worker;
    for (int64_t task; stretches.claim(place, task);) body(context, task, worker);
  });
}

}  // namespace ckreg::cpu
