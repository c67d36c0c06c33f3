// What passes between the partition, which is compiled once, and each instruction set's tile code.
#pragma once

#include "ckreg/cpu/kernel.h"

namespace ckreg::cpu {

inline constexpr int kCacheLine = 64;

// Bounds on a tile, which size the scratch memory.
inline constexpr int64_t kMaxColumns = 4096;
inline constexpr int64_t kMaxPackedColumns = 2304;  // for which the sums of a band fit
inline constexpr int64_t kMaxPackedDepth = 1024;    // elements, or words of int8
inline constexpr int64_t kMaxBlockBytes = 1 << 20;  // of packed operands, and of sums
inline constexpr int64_t kMaxRequests = 1 << 12;    // in one list
inline constexpr int64_t kMaxRoundedRows = 192, kMaxRoundedDepth = 2048;  // of packed int8 rows
inline constexpr int64_t kMaxQuantizedColumns = 512, kMaxQuantizedDepth = 16384;  // or streamed
inline constexpr int kMaxStripRows = 8;
inline constexpr int kBandRows = 48;  // a multiple of every strip's height and vector's width

// With a quantized operand, K tiles and splits start at multiples of this.
inline constexpr int64_t kFormatDepth = 128;

// Fewer neighbours than this are moved one by one, which then beats transposing a square.
inline constexpr int kShortestRun = 3;

// Memory to prefetch, from the start of a cache line to its last byte.
struct Request {
  uintptr_t first, last;
};

// One thread's working memory, aligned to cache lines.
struct Scratch {
  int64_t* offsets;   // 2 * kMaxColumns of them
  Request* requests;  // two lists
  void* bias;         // kMaxColumns
  void* band;         // kBandRows padded lines of kMaxPackedDepth
  void* packed;       // kMaxBlockBytes, as are the next two
  void* sums;
  void* member;  // what is about to be folded into an operand or the sums
};

struct Range {
  int64_t begin, end;
  CKREG_INLINE int64_t size() const { return end - begin; }
  CKREG_INLINE bool operator!=(const Range& other) const {
    return begin != other.begin || end != other.end;
  }
  // At most `count` indices from `first`.
  CKREG_INLINE Range from(int64_t first, int64_t count) const {
    return {first, lesser(first + count, end)};
  }
};

// Two axes of one tensor, in one batch.
struct Matrix {
  char* base;
  DType type;
  Modes rows, columns;
  CKREG_INLINE Matrix transposed() const { return {base, type, columns, rows}; }
};

CKREG_INLINE bool is_contiguous(const Modes& modes) {
  return modes.rank == 1 && (modes.stride[0] == 1 || modes.extent[0] == 1);
}

// The mode whose stride is one, and how far apart its neighbours are in the flat index.
struct UnitMode {
  int64_t extent = 0, period = 1;  // no extent if there is no such mode

  static CKREG_INLINE UnitMode of(const Modes& modes) {
    int64_t period = 1;
    for (int i = 0; i < modes.rank; period *= modes.extent[i++])
      if (modes.stride[i] == 1 && modes.extent[i] > 1) return {modes.extent[i], period};
    return {};
  }
  CKREG_INLINE bool is_first() const { return extent && period == 1; }
  // The most neighbours among so many consecutive indices.
  CKREG_INLINE int64_t within(int64_t count) const {
    return lesser(extent, period == 1 ? count : quotient(count, period));
  }
};

// A group in which each tensor has its own modes: those that follow one another in it are merged.
struct MergedGroup : Group {
  const Modes* merged;  // by tensor and axis, or null if no axis has two modes

  CKREG_INLINE Modes modes(int tensor, Axis axis) const {
    return merged ? merged[4 * tensor + axis] : Group::modes(tensor, axis);
  }
};

// Whether an operand has scales that change along K. Those of int8 do not.
CKREG_INLINE bool is_blocked(const Problem& problem, Side side) {
  return problem.format(side) && problem.format(side).op != Op::int8;
}

// The members that are combined while an operand is loaded. Later ones only multiply it and are
// constant along K, so they multiply the sums instead.
CKREG_INLINE int loaded_members(const Problem& problem, const Group& group, Side side) {
  int count = problem.format(side).op == Op::int8 ? 1 : problem.members(side);
  while (count > 1 && problem.combine(side)[count - 2].op == Op::multiply &&
         group.modes(problem.operand(side) + count - 1, kK).broadcast())
    --count;
  return count;
}

// How many blocks of sums a tile has: those of gates and ups are apart if they lie in halves.
CKREG_INLINE int sum_blocks(const Problem& problem) {
  return problem.header->gate == Gate::halves ? 2 : 1;
}

// A or B, with M or N as its rows and K as its columns.
struct Operand {
  int first, members;  // the tensors that are loaded
  const Step* steps;
  Axis axis;

  CKREG_INLINE bool is_blocked() const { return members > 1 && is_format(steps->op); }
};

enum class Method {
  zero,
  packed,         // outer products of a strip of rows and a packed panel
  dot_products,   // streams a right operand that runs along K
  scaled_vectors  // streams a right operand that runs along the columns
};

// A block of E and the part of K to sum over. Vectors run along the columns. The rows are M and
// the left operand is A, or the rows are N and the left operand is B.
struct Tile {
  const Problem* problem;
  MergedGroup group;
  int64_t batch, batches;  // the first, and how many
  Operand left, right;
  Range rows, columns, depth;
  int64_t depth_step;
  Method method;
  void* split_sums;  // if not null, the sums go here, `pitch()` apart, and E is not written
  bool across_batches = false;   // E is written after the last batch, in vectors along them
  bool keeps_right = false;      // the thread's next tile may use this one's packed right operand
  const Tile* next = nullptr;    // the thread's next tile, if that is known and has the same method
  bool follows_another = false;  // this was the `next` of the last one
  bool shares_right = false;     // the thread's last tile left this one's right operand packed

  // Empty after the last.
  CKREG_INLINE Range k_tile(int64_t index) const {
    return depth.from(lesser(depth.begin + index * depth_step, depth.end), depth_step);
  }
  CKREG_INLINE int64_t pitch() const { return round_up(columns.size(), 16); }
  // An odd number of cache lines spreads the batches' sums over the cache's sets.
  CKREG_INLINE int64_t batch_pitch() const { return rows.size() * pitch() | 16; }
  CKREG_INLINE Range batch_range() const { return {batch, batch + batches}; }

  // With gates in halves, the columns are those of the gates and of E. The ups are a second tile,
  // whose sums follow the gates'. With interleaved gates, the columns hold both.
  CKREG_INLINE Gate gate() const { return problem->header->gate; }
  CKREG_INLINE Range up_columns() const {
    const int64_t half = group.extent(kN) / 2;
    return {columns.begin + half, columns.end + half};
  }
  CKREG_INLINE Range e_columns() const {
    return gate() == Gate::interleaved ? Range{columns.begin / 2, columns.end / 2} : columns;
  }

  CKREG_INLINE Matrix matrix(int tensor, Axis row_axis, Axis column_axis, int64_t index,
                             Axis fixed = kBatch) const {
    const DType type = problem->dtype(tensor);
    return {group.base(tensor) + group.modes(tensor, fixed).offset(index) * size_of(type), type,
            group.modes(tensor, row_axis), group.modes(tensor, column_axis)};
  }
  CKREG_INLINE Matrix member(const Operand& operand, int index = 0) const {
    return matrix(operand.first + index, operand.axis, kK, batch);
  }
  CKREG_INLINE Matrix over_result(int tensor) const {
    return matrix(tensor, left.axis, right.axis, batch);
  }
  // One row of E in each batch.
  CKREG_INLINE Matrix row_of_batches(int64_t row) const {
    return matrix(problem->e(), kBatch, right.axis, row, left.axis);
  }
};

// An instance, for one type of sums.
struct TileCore {
  int sum_bytes, operand_bytes, lanes;
  int packing_bytes;              // of room, for each element that is packed
  int strip_rows, panel_columns;  // the register tile; zero if the instance only streams
  int stream_rows;                // slices with more rows than this are packed
  int decoded_rows;               // the same, if it is less, with blocks
  bool rounds;                    // A is multiplied as int8, in blocks
  void (*compute)(const Tile&, const Scratch&);
  // Adds the splits' sums, which are `stride` elements apart, and writes E.
  void (*reduce)(const Tile&, int64_t splits, int64_t stride, const Scratch&);
};

// Cuts the slices into tiles and runs them on the team. The result does not depend on
// how many there are. It throws std::bad_alloc before anything is written.
void run_tiles(const Problem& problem, const Slice* slices, int64_t count, const TileCore& core);

}  // namespace ckreg::cpu
