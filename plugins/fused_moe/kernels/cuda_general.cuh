// The layer on a core that takes any strides: a launch for each product, the first of which reads
// the tokens through the routing's list.
#pragma once

#include <vector>

#include "ckreg/cuda/dmma_core.cuh"
#include "ckreg/cuda/gather_core.cuh"
#include "ckreg/cuda/skinny_core.cuh"
#include "cuda_passes.h"
#include "cuda_walk.cuh"

namespace fused_moe {

using namespace ckreg;
using namespace ckreg::cuda;

class Schedule {
 public:
  struct Scheduler {
    static constexpr bool kFlat = true, kRagged = true;
    int experts;
    int64_t n, k;
    const int32_t *starts, *a_rows;
    Walk walk;

    CKREG_DEVICE void prefetch() const {}  // the sort has just written them

    CKREG_DEVICE bool locate(const Problem&, TileShape shape, int64_t index, Tile& tile) {
      const auto share_at = [&](int expert) { return sorted_share(starts, experts, expert); };
      const auto count_tiles = [&](int rows) { return shape.count(rows, n); };
      Share share;
      if (walk.find(index, share, experts, share_at, count_tiles) < 0) return false;
      tile = {.batch = share.expert, .k_end = k};
      tile.cut(share.begin, share.end, n, shape, index);
      return true;
    }
  };

  static constexpr int kAddresses = 2;  // `starts` and `a_rows`
  int64_t tiles, elements, table_bytes = 0;

  Schedule(const Problem& problem, TileShape shape) {
    const Group group = problem.group(0);
    const int64_t experts = group.extent(kBatch), rows = experts ? group.extent(kM) : 0;
    start_ = {int(experts), Columns(group).count(), group.extent(kK)};
    tiles = lesser(rows, ceil_div(rows, shape.m) + experts) * ceil_div(start_.n, shape.n);
    elements = rows * start_.n;
  }

  void bind(char*, cudaStream_t) const {}

  Scheduler scheduler(const Problem& problem, char*, cudaStream_t) const {
    const auto lists =
        reinterpret_cast<const int32_t* const*>(problem.addresses + problem.tensors());
    return {start_.experts, start_.n, start_.k, lists[0], lists[1]};
  }

 private:
  Scheduler start_;
};

template <class Core>
class GeneralLayer final : public Kernel {
 public:
  GeneralLayer(const Problem& up, const Trailer& rest)
      : layer_(rest.layer),
        words_(reinterpret_cast<const int64_t*>(up.header), up.end()),
        problems_{reading_tokens(), rest.down},
        passes_(rest.down, layer_, arena_),
        up_(problems_[0]),
        down_(problems_[1]) {
    const auto reserve = [&](const Layout& layout) {
      return arena_.reserve(layer_.tokens * layer_.top_k, layout.row * size_of(layout.type));
    };
    hidden_ = reserve(layer_.hidden), terms_ = reserve(layer_.terms);
    first_result_ = layer_.nonlinearity.modified ? reserve(layer_.wide) : hidden_;
    products_ = arena_.reserve(1, greater(up_.workspace_bytes(), down_.workspace_bytes()));
  }

  int64_t workspace_bytes() const override { return arena_.bytes(); }

  void launch(const Buffers& buffers) const override {
    if (!layer_.tokens || !problems_[1].group(0).extent(kN)) return;
    const DeviceScope scope(problems_[0]);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const uint64_t* const given = buffers.addresses;
    char* const space = buffers.workspace;
    const Routing routing = passes_.routing(given, space);
    const auto multiply = [&](const Kernel& kernel, const Problem& problem, uint64_t a, Slot weight,
                              const char* e, const int32_t* a_rows) {
      uint64_t addresses[6 + Schedule::kAddresses] = {a, given[weight]}, *next = addresses + 2;
      if (problem.members(kB) > 1) *next++ = given[weight + 1];
      if (problem.format(kB).has_zeros) *next++ = given[weight == kUp ? kUpZeros : kDownZeros];
      if (problem.header->d_count) *next++ = given[weight + 2];
      next[0] = uint64_t(e), next[1] = uint64_t(routing.starts), next[2] = uint64_t(a_rows);
      const Buffers own{addresses, space + products_, stream};
      kernel.bind(own), kernel.launch(own);
    };
    passes_.sort(routing, nullptr, 0, stream);
    multiply(up_, problems_[0], given[kX], kUp, space + first_result_, routing.tokens);
    if (layer_.nonlinearity.modified)
      passes_.activate(routing, space + first_result_, space + hidden_, stream);
    multiply(down_, problems_[1], uint64_t(space + hidden_), kDown, space + terms_, nullptr);
    const Terms terms{space + terms_, layer_.terms.type, 1, layer_.terms.row};
    passes_.add_terms(routing, terms, given, false, stream);
  }

 private:
  // The chain describes the first product's A as a gathered copy. Here it is x itself.
  Problem reading_tokens() {
    const Problem up = Problem::starting_at(words_.data());
    const auto stride = [&](Axis axis) -> int64_t& {
      return words_[up.group(0).modes(kA, axis).stride - words_.data()];
    };
    stride(kM) = layer_.x.row, stride(kK) = layer_.x.column;
    return up;
  }

  const Layer& layer_;
  std::vector<int64_t> words_;
  Problem problems_[2];
  Arena arena_;
  Passes passes_;
  TiledKernel<Schedule, Core> up_, down_;
  int64_t first_result_, hidden_, terms_, products_;
};

template <class Params, class T>
Kernel* make_general(const Problem& up, const Trailer& rest) {
  if constexpr (Params::core == "dmma") {
    using Core = DmmaCore<Params, T, Schedule::Scheduler>;
    Core::validate(up), Core::validate(rest.down);
    return new GeneralLayer<Core>(up, rest);
  } else if constexpr (Params::core == "skinny") {
    return new GeneralLayer<skinny::Core<Params, T, Schedule::Scheduler>>(up, rest);
  } else {
    static_assert(Params::core == "gather");
    return new GeneralLayer<GatherCore<Params, T, Schedule::Scheduler>>(up, rest);
  }
}

}  // namespace fused_moe
