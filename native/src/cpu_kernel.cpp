#include <memory>

#include "ckreg/cpu/kernel.h"
#include "ckreg/validate.h"

namespace ckreg::cpu {
namespace {

class ScheduledKernel final : public Kernel {
 public:
  ScheduledKernel(const Problem& problem, Schedule schedule, int64_t max_slices, Core core)
      : problem_(problem), schedule_(schedule), max_slices_(max_slices), core_(core) {}

  void launch(const Buffers& buffers) const override {
    const Problem problem{problem_.header, problem_.words, buffers.addresses};
    const std::unique_ptr<Slice[]> slices(new Slice[max_slices_]);
    core_(problem, slices.get(), schedule_(problem, slices.get()));
  }

 private:
  Problem problem_;
  Schedule schedule_;
  int64_t max_slices_;
  Core core_;
};

}  // namespace

Kernel* make_kernel(const Problem& problem, Schedule schedule, int64_t max_slices, Core core) {
  validate_for_cores(problem);
  return new ScheduledKernel(problem, schedule, max_slices, core);
}

int64_t whole_groups(const Problem& problem, Slice* slices) {
  for (int64_t g = 0; g < problem.header->groups; ++g) {
    const Group group = problem.group(g);
    slices[g] = {g, 0, group.extent(kBatch), 0, group.extent(kM), 0, group.extent(kK), false};
  }
  return problem.header->groups;
}

}  // namespace ckreg::cpu
