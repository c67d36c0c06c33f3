// Writes the chosen draft as the kernels' parameters, all but the addresses.
#pragma once

#include "ckreg/cuda/direct_search.h"

namespace ckreg::cuda::direct {

class Writer {
 public:
  Writer(const Problem& problem, const Found& found)
      : problem_(problem),
        draft_(found.draft),
        shape_(*draft_.shape),
        splits_(found.forecast.splits) {}

  Plan plan() const {
    Plan plan = {};
    plan.tiles = draft_.tiles, plan.splits = splits_, plan.units = plan.tiles * splits_;
    plan.k_boxes = shape_.empty_sum ? 0 : draft_.k_boxes;
    plan.visits = ceil_div(draft_.k_boxes, splits_);
    plan.split_stride = shape_.results * shape_.sum_size();
    plan.b_is_one = shape_.b_is_one, plan.copied = draft_.copied, plan.packed = draft_.packed;
    plan.overlapping_cut = kNone;
    plan.images = draft_.images;
    plan.image_bytes = draft_.images > 1 ? draft_.regions[kResult].stride[kImage] : 0;
    plan.kept_rank = shape_.kept;
    for (int m = 0; m < shape_.kept; ++m) plan.box[m] = Divisor::of(draft_.box[m]);
    plan.epilogue = epilogue();
    if (splits_ > 1) plan.epilogue = {shape_.sum_size() == 8 ? DType::f64 : DType::f32};

    for (int tensor = 0; tensor < 3; ++tensor) plan.rows[tensor] = rows(tensor);
    if (shape_.b_is_one) plan.rows[kB].count = 0;
    plan.items = items(), plan.addends = addends();
    place_in_shared_memory(plan);
    write_fields(plan), write_cuts(plan), write_registers(plan), write_terms(plan);
    int ends = draft_.regions[kResult].granule | draft_.regions[kResult].length;
    for (const Cut& cut : plan.cuts) ends |= cut.shortfall[kResult];
    plan.ragged_chunks = ends % kChunkBytes;
    // Prefetching pays only where such sectors take most of the time.
    const Usage usage = usage_of(draft_, {1, 1, 1});
    plan.prefetches = plan.copied && usage.ragged_runs * Weights().ragged_run > usage.bytes;
    return plan;
  }

  Totals totals() const {
    Totals totals = {.elements = shape_.results, .splits = splits_, .rank = shape_.kept};
    // A thread adds about four splits.
    const int sharing = lesser<int>(std::bit_width(uint64_t(splits_ - 1) / 4), 8);
    totals.lane_bits = std::countr_zero(unsigned(kThreads)) - sharing;
    for (int m = 0; m < shape_.kept; ++m) {
      totals.extent[m] = shape_.modes[m].extent;
      totals.stride[m] = shape_.modes[m].stride[kResult] * shape_.size(kResult);
    }
    totals.epilogue = epilogue();
    return totals;
  }

 private:
  // A split sum goes to the workspace.
  int global_size(int tensor) const {
    return tensor == kResult && splits_ > 1 ? shape_.sum_size() : shape_.size(tensor);
  }

  int64_t global_stride(int tensor, int m) const {
    if (tensor != kResult || splits_ == 1 || m >= shape_.kept)
      return shape_.modes[m].stride[tensor] * global_size(tensor);
    return m ? global_stride(tensor, m - 1) * shape_.modes[m - 1].extent : global_size(tensor);
  }

  uint32_t shared_stride(int tensor, int m) const { return draft_.regions[tensor].stride[m]; }
  uint32_t addend_stride(int m) const { return draft_.addends ? draft_.addend_stride[m] : 0; }
  uint32_t coordinate(int m) const { return draft_.field[m] == kNone ? 0 : 1u << draft_.field[m]; }

  Epilogue epilogue() const {
    Epilogue epilogue = {shape_.dtype[kResult], shape_.step_count, shape_.d_count};
    std::copy_n(problem_.epilogue(), shape_.step_count, epilogue.steps);
    for (int d = 0; d < shape_.d_count; ++d) {
      epilogue.ds[d].dtype = problem_.dtype(problem_.first_d() + d);
      for (int m = 0; m < shape_.kept; ++m)
        epilogue.ds[d].stride[m] = shape_.modes[m].stride[3 + d];
    }
    return epilogue;
  }

  Rows rows(int tensor) const {
    const Region& region = draft_.regions[tensor];
    Rows rows = {.count = uint32_t(region.rows), .length = uint32_t(region.length)};
    rows.elements = Divisor::of(region.pieces), rows.lane_bits = region.lane_bits();
    for (size_t i = region.row_rank; i < shape_.order[tensor].size(); ++i)
      if (const int m = shape_.order[tensor][i]; draft_.box[m] > 1)
        rows.digits[rows.rank++] = {Divisor::of(draft_.box[m]), shared_stride(tensor, m),
                                    coordinate(m), global_stride(tensor, m)};
    return rows;
  }

  Items items() const {
    Items items = {.count = uint32_t(draft_.items)};
    uint32_t edge[kMostRank + 1] = {}, next = 1;
    for (int m = 0; m < shape_.kept; ++m) {
      if (draft_.leading[m] == 1) continue;
      edge[m] = next, items.edge_bias += next * (0x8000 - draft_.width[m]);
      next <<= 16;
    }
    if (variant_of(draft_.variant).tensor) {
      items.next_column = shared_stride(kResult, draft_.fragment_mode[kB]);
      items.next_addend = addend_stride(draft_.fragment_mode[kB]);
      items.next_column_edge = edge[draft_.fragment_mode[kB]];
    }
    ItemDigit digits[kMostItemDigits];
    items.rank = draft_.item_digits(digits);
    for (int i = 0; i < items.rank; ++i) {
      const ItemDigit& digit = digits[i];
      const auto step = [&](int t) { return shared_stride(t, digit.mode[t]) * digit.step[t]; };
      const int m = digit.mode[kA];
      items.digits[i] = {Divisor::of(digit.extent),
                         step(kA) | step(kB) << 16,
                         step(kResult),
                         m < shape_.kept ? 0 : coordinate(m) * digit.step[kA],
                         edge[digit.mode[kResult]] * digit.step[kResult],
                         addend_stride(digit.mode[kResult]) * digit.step[kResult]};
    }
    return items;
  }

  Addends addends() const {
    Addends addends = {.count = uint32_t(draft_.addends)};
    for (uint32_t m = 0; m < uint32_t(shape_.kept); ++m)
      if (addend_stride(m))
        addends.digits[addends.rank++] = {Divisor::of(draft_.box[m]), coordinate(m), m};
    return addends;
  }

  // In the order of Draft::shared_bytes.
  void place_in_shared_memory(Plan& plan) const {
    plan.stage_bytes = draft_.stage_bytes();
    plan.rows[kB].data = draft_.regions[kA].bytes;
    plan.rows[kResult].data = 2 * plan.stage_bytes;
    uint32_t next = plan.rows[kResult].data + draft_.regions[kResult].bytes;
    for (int tensor = 0; tensor < 3; ++tensor)
      plan.rows[tensor].table = next, next += draft_.regions[tensor].rows * sizeof(Row);
    plan.ring = next;
    plan.items.table = next + Visit::kRing * sizeof(Visit);
    if (!draft_.addends) return;
    plan.items.addends = plan.items.table + draft_.warps() * kWarp * sizeof(Item);
    plan.addends.data = plan.items.addends + draft_.warps() * kWarp * sizeof(uint16_t);
  }

  void write_fields(Plan& plan) const {
    plan.guards = plan.k_guards = kVoidGuards;
    for (int m = 0; m < shape_.rank(); ++m) {
      if (draft_.field[m] == kNone) continue;
      const uint32_t guard = coordinate(m) << draft_.field_bits[m];
      plan.bias += guard - coordinate(m) * draft_.box[m];
      plan.guards |= guard;
      if (m >= shape_.kept) plan.k_guards |= guard;
    }
  }

  // The bytes that L2 saves if a mode's boxes run side by side: they share an operand, or the ends
  // of their rows.
  double affinity(int m) const {
    double saved = 0;
    for (int tensor = 0; tensor < 3; ++tensor) {
      const double apart = magnitude(global_stride(tensor, m)) * double(draft_.box[m]);
      saved += shape_.bytes[tensor] * (tensor == kResult ? 2 : 1) * 64 / greater(apart, 64.);
    }
    return saved;
  }

  void write_cuts(Plan& plan) const {
    std::vector<int> cut;
    for (int m = 0; m < shape_.rank(); ++m)
      if (draft_.boxes[m] > 1) cut.push_back(m);
    std::ranges::stable_sort(cut, {},
                             [&](int m) { return std::pair(m >= shape_.kept, -affinity(m)); });
    for (const int m : cut) {
      const uint32_t lacking = draft_.lacking(m);
      if (m == draft_.overlapping) plan.overlapping_cut = plan.cut_count;
      Cut& each = plan.cuts[plan.cut_count++];
      each = {.count = draft_.boxes[m],
              .step = uint32_t(draft_.step(m)),
              .bias = lacking * coordinate(m),
              .mode = uint16_t(m)};
      for (int tensor = 0; tensor < 3; ++tensor) {
        each.stride[tensor] = global_stride(tensor, m) * draft_.step(m);
        const int rank = draft_.regions[tensor].row_rank;
        if (rank && shape_.order[tensor][rank - 1] == m)
          each.shortfall[tensor] = uint16_t(lacking * shared_stride(tensor, m));
      }
      plan.kept_cuts += m < shape_.kept;
    }
  }

  void write_registers(Plan& plan) const {
    const Variant kind = variant_of(draft_.variant);
    const auto offset = [&](const int* strides, int side, int i) -> uint32_t {
      const int m = draft_.register_mode[side];
      return m == kNone ? 0 : draft_.register_index(side, i) * strides[m];
    };
    const auto& [a, b, e] = draft_.regions;
    for (int i = 0; i < kind.a; ++i) {
      plan.operand_offsets[kA][i] = offset(a.stride, kA, i);
      for (int j = 0; j < kind.b; ++j) {
        const int result = kind.paired ? i : i * kind.b + j;
        const auto both = [&](const int* at) { return offset(at, kA, i) + offset(at, kB, j); };
        plan.operand_offsets[kB][j] = offset(b.stride, kind.paired ? kA : kB, j);
        plan.result_offsets[result] = both(e.stride);
        if (draft_.addends) plan.addends.offsets[result] = both(draft_.addend_stride);
      }
    }
  }

  // Void ones follow, since fragments of 16 bits take terms in pairs.
  void write_terms(Plan& plan) const {
    plan.term_count = draft_.term_count;
    std::fill_n(plan.terms, kMostTerms, Term{{}, kVoid});
    for (int i = 0; i < plan.term_count; ++i) {
      Term& term = plan.terms[i] = {};
      for (int m = shape_.kept, rest = i; m < shape_.rank(); rest /= draft_.terms[m++]) {
        const uint32_t index = rest % draft_.terms[m] * draft_.leading[m] * draft_.repeats[m];
        for (const int side : {kA, kB}) term.offset[side] += index * shared_stride(side, m);
        term.coordinates += index * coordinate(m);
      }
    }
  }

  const Problem& problem_;
  const Draft& draft_;
  const Shape& shape_;
  int64_t splits_;
};

}  // namespace ckreg::cuda::direct
