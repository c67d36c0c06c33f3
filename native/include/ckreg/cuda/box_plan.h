// Where each element of the box core's tile lies, in its tensor and in shared memory.
#pragma once

#include "ckreg/cuda/box_search.h"

namespace ckreg::cuda::box {

// In bytes. The top bits of `shared` mark what the last box of each ragged mode of K repeats.
struct alignas(8) Place {
  int32_t global;
  uint32_t shared;
};
constexpr uint32_t kFirstMark = 1u << 30, kMarks = ~(kFirstMark - 1);

// The coordinates of an index, the fastest first.
struct Digits {
  struct Digit {
    uint32_t span;
    Place step;
    uint16_t repeated, mark;  // coordinates below `repeated` get the mark
  };
  int count;
  Digit of[kMostModes + 1];

  CKREG_INLINE Place place(uint32_t index, int first, int last) const {
    Place place = {};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = first; i < last; ++i) {
      const uint32_t rest = quotient(index, of[i].span), coordinate = index - rest * of[i].span;
      place.global += int32_t(coordinate) * of[i].step.global;
      place.shared += coordinate * of[i].step.shared;
      if (coordinate < of[i].repeated) place.shared += kFirstMark << of[i].mark;
      index = rest;
    }
    return place;
  }
};

// A tensor's box in the order of its memory. A thread keeps one place along a line, which is the
// first digits, and a table gives the lines' places.
struct Walk {
  Digits digits;
  int line_digits, line_length, lines;
  int width;         // bytes that move at once
  int start, table;  // the places of the box and the table in shared memory
};

struct Plan {
  // A mode's last box starts early, so that every box is whole. Outside K it computes some results
  // again, and along K it takes zeros for what it repeats.
  struct Cut {
    uint32_t count, span, last, marks;
    int64_t stride[3];  // in bytes
  };
  struct Operand {
    int start, batch_bytes, pitch, along_k;
    bool stays;  // one box serves every tile
  };

  uint64_t address[3];
  Walk walk[3];
  Operand operand[2];
  Digits axes[3];  // the result's places in shared memory, by batch, row and column
  int spans[3], axis_table[3];
  DType result;
  int run_bytes;  // if E's lines are unaligned runs, which move as the chunks that they touch
  int steps, paired, operand_bytes, shared_bytes;
  uint32_t tiles, chunks;
  int cut_count, depth_cuts;  // those of K come first
  Cut cuts[kMostModes];
};

class Planner {
 public:
  explicit Planner(const Shape& shape) : shape_(shape), modes_(shape.modes) {
    for (auto& strides : shared_) strides.resize(modes_.size());
    reserve(16);  // spare, for the sums that lie outside the box
    for (const int side : {kA, kB}) lay_out_operand(side);
    plan_.operand_bytes = plan_.shared_bytes;
    plan_.steps = ceil_div(shape.span(kK), depth_step(shape.size));
    lay_out_result();
    cut();
    walk(kA), walk(kB);
    shape.run_modes() ? walk_runs() : walk(kResult);
  }

  const Plan& plan() const { return plan_; }

 private:
  int reserve(int64_t bytes) {
    const int start = plan_.shared_bytes;
    plan_.shared_bytes += round_up(bytes, 16);
    return start;
  }

  void lay_out_operand(int side) {
    const int pitch = shape_.pitch(side), batch_bytes = shape_.batch_bytes(side);
    const bool along_k = shape_.along_k[side];
    const bool stays =
        std::ranges::all_of(shape_.order[side], [&](int i) { return modes_[i].count() == 1; });
    plan_.operand[side] = {reserve(shape_.span(kBatch) * batch_bytes), batch_bytes, pitch, along_k,
                           stays};
    starts_[side] = plan_.operand[side].start;
    const auto lay = [&](int axis, int64_t stride) {
      for (const int i : shape_.axes[axis]) shared_[side][i] = stride, stride *= modes_[i].span;
    };
    lay(kBatch, batch_bytes);
    lay(kK, along_k ? shape_.size : pitch);
    lay(kM + side, along_k ? pitch : shape_.size);
  }

  // In E's own order, with the padding that best spreads a warp's sums over the banks.
  void lay_out_result() {
    const std::vector<int>& order = shape_.order[kResult];
    const int size = shape_.sizes[kResult],
              unit = greater(shape_.width(kResult) * size, lesser(2 * size, 8));
    std::vector<int> pads(order.size());
    const auto lay = [&] {
      int64_t stride = size;
      for (size_t j = 0; j < order.size(); ++j) {
        shared_[kResult][order[j]] = stride;
        stride = stride * modes_[order[j]].span + pads[j];
      }
      for (int axis = 0; axis < 3; ++axis) {
        Digits& digits = plan_.axes[axis] = {};
        for (const int i : shape_.axes[axis])
          digits.of[digits.count++] = {uint32_t(modes_[i].span),
                                       {0, uint32_t(shared_[kResult][i])}};
        plan_.spans[axis] = shape_.span(axis);
      }
      const auto& columns = shape_.axes[kN];
      plan_.paired =
          size < 8 && !columns.empty() && columns[0] == order[0] && modes_[order[0]].span % 2 == 0;
      return stride;
    };
    const int64_t plain = lay();
    for (size_t j = greater(shape_.run_modes(), 1) - 1; j + 1 < order.size(); ++j) {
      int best = 0, least = conflicts();
      for (pads[j] = unit; pads[j] <= 64 && lay() <= plain * 9 / 8 + 64; pads[j] += unit)
        if (const int found = conflicts(); found < least) best = pads[j], least = found;
      pads[j] = best, lay();
    }
    starts_[kResult] = reserve(lay() + 48);  // a run's last chunks reach past it
    for (int axis = 0; axis < 3; ++axis)
      plan_.axis_table[axis] = reserve(4 * round_up(plan_.spans[axis], axis ? kUnit : 1));
  }

  // The most words that one bank gets from a warp's first store.
  int conflicts() const {
    const auto offset = [&](int axis, int index) {
      const Digits& digits = plan_.axes[axis];
      return digits.place(lesser(index, plan_.spans[axis] - 1), 0, digits.count).shared;
    };
    uint32_t words[32];
    for (int lane = 0; lane < 32; ++lane)
      words[lane] = (offset(kM, lane / 4) + offset(kN, lane % 4 * 2)) / 4;
    std::ranges::sort(words);
    int banks[32] = {};
    for (int i = 0; i < 32; ++i) banks[words[i] % 32] += !i || words[i] != words[i - 1];
    return *std::ranges::max_element(banks);
  }

  // Boxes that share a sector run close together, so that L2 joins their parts.
  void cut() {
    std::vector<int> cut;
    const auto add = [&](const std::vector<int>& order, size_t most) {
      for (const int i : order)
        if (modes_[i].count() > 1 && !std::ranges::count(cut, i) && most) cut.push_back(i), --most;
    };
    add(shape_.axes[kK], kMostModes);
    plan_.depth_cuts = cut.size();
    add(shape_.order[kResult], 1), add(shape_.order[kA], 1), add(shape_.order[kB], 1);
    add(shape_.order[kResult], kMostModes);

    marks_.assign(modes_.size(), -1);
    plan_.tiles = plan_.chunks = 1;
    int marked = 0;
    for (const int i : cut) {
      const Mode& mode = modes_[i];
      if (mode.axis == kK && mode.extent % mode.span) marks_[i] = marked++;
      Plan::Cut& own = plan_.cuts[plan_.cut_count++];
      own = {uint32_t(mode.count()), uint32_t(mode.span), uint32_t(mode.extent - mode.span),
             marks_[i] < 0 ? 0 : kFirstMark << marks_[i]};
      for (int tensor = 0; tensor < 3; ++tensor)
        own.stride[tensor] = mode.stride[tensor] * shape_.sizes[tensor];
      (mode.axis == kK ? plan_.chunks : plan_.tiles) *= own.count;
    }
  }

  void walk_runs() {
    Walk& walk = plan_.walk[kResult];
    const std::vector<int>& order = shape_.order[kResult];
    const int size = plan_.run_bytes = shape_.sizes[kResult];
    walk.lines = walk.line_digits = walk.digits.count = 1;
    for (size_t j = 0; j < order.size(); ++j) {
      const Mode& mode = modes_[order[j]];
      if (int(j) < shape_.run_modes()) {
        plan_.run_bytes *= mode.span;
      } else if (mode.span > 1) {
        const Place step = {int32_t(mode.stride[kResult] * size),
                            uint32_t(shared_[kResult][order[j]])};
        walk.digits.of[walk.digits.count++] = {uint32_t(mode.span), step};
        walk.lines *= mode.span;
      }
    }
    walk.width = size, walk.line_length = ceil_div(plan_.run_bytes + 16 - size, 16);
    walk.digits.of[0] = {uint32_t(walk.line_length), {16, 16}};
    walk.start = starts_[kResult];
    walk.table = reserve(walk.lines * sizeof(Place));
  }

  void walk(int tensor) {
    Walk& walk = plan_.walk[tensor];
    std::vector<Digits::Digit> digits;
    int width = shape_.width(tensor), volume = 1;
    walk.width = width * shape_.sizes[tensor];
    for (const int i : shape_.order[tensor]) {
      const Mode& mode = modes_[i];
      const int repeated = marks_[i] < 0 ? 0 : mode.count() * mode.span - mode.extent;
      if (mode.span > width)
        digits.push_back({uint32_t(mode.span / width),
                          {int32_t(mode.stride[tensor] * width * shape_.sizes[tensor]),
                           uint32_t(shared_[tensor][i] * width)},
                          uint16_t(repeated / width),
                          uint16_t(greater(marks_[i], 0))});
      volume *= mode.span / width, width = 1;
    }

    // A line may end within a digit. Whole lines should keep most threads busy, in few passes.
    size_t split = 0;
    int part = 1, length = 1;
    const auto merit = [&](int line) {
      return 8 * ceil_div(volume / line, kThreads / line) + double(volume) / line / 16;
    };
    walk.line_length = 1;
    for (size_t j = 0; j < digits.size() && length <= kThreads; length *= digits[j++].span)
      for (uint32_t own = 2; own <= digits[j].span && length * own <= kThreads; ++own) {
        const bool divides =
            own == digits[j].span || (digits[j].span % own == 0 && !digits[j].repeated);
        if (divides && merit(length * own) <= merit(walk.line_length))
          split = j + 1, part = own, walk.line_length = length * own;
      }
    if (split && uint32_t(part) < digits[split - 1].span) {
      auto& [span, step, repeated, mark] = digits[split - 1];
      const Digits::Digit rest = {span / part, {step.global * part, step.shared * part}};
      span = part;
      digits.insert(digits.begin() + split, rest);
    }
    std::ranges::copy(digits, walk.digits.of);
    walk.digits.count = digits.size(), walk.line_digits = split;
    walk.lines = volume / walk.line_length;
    walk.start = starts_[tensor];
    walk.table = reserve(walk.lines * sizeof(Place));
  }

  const Shape& shape_;
  const std::vector<Mode>& modes_;
  Plan plan_ = {};
  std::vector<int64_t> shared_[3];  // each mode's stride in shared memory, in bytes
  std::vector<int> marks_;
  int starts_[3];
};

}  // namespace ckreg::cuda::box
