#include "cpu_host.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace ckreg::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kScratchBytes = 2 * kHugePage;

// Read at load, since a fork could copy the lock of a function's static while it is held.
const int64_t l2_bytes = [] {
  int64_t reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return reported > 0 ? greater<int64_t>(reported, 256 << 10) : 512 << 10;
}();

Scratch carve(char* memory) {
#ifdef MADV_HUGEPAGE
  // Small pages fall unevenly on the sets of the L2 cache, which then holds less of a packed block.
  madvise(memory, kScratchBytes, MADV_HUGEPAGE);
#endif
  const auto take = [&](int64_t bytes) {
    constexpr int64_t kGap = 5 * kCacheLine;  // the buffers start in different sets
    void* const start = memory;
    memory += bytes + kGap;
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(memory - kGap, kGap);
#endif
    return start;
  };
  return {static_cast<int64_t*>(take(2 * kMaxColumns * sizeof(int64_t))),
          static_cast<Request*>(take(2 * kMaxRequests * sizeof(Request))),
          take(kMaxColumns * sizeof(double)),
          take(kBandRows * (kMaxPackedDepth + 16) * sizeof(double)),
          take(kMaxBlockBytes),
          take(kMaxBlockBytes),
          take(kMaxBlockBytes)};
}

}  // namespace

Memory allocate(int64_t bytes, int64_t alignment) {
  Memory memory(static_cast<char*>(std::aligned_alloc(alignment, round_up(bytes, alignment))));
  if (!memory) throw std::bad_alloc();
  return memory;
}

const Scratch* team_scratch(int threads) {
  thread_local std::vector<Memory> owned;
  thread_local std::vector<Scratch> team;
  while (std::ssize(team) < threads) {
    owned.push_back(allocate(kScratchBytes, kHugePage));
    team.push_back(carve(owned.back().get()));
  }
  return team.data();
}

int64_t l2_cache_bytes() { return l2_bytes; }

}  // namespace ckreg::cpu
