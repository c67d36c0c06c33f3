#include "cpu_quota.h"

#include <algorithm>
#include <climits>
#include <fstream>
#include <string>

#include "ckreg/problem.h"

namespace ckreg::cpu {
namespace {

// Without a limit, version 2 has "max" and version 1 has -1.
int64_t quota_in(const std::string& folder) {
  int64_t time = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> time >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> time;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? ceil_div(time, period) : INT_MAX;
}

}  // namespace

int read_core_quota() {
  int64_t least = INT_MAX;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // Every ancestor's limit holds too, and a container sees its own group as the root.
    const std::string root = "/sys/fs/cgroup/" + controllers;
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      least = std::min(least, quota_in(root + path));
    }
  }
  return least;
}

}  // namespace ckreg::cpu
