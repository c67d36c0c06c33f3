// What passes between the direct core's planner, which is compiled once, and each instruction set's
// loops. Offsets count bytes.
#pragma once

#include "ckreg/kernel.h"

namespace ckreg::cpu::direct {

// Where a tile starts in a tensor, and how much further on the next one does. A routine prefetches
// that far beyond what it touches, so the next tile arrives in whatever order this one is walked.
struct Cursor {
  char* at;
  int64_t ahead;
};

// Moves, between memory and a dense buffer in the type of the sums.

// A cell is 16 bytes, within which shuffles are cheap.
enum class Way {
  runs,          // along the buffer's fastest mode, to or from any dtype
  elements,      // one at a time
  squares,       // transposes a vector's width by a vector's width, and can widen 16 bits to float
  memory_cells,  // a cell in memory by a vector in the buffer
  buffer_cells,  // a vector in memory by a cell in the buffer
  pairs,         // two rows of the buffer are interleaved in memory
  triples,
};

struct Place {
  int64_t memory, buffer;
};

// From each of `starts`, a block of `along` by `across` elements.
struct Pass {
  using Routine = void (*)(const Pass&, Cursor memory, char* buffer);
  Routine routine;
  const Place* starts;
  int64_t start_count, along, across;
  // Of runs and elements: one step along and one across.
  Place step, pitch;
  // The other ways go along in memory and across in the buffer. Each of the first is a row of the
  // buffer, and each of the second a row of memory.
  const int64_t *buffer_rows, *memory_rows;
};

// Products. X is the operand that is always read as vectors, and Y is the other.

struct Offsets {
  int64_t x, y, sums;
};

struct Table {
  const Offsets* entries;
  int64_t count;
};

// The part of a tile that one size of register block covers. X is the same for all rows.
struct Patch {
  // Unless `adds`, the sums are overwritten.
  using Routine = void (*)(const Patch&, Cursor x, Cursor y, Cursor sums, bool adds);
  Routine routine;
  Table repeats, rows, depth;
  int64_t begin, end;  // of the lanes, in whole vectors
  int edge;            // the lanes that count in the last vector
};

inline constexpr int kMostRows = 6, kMostVectors = 4;
inline constexpr int kMostDotRows = 4, kDotRepeats = 4;
inline constexpr int kStreamRows = 2;  // with more, the arithmetic matters as much as the memory
inline constexpr int kSweptTerms = 4;  // of the depth, that a stream adds to its sums at once

// One instruction set's, for one type of sums.
struct Routines {
  DType own;
  int lanes;
  bool masks;                   // whether part of a vector is stored as quickly as a whole one
  int dot_rows;                 // the most in a block
  int most_vectors[kMostRows];  // by the rows of the block
  Pass::Routine (*pass)(Way, DType, bool stores);
  // Vectors run along the result. Y is a scalar for each row, or else vectors like X's.
  Patch::Routine scaled[kMostRows][kMostVectors], paired[kMostVectors];
  Patch::Routine runs[2];  // the same where nothing is summed, and there are no rows
  Patch::Routine float16_runs[2], bfloat16_runs[2];  // which convert all but a scalar Y themselves
  // Vectors run along K, for one repeat or for kDotRepeats. With several rows, those share Y.
  Patch::Routine dots[kMostDotRows][2];
  // The same for long runs that are read once. A patch has all of its rows, and all of its lanes.
  struct {
    Patch::Routine scaled[kStreamRows], paired, runs[2], dots[kStreamRows][2];
  } streams;
  void (*apply)(const Step&, char* sums, int64_t count, const char* d);
};

// The family's first word says that B counts as 1 and is not to be read.
Kernel* make_kernel(const Problem& problem, const Routines& routines);

}  // namespace ckreg::cpu::direct
