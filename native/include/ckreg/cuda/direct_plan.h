// What the direct core's kernels are told. The host plans it once for a problem.
//
// A block visits one box of the modes at a time. Each tensor's part of a box is a set of contiguous
// rows, and lies in shared memory at the same addresses modulo 16 as in global memory. So it moves
// in chunks of 16 bytes at any alignment, and an element's place is still linear in its indices.
//
// Boxes at the end of a mode are short. Such a mode has a field of bits in a word of coordinates,
// with a guard bit above it. Adding a visit's bias sets the guard of any index past the end.
#pragma once

#include "ckreg/problem.h"

namespace ckreg::cuda::direct {

constexpr int kThreads = 256, kChunkBytes = 16, kSectorBytes = 32;
constexpr int kMostRank = 16, kMostDs = 4, kMostSteps = 8;  // _direct.py refuses more
constexpr int kMostRowDigits = 6, kMostItemDigits = 10, kMostTerms = 64, kMostRegisters = 8;
constexpr int kMostResults = 32;

// The place of E in lists that start with kA and kB.
constexpr int kResult = 2;

// A field that is past the end in whatever has it: a visit's bias, a term, or both.
constexpr uint32_t kVoid = 1u << 30, kVoidGuards = 3u << 30;

// A thread's work is an item: `a` elements of A times `b` of B, for each term of the sum.
struct Variant {
  int a, b;
  bool paired = false;  // each of A's goes with one of B's, and not with all
  bool tensor = false;  // a warp's items are the fragments of an mma

  constexpr int results() const { return paired ? a : a * b * (1 + tensor); }
  // That share a multiprocessor, which caps the registers.
  constexpr int blocks(int sum_size) const { return (results() + a + b) * sum_size > 160 ? 3 : 4; }
};

enum VariantName { kSingle, kPairs, kColumn, kSquare, kOblong, kThinMma, kWideMma, kVariantCount };

CKREG_INLINE constexpr Variant variant_of(int name) {
  constexpr Variant kAll[] = {
      {1, 1}, {8, 8, true}, {8, 1}, {4, 4}, {8, 4}, {4, 1, false, true}, {4, 2, false, true}};
  return kAll[name];
}

// By the operands' sizes in bytes.
constexpr bool is_compiled(int name, int a, int b) {
  return name == kOblong ? a == 4 : !variant_of(name).tensor || (a == b && a != 4);
}

// Exact while the dividend times the divisor is under 2^31.
struct Divisor {
  uint32_t value, reciprocal;

  static Divisor of(uint32_t value) { return {value, uint32_t(ceil_div(int64_t(1) << 31, value))}; }

  // Removes the fastest digit from a flat index and returns it.
  CKREG_INLINE uint32_t take(uint32_t& index) const {
    const uint32_t rest = uint64_t(2 * index) * reciprocal >> 32, digit = index - rest * value;
    index = rest;
    return digit;
  }
};

// Offsets and strides in this file count bytes, but for those of the Ds.
struct alignas(16) Row {
  int64_t global;
  uint32_t shared, coordinates;
};

// A tensor's part of a box.
struct Rows {
  struct Digit {
    Divisor extent;
    uint32_t shared, coordinates;
    int64_t global;
  };

  uint64_t address;
  uint32_t data, table;  // in shared memory
  uint32_t count, length;
  Divisor elements;  // of a row, in a result that is not copied
  int lane_bits;     // of the threads that share a row's chunks
  int rank;
  Digit digits[kMostRowDigits];
};

// A mode that has several boxes.
struct Cut {
  int64_t count, stride[3];
  uint32_t step;          // in indices
  uint32_t bias;          // added for the last box
  uint16_t shortfall[3];  // of its rows
  uint16_t mode;
};

struct alignas(8) Item {
  static constexpr uint16_t kIdle = 0xffff, kOneColumn = 1;  // as, and in, the result's offset
  uint32_t operands;                                         // A's offset, then B's
  uint16_t result, coordinates;
};

struct Items {
  // Lanes may overhang two modes. `edges` has a field of 16 bits for each, like the coordinates.
  static constexpr uint32_t kEdgeGuards = 0x80008000;
  struct Digit {
    Divisor extent;
    uint32_t operands, result, coordinates, edges, addend;
  };

  uint32_t table, count, edge_bias;
  uint32_t addends;  // a second table, of where each item starts among them
  uint32_t next_column_edge, next_column, next_addend;  // for the second of a fragment's pair
  int rank;
  Digit digits[kMostItemDigits];
};

struct alignas(16) Term {
  uint32_t offset[2], coordinates;
};

// An epilogue that only adds a D is applied in registers. Shared memory then holds that D's part of
// the box, as sums.
struct Addends {
  struct Digit {
    Divisor extent;
    uint32_t coordinates, mode;
  };

  uint32_t data, count;
  int rank;
  Digit digits[kMostRowDigits];
  uint32_t offsets[kMostResults];
};

struct Epilogue {
  struct D {
    uint64_t address;
    DType dtype;
    int64_t stride[kMostRank];  // in elements
  };

  DType dtype;
  int step_count, d_count;
  Step steps[kMostSteps];
  D ds[kMostDs];
};

// One box. A block has a ring of these, and describes half of it at a time.
struct alignas(16) Visit {
  static constexpr int kRing = 32;
  // Flags: whether the box before or after writes the sector in which a row of E starts or ends,
  // and whether the tile is stored after this visit.
  static constexpr uint32_t kLeavesStart = 1, kLeavesEnd = 2, kStores = 4;
  uint64_t address[3];
  uint32_t bias, length[3], flags;
  int64_t d_offset[kMostDs];
};

// A unit is a tile of the result and one split of its sums, which takes `visits` boxes of K.
struct Plan {
  int64_t units, tiles, k_boxes, splits, visits, split_stride;
  uint32_t bias, guards, k_guards;
  uint32_t stage_bytes, ring;
  int kept_cuts, cut_count, term_count, kept_rank;
  // Writing a part of a sector takes as long as writing several whole ones. So boxes may overlap
  // along the mode that ends E's rows, and each then writes only whole sectors.
  int overlapping_cut;
  bool ragged_chunks;  // whether a row of E may start or end within one
  bool prefetches;     // the sectors that are written in part
  bool b_is_one;
  bool packed;  // a term of an mma is two neighbours in memory
  bool copied;  // the result has its own dtype in shared memory, and leaves in chunks
  // Threads that share a sum leave their parts in as many images of the tile, this far apart.
  uint32_t images, image_bytes;
  Rows rows[3];
  Cut cuts[kMostRank];
  Items items;
  uint32_t operand_offsets[2][kMostRegisters], result_offsets[kMostResults];
  Term terms[kMostTerms];
  Divisor box[kMostRank];
  Addends addends;
  Epilogue epilogue;
};

// The second pass of a split sum. Each split's sums are dense, in the order of E's modes.
struct Totals {
  uint64_t sums, address;
  int64_t elements, splits;
  int lane_bits;  // of the threads that lie along the elements; the others share the splits
  int rank;
  int64_t extent[kMostRank], stride[kMostRank];
  Epilogue epilogue;
};

}  // namespace ckreg::cuda::direct
