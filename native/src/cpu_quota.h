#pragma once

namespace ckreg::cpu {

// The cores' worth of time that the process's control groups allow, rounded up, or else INT_MAX.
int read_core_quota();

}  // namespace ckreg::cpu
