// What the complex core needs of an instruction set. native/src/cpu_complex.cpp has the rest.
#pragma once

#include "ckreg/kernel.h"

namespace ckreg::cpu::complex {

inline constexpr int kStripRows = 6;

// Multiplies a packed strip of A, [depth][rows], by a packed panel of B, [depth][panel_bytes]. The
// rows of `sums` are `pitch` bytes apart.
using Microkernel = void (*)(const void* strip, const void* panel, int64_t depth, char* sums,
                             int64_t pitch, bool add);

struct Routines {
  int panel_bytes;
  Microkernel multiply[kStripRows];  // by the rows, less one
};

Kernel* make_kernel(const Problem& problem, const Routines& routines);

}  // namespace ckreg::cpu::complex
