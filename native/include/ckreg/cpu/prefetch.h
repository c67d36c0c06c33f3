// Lists of cache lines that will be needed soon. The microkernel requests a few at a time between
// its multiplications, since a burst of requests would stall it.
#pragma once

#include "ckreg/cpu/lines.h"

namespace ckreg::cpu::inline CKREG_ISA {

CKREG_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

CKREG_INLINE void prefetch(const Request& request) {
  CKREG_UNROLL
  for (int i = 0; i < 4; ++i) prefetch(request.first + i * request.step);
}

// Whether lines this far apart, read side by side and once, arrive sooner with no requests. Intel's
// prefetcher follows a stream in each page, and is about a tenth faster left alone.
CKREG_INLINE bool hardware_follows([[maybe_unused]] int64_t line_bytes) {
#ifdef __x86_64__
  return line_bytes >= 4096 && __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Requests beyond kMaxRequests are dropped.
class RequestQueue {
 public:
  struct Batch {
    const Request* first;
    int64_t count;
  };

  RequestQueue(const Scratch& scratch, int index)
      : requests_(scratch.requests + index * kMaxRequests), offsets_(scratch.offsets) {}

  void clear() { begin_ = end_ = 0; }

  // Removes one of `parts` equal shares.
  Batch take(int64_t parts) {
    const int64_t left = end_ - begin_, count = left && parts > 1 ? ceil_div(left, parts) : left;
    begin_ += count;
    return {requests_ + begin_ - count, count};
  }

  void add(Batch batch) {
    const int64_t count = lesser(batch.count, kMaxRequests - end_);
    if (count) __builtin_memcpy(requests_ + end_, batch.first, count * sizeof(Request));
    end_ += count;
  }

  // A matrix with no contiguous mode is left out.
  void add(const Matrix& matrix, Range rows, Range columns) {
    if (!rows.size() || !columns.size()) return;
    if (UnitMode::of(matrix.columns).extent)
      add_runs(matrix, rows, columns);
    else if (UnitMode::of(matrix.rows).extent)
      add_runs(matrix.transposed(), columns, rows);
  }

 private:
  void add_runs(const Matrix& matrix, Range rows, Range columns) {
    const int64_t element = size_of(matrix.type), count = lesser(rows.size(), kMaxColumns);
    const int64_t* const offsets = offsets_;
    list_offsets(matrix.rows, rows.from(rows.begin, count), offsets_, element);
    Request *to = requests_ + end_, *const full = requests_ + kMaxRequests;
    for_each_unit_run(matrix.columns, columns, [&](int64_t, int64_t offset, int64_t length) {
      const uintptr_t base = uintptr_t(matrix.base) + offset * element, bytes = length * element;
      // Steps are equal and at most a line long, so that the run's alignment does not matter.
      const int64_t pieces = (bytes + 5 * kCacheLine - 2) / (4 * kCacheLine);
      const uintptr_t step = uint32_t(bytes + 4 * pieces - 3) / uint32_t(4 * pieces - 1);
      for (int64_t row = 0; row < count && pieces <= full - to; ++row) {
        uintptr_t first = base + offsets[row];
        for (Request* const end = to + pieces; to != end; first += 4 * step)
          *to++ = {in_scalar(first), step};
      }
    });
    end_ = to - requests_;
  }

  Request* const requests_;
  int64_t* const offsets_;
  int64_t begin_ = 0, end_ = 0;
};

}  // namespace ckreg::cpu::inline CKREG_ISA
