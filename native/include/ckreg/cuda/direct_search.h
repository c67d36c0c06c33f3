// Finds a good draft. For each variant it grows a box as if no bank conflicted, and then looks for
// the lanes and the padding that come nearest to that.
#pragma once

#include <limits>
#include <optional>
#include <tuple>

#include "ckreg/cuda/direct_cost.h"

namespace ckreg::cuda::direct {

struct Found {
  Draft draft;
  Forecast forecast;
  int blocks;  // on a multiprocessor
};

// The first box: with long rows and all of K, with long rows alone, or with neither.
enum Start { kWholeSums, kLongRows, kOneElement };

// For one variant, and one order of the operands.
class Search {
 public:
  Search(const Shape& shape, int variant, int blocks, const Card& card, const Weights& weights)
      : shape_(shape),
        variant_(variant),
        blocks_(blocks),
        budget_(card.shared_bytes / blocks - kReservedBytes),
        card_(card),
        weights_(weights) {}

  // Nothing if it cannot do better than `bound` cycles.
  std::optional<Found> run(Start start, double bound) const {
    Choice choice = {variant_, start == kWholeSums ? kMostElements : kLeastTerms[0]};
    std::fill_n(choice.box, shape_.rank(), 1);
    if (start == kWholeSums) {
      for (int m = shape_.kept; m < shape_.rank(); ++m) {
        if (shape_.modes[m].extent > kMostElements) return {};
        choice.box[m] = int(shape_.modes[m].extent);
      }
    }
    double cycles = hoped(choice);
    if (cycles == kNever) return {};
    if (start != kOneElement) lengthen_rows(choice, cycles);
    while (grow(choice, cycles));
    if (cycles > bound * 2) return {};
    while (reshape(choice, cycles));
    if (cycles >= bound) return {};
    const Found found = spread(choice, cycles);
    return found.forecast.cycles < bound ? std::optional(found) : std::nullopt;
  }

  // No draft of the variant takes fewer cycles.
  double least() const {
    const Variant kind = variant_of(variant_);
    double terms = 1. / (kWarp * kind.results() * (kind.tensor ? 4 << shape_.paired_sums : 1)),
           bytes = 0;
    for (const Mode& mode : shape_.modes) terms *= mode.extent;
    for (const double each : shape_.bytes) bytes += each;
    const double issue = weights_.term + weights_.arithmetic * arithmetic_of(shape_, kind);
    const double turns = weights_.load * (kind.a + kind.b) * shape_.sum_size() / 4;
    return overlapped(terms * issue, terms * turns, bytes / weights_.bytes_per_cycle) /
           card_.multiprocessors;
  }

 private:
  static constexpr double kNever = std::numeric_limits<double>::infinity();
  static constexpr double kNearEnough = 1.01;
  static constexpr int kLeastTerms[] = {4, 16, kMostElements};
  static constexpr int kReservedBytes = 1024;  // which CUDA takes for each block

  Forecast time(const Draft& draft, const int (&turns)[3]) const {
    Usage usage = usage_of(draft, turns);
    usage.blocks = blocks_;
    return forecast(usage, card_, weights_);
  }

  // With no conflicts, and with room left to pad the rows. It also decides whether boxes overlap.
  double hoped(Choice& choice) const {
    bool ragged = false;
    const auto with = [&](bool overlaps) {
      choice.overlaps = overlaps;
      Draft draft(shape_, choice);
      if (!draft.complete(budget_)) return kNever;
      const auto& [a, b, e] = draft.regions;
      if (draft.shared_bytes() + (2 * (a.rows + b.rows) + e.rows) * kChunkBytes > budget_)
        return kNever;
      ragged = draft.copied && e.granule < kSectorBytes;
      const auto least = [&](int tensor) { return least_turns(draft, tensor); };
      return time(draft, {least(kA), least(kB), least(kResult)}).cycles;
    };
    const double apart = with(false), overlapping = ragged ? with(true) : kNever;
    choice.overlaps = overlapping < apart;
    return lesser(apart, overlapping);
  }

  // Growing by gain alone can fill the box before a short mode is whole, and leave its rows short.
  void lengthen_rows(Choice& choice, double& cycles) const {
    const double most = std::ranges::max(shape_.bytes);
    for (const int tensor : {kResult, shape_.larger_operand(), 1 - shape_.larger_operand()}) {
      int run = shape_.size(tensor);
      for (const int m : shape_.order[tensor]) {
        if (run >= 128 || shape_.bytes[tensor] < most / 32) break;
        const int wanted = parts(128, run);
        const int64_t extent = shape_.modes[m].extent;
        Choice tried = choice;
        tried.box[m] = greater(tried.box[m], extent <= 4 * wanted ? int(extent) : even(m, wanted));
        const double time = hoped(tried);
        if (time == kNever) break;
        choice = tried, cycles = time, run *= tried.box[m];
      }
    }
  }

  // A box near `wanted` that cuts the mode evenly, and keeps its rows aligned.
  int even(int m, int wanted) const {
    const int64_t extent = shape_.modes[m].extent;
    if (wanted >= extent) return int(extent);
    const int64_t unit = wanted >= 64 ? 16 : wanted >= 16 ? 8 : wanted >= 8 ? 4 : 1;
    return int(lesser(extent, round_up(ceil_div(extent, ceil_div(extent, wanted)), unit)));
  }

  // The box of the next power of two, or with `fine`, of the next such or three times one.
  int larger(int m, int box, bool fine) const {
    for (int power = std::bit_floor(unsigned(box));; power *= 2) {
      for (const int wanted : {power, fine ? power * 3 / 2 : power})
        if (const int next = even(m, wanted); next > box || next == shape_.modes[m].extent)
          return next;
    }
  }

  int smaller(int m, int box) const {
    for (int power = std::bit_floor(unsigned(box)); power > 1; power /= 2)
      for (const int wanted : {power * 3 / 2, power})
        if (const int next = even(m, wanted); next < box) return next;
    return 1;
  }

  // Enlarges the mode that gains the most for its growth.
  bool grow(Choice& choice, double& cycles) const {
    const Choice before = choice;
    const double slower = cycles;
    double best_gain = 0;
    for (int m = 0; m < shape_.rank(); ++m) {
      const int64_t extent = shape_.modes[m].extent;
      if (before.box[m] == extent) continue;
      const int next = larger(m, before.box[m], false);
      for (const int box : {next, next < extent && extent <= 4 * next ? int(extent) : 0}) {
        if (!box) continue;
        Choice tried = before;
        tried.box[m] = box;
        const double time = hoped(tried);
        const double gain = (slower - time) / std::log(double(box) / before.box[m]);
        if (gain > best_gain) choice = tried, cycles = time, best_gain = gain;
      }
    }
    return best_gain > 0;
  }

  // Resizes one mode, or enlarges one at another's expense.
  bool reshape(Choice& choice, double& cycles) const {
    const double before = cycles;
    const auto attempt = [&](Choice tried) {
      const double time = hoped(tried);
      if (time < cycles) choice = tried, cycles = time;
      return time < kNever;
    };
    for (const int least_terms : kLeastTerms) {
      Choice tried = choice;
      tried.least_terms = least_terms;
      if (shape_.kept < shape_.rank() && least_terms != choice.least_terms) attempt(tried);
    }
    for (int up = 0; up < shape_.rank(); ++up) {
      if (choice.box[up] > 1) {
        Choice tried = choice;
        tried.box[up] = smaller(up, tried.box[up]);
        attempt(tried);
      }
      for (int down = 0; down < shape_.rank(); ++down) {
        if (choice.box[up] == shape_.modes[up].extent) break;
        Choice tried = choice;
        tried.box[up] = larger(up, tried.box[up], true);
        if (down == up) attempt(tried);
        for (int tries = 0; down != up && tries < 3 && tried.box[down] > 1; ++tries) {
          tried.box[down] = smaller(down, tried.box[down]);
          if (attempt(tried)) break;
        }
      }
    }
    return cycles * kNearEnough < before;
  }

  // Tries lanes along one tensor, and then along two at once.
  Found spread(const Choice& choice, double hope) const {
    Draft plain(shape_, choice);
    plain.complete(budget_);
    Found best = {plain, {kNever}, blocks_};
    const auto attempt = [&](int order, Lanes first, Lanes second) {
      if (best.forecast.cycles <= hope * kNearEnough) return;
      Draft draft(shape_, choice);
      draft.item_order = order, draft.lanes[0] = first, draft.lanes[1] = second;
      if (!draft.complete(budget_)) return;
      const Forecast padded = pad(draft, best.forecast.cycles);
      if (padded.cycles < best.forecast.cycles) best = {draft, padded, blocks_};
    };
    const auto fastest = [&](int tensor, int other) {
      for (const int m : shape_.order[tensor])
        if (m != other && plain.width[m] > 1) return m;
      return kNone;
    };
    if (variant_of(variant_).tensor) return attempt(kResult, {}, {}), best;
    for (int tensor = 0; tensor < 3; ++tensor) attempt(tensor, {}, {});
    for (const int count : {4, 8, 2, 16}) {
      for (int tensor = 0; tensor < 3; ++tensor) {
        const int m = fastest(tensor, kNone);
        if (m == kNone || plain.width[m] < count) continue;
        if (tensor > 0 && (m == fastest(0, kNone) || m == fastest(tensor - 1, kNone))) continue;
        for (int order = 0; order < 3; ++order) {
          const int next = fastest(order, m);
          if (next == kNone) continue;
          attempt(order, {m, count}, {});
          if (count == 4 && plain.width[next] >= 8) attempt(order, {m, 4}, {next, 8});
        }
      }
    }
    return best;
  }

  // Pads the strides along which lanes lie, and parts rows so that more of them can be padded.
  Forecast pad(Draft& draft, double bound) const {
    int turns[3] = {least_turns(draft, kA), least_turns(draft, kB), least_turns(draft, kResult)};
    Forecast best = time(draft, turns);
    ItemDigit digits[kMostItemDigits];
    const int digit_count = draft.item_digits(digits);
    for (int tensor = 0; tensor < 3 && best.cycles < bound; ++tensor) {
      const double hope = best.cycles;
      turns[tensor] = bank_turns(draft, tensor, digits, digit_count);
      best = time(draft, turns);
      const std::vector<int>& order = shape_.order[tensor];
      for (int i = 0, lanes = 1; i < digit_count && lanes < kWarp; lanes *= digits[i++].extent) {
        const int m = digits[i].mode[tensor];
        const int place = int(std::ranges::find(order, m) - order.begin());
        if (m != kImage &&
            (place == int(order.size()) || (!place && draft.regions[tensor].row_rank)))
          continue;
        int& row_rank = draft.row_rank[tensor];
        uint8_t& padding = draft.padding[tensor][m];
        auto kept = std::tuple(row_rank, padding, turns[tensor], draft.regions[tensor]);
        row_rank = lesser(row_rank, place);
        for (int pad = 1; pad < 6 && best.cycles > hope * 1.004; ++pad) {
          padding = pad;
          if (!draft.lay_out(tensor) || draft.shared_bytes() > budget_) break;
          turns[tensor] = bank_turns(draft, tensor, digits, digit_count);
          if (turns[tensor] >= std::get<2>(kept)) continue;
          if (const Forecast padded = time(draft, turns); padded.cycles < best.cycles)
            best = padded, kept = {row_rank, padding, turns[tensor], draft.regions[tensor]};
        }
        std::tie(row_rank, padding, turns[tensor], draft.regions[tensor]) = kept;
      }
    }
    return best;
  }

  const Shape& shape_;
  int variant_, blocks_, budget_;
  Card card_;
  const Weights& weights_;
};

// `shapes` are the problem and, if its operands may change places, the problem with that done.
// A box of one element always runs, so there is an answer.
inline Found search(const std::vector<Shape>& shapes, const Card& card, const Weights& weights) {
  std::optional<Found> best;
  const auto attempt = [&](const Shape& shape, int variant, int blocks, double share) {
    const Search each(shape, variant, blocks, card, weights);
    for (const Start start : {kWholeSums, kLongRows, kOneElement}) {
      const double bound = best ? best->forecast.cycles * share : HUGE_VAL;
      if (each.least() * 1.03 > bound) return;
      if (start == kLongRows && shape.kept == shape.rank()) continue;
      if (const auto found = each.run(start, bound)) best = found;
    }
  };
  for (const int variant : {kThinMma, kWideMma, kOblong, kSquare, kColumn, kPairs, kSingle}) {
    const Variant kind = variant_of(variant);
    for (const Shape& shape : shapes) {
      if (is_compiled(variant, shape.size(kA), shape.size(kB)))
        attempt(shape, variant, kind.blocks(shape.sum_size()), 1);
      if (kind.a == kind.b) break;
    }
  }
  // Fewer blocks have room for larger boxes. They keep memory less busy, so a tie goes to more.
  for (int blocks = best.value().blocks - 1; blocks >= 2; --blocks)
    attempt(*best->draft.shape, best->draft.variant, blocks, 0.97);
  return *best;
}

}  // namespace ckreg::cuda::direct
