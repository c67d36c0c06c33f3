// The modes of a problem, merged for each tensor apart. An axis that is broken up for the sake of
// one tensor is often a single run in another.
#pragma once

#include <vector>

#include "ckreg/cpu/tile.h"

namespace ckreg::cpu {

class MergedProblem : public Problem {
 public:
  explicit MergedProblem(const Problem& problem);

  MergedGroup group(int64_t index) const {
    return {Problem::group(index), modes_.empty() ? nullptr : &modes_[index * tensors() * 4]};
  }

 private:
  std::vector<int64_t> numbers_;
  std::vector<Modes> modes_;
};

}  // namespace ckreg::cpu
