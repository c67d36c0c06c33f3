// What ckreg_fused_moe/_family.py encodes: the two products, and then a Layer.
#pragma once

#include "ckreg/validate.h"

namespace fused_moe {

// The addresses of a launch. A scale or a bias that the products do not name is not there.
enum Slot {
  kX,
  kUp,
  kUpScale,
  kUpBias,
  kDown,
  kDownScale,
  kDownBias,
  kIds,
  kWeights,
  kY,
  kUpZeros,
  kDownZeros,
  kSlots
};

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
  // With int8 or fp8, an instance may round the rows of both products so. Otherwise it is add.
  ckreg::Op activations;
};

// What follows the first product.
struct Trailer {
  ckreg::Problem down;
  const Layer& layer;
};

inline Trailer read_chain(const ckreg::Problem& up) {
  using namespace ckreg;
  const int64_t* const trailer = up.end();
  require(*trailer > 0, "a layer needs a chain, and the length of its trailer is ", *trailer);
  const Problem down = Problem::starting_at(trailer + 1);
  require((trailer + 1 + *trailer - down.end()) * sizeof *trailer == sizeof(Layer),
          "this is not the chain of a layer; the length of its trailer is ", *trailer);
  const Layer& layer = *reinterpret_cast<const Layer*>(down.end());
  validate_codes(down);
  for (const Problem* product : {&up, &down}) validate_for_cores(*product);
  for (const Layout* each : {&layer.weights, &layer.y})
    require(is_floating(each->type), "the layer takes no weights or result of dtype code ",
            each->type);
  require(is_activation(layer.nonlinearity.op), "the layer takes no activation of code ",
          layer.nonlinearity.op);
  return {down, layer};
}

}  // namespace fused_moe
