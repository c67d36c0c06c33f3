#include "cpu_modes.h"

namespace ckreg::cpu {
namespace {

Modes merge(const Modes& modes, int64_t* extent, int64_t* stride) {
  int rank = 0;
  for (int i = 0; i < modes.rank; ++i) {
    if (rank && modes.stride[i] == stride[rank - 1] * extent[rank - 1]) {
      extent[rank - 1] *= modes.extent[i];
    } else {
      extent[rank] = modes.extent[i];
      stride[rank++] = modes.stride[i];
    }
  }
  return {extent, stride, rank};
}

}  // namespace

MergedProblem::MergedProblem(const Problem& problem) : Problem(problem) {
  if (header->first_mode[4] == 4) return;
  numbers_.resize(2 * header->groups * tensors() * header->first_mode[4]);
  modes_.reserve(header->groups * tensors() * 4);
  int64_t* free = numbers_.data();
  for (int64_t index = 0; index < header->groups; ++index) {
    for (int tensor = 0; tensor < tensors(); ++tensor) {
      for (const Axis axis : {kBatch, kM, kN, kK}) {
        const Modes modes = problem.group(index).modes(tensor, axis);
        modes_.push_back(merge(modes, free, free + modes.rank));
        free += 2 * modes.rank;
      }
    }
  }
}

}  // namespace ckreg::cpu
