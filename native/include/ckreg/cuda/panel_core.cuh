// For large 16-bit operands that TMA cannot describe: packs a panel of each into a buffer that it
// can, multiplies the two with the TMA core, and goes on to the next pair. Each operand has two
// buffers, so that the next panel is packed beside the product.
//
// The family's words are the rows of A and the columns of B in a panel, both multiples of 64.
#pragma once

#include <algorithm>

#include "ckreg/cuda/panel_packer.cuh"
#include "ckreg/cuda/tile_scheduler.cuh"
#include "ckreg/cuda/tma_core.cuh"

namespace ckreg::cuda {

template <class Params, class T>
class PanelKernel final : public Kernel {
 public:
  explicit PanelKernel(const Problem& problem)
      : problem_(problem),
        header_(*problem.header),
        size_{header_.family[kA], header_.family[kB]},
        pitch_(round_up(problem.group(0).extent(kK), kTmaStep)),
        core_(problem, Core::kShape.count(size_[kA], size_[kB])) {
    // The packed problem has one mode of K, and operands whose other modes lie in order.
    const Group group = problem.group(0);
    const int modes = int(header_.first_mode[kK]);
    header_.first_mode[4] = modes + 1;
    words_.assign(problem.words, group.words + modes);
    words_.push_back(group.extent(kK));
    for (int tensor = 0; tensor < problem.tensors(); ++tensor) {
      const int64_t* strides = group.modes(tensor, kBatch).stride;
      const bool packed = tensor < problem.first_d();
      const Axis rows = tensor == kA ? kM : kN;
      for (int64_t mode = 0, stride = pitch_; mode < modes; ++mode) {
        const bool own = mode >= header_.first_mode[rows] && mode < header_.first_mode[rows + 1];
        words_.push_back(!packed ? strides[mode] : own ? stride : 0);
        if (own) stride *= group.words[mode];
      }
      words_.push_back(packed);
    }
    if (ProblemParameter::table_bytes(problem, problem.tensors()) ||
        std::min(size_[kA], size_[kB]) <= 0)
      throw std::invalid_argument("this problem cannot be packed");
  }

  int64_t workspace_bytes() const override {
    return 2 * (size_[kA] + size_[kB]) * pitch_ * sizeof(T);
  }

  void launch(const Buffers& buffers) const override {
    const Problem problem = problem_.at(buffers.addresses);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const DeviceScope scope(problem);
    const Group group = problem.group(0);
    std::vector<uint64_t> addresses(buffers.addresses, buffers.addresses + problem.tensors());
    const Problem packed{&header_, words_.data(), addresses.data()};

    Tile panel = {};
    panel.k_end = group.extent(kK);
    int packs[2] = {};
    const auto pack = [&](Side side, int64_t first) {
      const int count = int(lesser(size_[side], group.extent(side == kA ? kM : kN) - first));
      (side == kA ? panel.m : panel.n) = first;
      (side == kA ? panel.rows : panel.columns) = count;
      T* buffer = reinterpret_cast<T*>(buffers.workspace) +
                  ((side == kB) * 2 * size_[kA] + packs[side] % 2 * size_[side]) * pitch_;
      pack_panel(problem, panel, side, buffer, pitch_, stream, packs[kA] > 0);
      ++packs[side];
      addresses[side] = uintptr_t(buffer) - first * pitch_ * sizeof(T);  // where row zero would be
    };

    // B's panels are walked back and forth, so the one at each turn is packed only once.
    const int64_t across = ceil_div(group.extent(kN), size_[kB]);
    for (panel.batch = 0; panel.batch < group.extent(kBatch); ++panel.batch) {
      for (int64_t i = 0; i * size_[kA] < group.extent(kM); ++i) {
        pack(kA, i * size_[kA]);
        for (int64_t j = 0; j < across; ++j) {
          if (i == 0 || j > 0) pack(kB, (i % 2 ? across - 1 - j : j) * size_[kB]);
          const auto scheduler = WindowScheduler::of(panel, Core::kShape);
          core_.launch(packed, {{packed, problem.tensors(), nullptr}, scheduler, {nullptr, 0}},
                       nullptr, stream, true);
        }
      }
    }
  }

 private:
  using Core = TmaCore<Params, T, WindowScheduler>;

  Problem problem_;
  Header header_;
  std::vector<int64_t> words_;
  int64_t size_[2], pitch_;
  Core core_;
};

}  // namespace ckreg::cuda
