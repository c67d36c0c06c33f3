// What the complex core needs of an instruction set. native/src/cpu_complex.cpp has the rest.
#pragma once

#include "ckreg/kernel.h"

namespace ckreg::cpu::complex {

inline constexpr int kStripRows = 6;

// Rows of A. Offsets count its elements.
struct Strip {
  const void* start;
  const int64_t* rows;
  int64_t step;  // along K
};

// Multiplies it by a packed panel of B, [depth][panel_bytes]. Rows of `sums` are `pitch` bytes
// apart.
using Microkernel = void (*)(const Strip&, const void* panel, int64_t depth, char* sums,
                             int64_t pitch, bool add);

// Sums that share no operand. A vector's lanes run along either the results or their terms.
struct Sums {
  const void* operands[2];
  const int64_t* along[2];     // offsets of the elements that lanes take
  const int64_t* across[2];    // and of the others
  int64_t lanes, run, others;  // `run` of the lanes lie as `Access` says, and so does each next run
  void* sums;
  bool add;
};
enum Access { kGathered, kDense, kRepeated };
using SumRoutine = void (*)(const Sums&);

struct Routines {
  int vector_bytes, panel_bytes;
  Microkernel multiply[kStripRows];       // by the rows, less one
  SumRoutine results[3][3], terms[3][3];  // by the lanes, and the Access of A and of B
};

// With the family's first word set, A is never read and counts as a real one.
CKREG_INLINE bool has_real_a(const Problem& problem) {
  return problem.header->family[0] || !is_complex(problem.dtype(kA));
}

Kernel* make_kernel(const Problem& problem, const Routines& routines);

}  // namespace ckreg::cpu::complex
