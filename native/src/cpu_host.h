// What the CPU core needs from the machine: scratch memory and the size of a cache.
#pragma once

#include <cstdlib>
#include <memory>

#include "ckreg/cpu/tile.h"

namespace ckreg::cpu {

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<char[], Free>;

// Uninitialised. It throws std::bad_alloc.
Memory allocate(int64_t bytes, int64_t alignment);

// One Scratch for each thread of a team. The calling thread owns them until it exits, so that a
// failure is known before the team starts and launches from other threads share nothing.
const Scratch* team_scratch(int threads);

int64_t l2_cache_bytes();

}  // namespace ckreg::cpu
