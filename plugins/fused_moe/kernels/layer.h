// What ckreg_fused_moe/_family.py encodes: the two products, and then a Layer.
#pragma once

#include "ckreg/problem.h"

namespace fused_moe {

// The addresses of a launch. A scale or a bias that the products do not name is not there.
enum Slot { kX, kUp, kUpScale, kUpBias, kDown, kDownScale, kDownBias, kIds, kWeights, kY, kSlots };

struct Layout {
  ckreg::DType type;
  int64_t row, column;  // strides
};

// As in ckreg/operations/expert_layer/_nonlinearity.py.
struct Nonlinearity {
  int64_t modified;  // if not, the first product's epilogue applies it
  ckreg::Op op;
  ckreg::Gate gate;
  int64_t square;
  double alpha, gate_cap, up_cap, clamp, clamp_after, shift;
};

// A choice is one of a token's experts, and is numbered token * top_k + its place among them. Each
// choice of a real expert gets a row in the last four matrices, which are workspace.
struct Layer {
  int64_t tokens, top_k;
  Layout x, ids, weights, y;
  Layout gathered, wide, hidden, terms;
  Nonlinearity nonlinearity;
};

}  // namespace fused_moe
