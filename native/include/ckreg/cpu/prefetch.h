// Lists of cache lines that will be needed soon. The microkernel requests a few at a time between
// its multiplications, since a burst of requests would stall it.
#pragma once

#include "ckreg/cpu/formats.h"

namespace ckreg::cpu::inline CKREG_ISA {

CKREG_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// For the lines of dot products. Pairs are chosen on AMD's processors, and Zen 5 streams those
// faster into the first cache.
CKREG_INLINE void prefetch_stream(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kPaired ? 3 : 2);
}

inline constexpr int kPieceBytes = 4 * kCacheLine;  // that are requested at once

// Requests the next piece, and returns the request that has the one after.
CKREG_INLINE Request* prefetch_piece(Request* request) {
  const uintptr_t first = request->first, last = request->last;
  prefetch(first);
  CKREG_UNROLL
  for (int at = kCacheLine; at < kPieceBytes; at += kCacheLine) prefetch(lesser(first + at, last));
  request->first = first + kPieceBytes;
  return request + (first + kPieceBytes > last);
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
  RequestQueue(const Scratch& scratch, int index)
      : requests_(scratch.requests + index * kMaxRequests), offsets_(scratch.offsets) {
    clear();
  }

  Request* begin() const { return begin_; }
  Request* end() const { return end_; }
  int64_t pieces() const { return pieces_; }

  void clear() {
    begin_ = end_ = requests_;
    pieces_ = 0;
  }

  CKREG_INLINE void add(uintptr_t first, uintptr_t last) {
    if (end_ == requests_ + kMaxRequests) return;
    first &= -kCacheLine;
    *end_++ = {first, last};
    pieces_ += (last - first) / kPieceBytes + 1;
  }

  // Takes over part / whole of the other's pieces.
  void take(RequestQueue& other, int64_t part, int64_t whole) {
    uint64_t wanted = part < whole ? quotient(other.pieces_ * part, whole) : other.pieces_;
    other.pieces_ -= wanted;
    while (wanted) {
      Request& request = *other.begin_;
      const uint64_t count = lesser(wanted, (request.last - request.first) / kPieceBytes + 1);
      add(request.first, lesser(request.last, request.first + count * kPieceBytes - 1));
      request.first += count * kPieceBytes;
      other.begin_ += request.first > request.last;
      wanted -= count;
    }
  }

  // For lines along K. The processor's own prefetcher is better left alone with long ones.
  void add_operand(const Matrix& matrix, Range rows, Range depth) {
    const int64_t bytes = lesser(depth.size(), matrix.columns.extent[0]) * size_of(matrix.type);
    if (matrix.columns.stride[0] != 1 || !hardware_follows(2 * bytes)) add(matrix, rows, depth);
  }

  void add_quantized(const Quantized& operand, Range rows, Range depth) {
    const Range block_rows = Quantized::shifted(rows, operand.row_shift);
    if (operand.scales.base) add(operand.scales, block_rows, operand.blocks(depth));
    if (operand.zeros.base) add(operand.zeros, block_rows, operand.blocks(depth));
    add(operand.values, rows, operand.bytes(depth));
  }

  // A matrix with no run of neighbours is left out, since listing it would take too long.
  void add(const Matrix& matrix, Range rows, Range columns) {
    if (has_runs(matrix.columns, columns))
      add_runs(matrix, rows, columns);
    else if (has_runs(matrix.rows, rows))
      add_runs(matrix.transposed(), columns, rows);
  }

 private:
  static CKREG_INLINE bool has_runs(const Modes& modes, Range range) {
    const UnitMode unit = UnitMode::of(modes);
    if (unit.period > 1) return unit.within(range.size()) >= 16;
    return modes.stride[0] == 1 || modes.stride[0] == 2;
  }

  void add_runs(const Matrix& matrix, Range rows, Range columns) {
    const int64_t element = size_of(matrix.type), row_bytes = matrix.rows.stride[0] * element;
    const int64_t pitch = element * (UnitMode::of(matrix.columns).extent ? 1 : 2);
    int64_t *const row_runs = offsets_, *end = row_runs;  // the offset and the rows of each
    for_each_run(matrix.rows, rows.from(rows.begin, kMaxColumns),
                 [&](int64_t, int64_t offset, int64_t length) {
                   *end++ = offset * element;
                   *end++ = length;
                 });
    RequestQueue queue = *this;  // which stays in registers
    for_each_unit_run(matrix.columns, columns, [&](int64_t, int64_t offset, int64_t length) {
      const int64_t bytes = (length - 1) * pitch + element;
      const bool dense = row_bytes >= 0 && row_bytes <= bytes + kCacheLine;  // rows make one span
      for (const int64_t* run = row_runs; run != end; run += 2) {
        const int64_t spans = dense ? 1 : run[1], span = (run[1] - spans) * row_bytes + bytes;
        uintptr_t first = uintptr_t(matrix.base) + offset * element + run[0];
        for (int64_t i = 0; i < spans; ++i, first += row_bytes) queue.add(first, first + span - 1);
      }
    });
    *this = queue;
  }

  Request *requests_, *begin_, *end_;
  int64_t* offsets_;
  int64_t pieces_;
};

}  // namespace ckreg::cpu::inline CKREG_ISA
