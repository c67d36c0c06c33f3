// Joins the layer's stages, which are compiled once, to one instruction set's code.
#pragma once

#include "ckreg/cpu/tile.h"
#include "layer.h"

namespace fused_moe {

// Matrices in the workspace, and the sums, have rows that are padded to whole cache lines.
struct Routines {
  const ckreg::cpu::TileCore& (*core)(const Layer&, const ckreg::Problem& product);
  // From a row of `wide` to one of `hidden`.
  void (*activate)(const Layer&, const char* from, char* to, int64_t columns);
  // sums += *weight * term
  void (*add)(const Layer&, const char* weight, const char* term, char* sums, int64_t columns);
  void (*store)(const Layer&, const char* sums, char* y, int64_t columns);
};

ckreg::Kernel* make_layer(const ckreg::Problem& up, const Routines& routines);

}  // namespace fused_moe
