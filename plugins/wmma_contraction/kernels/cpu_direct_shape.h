// The tables with which the direct core runs the tiles of one shape.
#pragma once

#include <optional>

#include "cpu_direct_tiling.h"

namespace ckreg::cpu::direct {

class Shape {
 public:
  Shape(const Nest& nest, const Routines& routines, const Scheme& scheme, const Extents& tile);

  std::vector<Patch> patches;
  std::vector<std::optional<Move>> moves;  // of each tensor that is not used in place
  int64_t sums = 1;

 private:
  Tables<Offsets> offsets_;
};

}  // namespace ckreg::cpu::direct
