// The core for many rows. A stage is one K tile of one batch. For each, the right operand is packed
// into panels that stay in the L2 cache. The left operand comes in bands, whose strips pass over
// them.
#pragma once

#include "ckreg/cpu/band.h"
#include "ckreg/cpu/epilogue.h"
#include "ckreg/cpu/microkernel.h"

namespace ckreg::cpu::inline CKREG_ISA {

template <class T>
class PackedTile {
 public:
  PackedTile(const Tile& tile, const Microkernels<T>& kernels, const Scratch& scratch)
      : tile_(tile),
        kernels_(kernels),
        scratch_(scratch),
        e_(tile.over_result(tile.problem->e())),
        panel_count_(quotient<int64_t>(tile.columns.size() - 1, kernels.vectors * kLanes<T>) + 1),
        width_((quotient(tile.columns.size() - 1, panel_count_ * kLanes<T>) + 1) * kLanes<T>),
        direct_(!tile.split_sums && !tile.across_batches && can_store_directly<T>(tile, e_)),
        across_panels_(runs_across_panels(tile.member(tile.right), tile.columns.size())),
        right_in_place_(reads_right_in_place()),
        left_(tile, kernels.per_word, panel_count_),
        band_rows_(band_rows()),
        for_band_(scratch, 0),
        for_right_(scratch, 1) {
    for (int i = 0; i < kMaxStripRows; ++i) sum_rows_[i] = i * tile.pitch();
  }

  // While one stage is multiplied, the next `lookahead` are on their way. They run on into the
  // thread's next tile, whose pipeline then starts full.
  void run(int lookahead) {
    constexpr int64_t kMostAhead = 128 << 10;  // bytes, in a stage that leaves room for two more
    if (tile_.columns.size() * tile_.depth_step * int64_t(sizeof(T)) > kMostAhead)
      lookahead = lesser(lookahead, 1);
    constexpr int64_t kFewestSteps = 768;  // in a tile that repays listing its requests
    const int64_t steps = tile_.rows.size() * panel_count_ * tile_.depth.size() / kMaxStripRows;
    prefetching_ = lookahead && tile_.batches * steps >= kFewestSteps;
    const Tile whole = tile_;
    Stage stage{&whole, whole.batch, whole.k_tile(0)}, requested = stage;
    int lead = 0;
    for (; whole.follows_another && lead < lookahead - 1; ++lead) requested = requested.next();
    for (; stage.tile == &whole; stage = stage.next(), --lead) {
      for_right_.clear();
      for (; prefetching_ && lead < lookahead; ++lead) {
        requested = requested.next();
        if (const Tile* tile = requested.tile; tile && !tile->shares_right)
          requested.add_to(for_right_, tile->right, tile->columns);
      }
      tile_.batch = stage.batch;
      multiply(stage);
    }
    if (whole.across_batches) store_across_batches(whole, sums_of(whole.rows, 0));
  }

 private:
  static constexpr int64_t kSumBytes = 16 << 10;  // that wait in the L1 cache for the epilogue

  struct Stage {
    const Tile* tile;  // null after the last that is known
    int64_t batch;
    Range depth;

    Stage next() const {
      if (!tile) return *this;
      if (!finishes()) return {tile, batch, tile->depth.from(depth.end, tile->depth_step)};
      if (batch + 1 < tile->batch + tile->batches) return {tile, batch + 1, tile->k_tile(0)};
      return tile->next ? Stage{tile->next, tile->next->batch, tile->next->k_tile(0)} : Stage{};
    }
    bool starts() const { return depth.begin == tile->depth.begin; }
    bool finishes() const { return depth.end == tile->depth.end; }
    Matrix matrix(const Operand& operand) const {
      return tile->matrix(operand.first, operand.axis, kK, batch);
    }
    void add_to(RequestQueue& queue, const Operand& operand, Range rows) const {
      if (!operand.is_blocked()) return queue.add_operand(matrix(operand), rows, depth);
      queue.add_quantized({*tile, operand, batch}, rows, depth);
    }
    Matrix e() const {
      return tile->matrix(tile->problem->e(), tile->left.axis, tile->right.axis, batch);
    }
  };

  // A few strips do not repay a copy of lines that are panels already. So that nothing past a line
  // is read, a ragged last vector then overlaps the one before it.
  bool reads_right_in_place() const {
    const Matrix right = tile_.member(tile_.right);
    const int64_t last_columns = tile_.columns.size() - (panel_count_ - 1) * width_;
    const int64_t line_bytes = right.columns.stride[0] * sizeof(T);
    const int strips = line_bytes % 1024 ? 4 : 2;  // fewer if the lines crowd a few sets
    return !kPaired && right.type == kOwnType<T> && tile_.right.members == 1 &&
           is_contiguous(right.rows) && right.columns.rank == 1 && line_bytes > 0 &&
           last_columns >= kLanes<T> && !tile_.keeps_right &&
           tile_.rows.size() <= strips * kernels_.rows;
  }

  // Enough to repay setting a band up, and few enough for it and its sums to stay in the cache.
  int64_t band_rows() const {
    constexpr int64_t kSteps = 1024;
    if (tile_.rows.size() <= kernels_.rows) return kernels_.rows;
    int64_t unit = kernels_.rows;
    if (left_.is_across())
      unit = left_.kPanelRows;
    else if (!direct_ && stores_transposed<T>(e_))
      while (unit % kLanes<T>) unit += kernels_.rows;
    const int64_t steps = panel_count_ * words_in(tile_.depth_step, kernels_.per_word);
    int64_t rows = lesser(quotient(kSteps * kernels_.rows, steps), left_.most_rows());
    if (!direct_) rows = lesser(rows, quotient<int64_t>(kSumBytes / sizeof(T), tile_.pitch()));
    return greater<int64_t>(quotient(rows, unit), 1) * unit;
  }

  // The last band takes in a sliver.
  Range band_at(int64_t row) const {
    const int64_t left = tile_.rows.end - row;
    const bool last = left < band_rows_ + kernels_.rows && left <= left_.most_rows();
    return tile_.rows.from(row, last ? left : band_rows_);
  }

  // Two even strips at the end keep more sums in flight than a full one and a sliver.
  int64_t strip_rows(int64_t left) const {
    const int64_t full = kernels_.rows;
    return left <= full ? left : left < 2 * full ? (left + 1) / 2 : full;
  }

  void multiply(const Stage& stage) {
    MicroTile<T> micro;
    micro.depth = words_in(stage.depth.size(), kernels_.per_word);
    micro.earlier_pitch = tile_.pitch();
    const Panels panels = load_right(stage, micro.depth);
    micro.panel_pitch = panels.pitch;
    const Watch right = watch_panels(panels, micro.depth);

    const Matrix left = stage.matrix(stage.tile->left);
    const bool to_e = direct_ && stage.finishes();
    T* const e = to_e ? reinterpret_cast<T*>(stage.e().base) : nullptr;
    const bool to_epilogue = stage.finishes() && !to_e && !tile_.split_sums;
    // The sums of a wide band would leave the L1 cache, so its strips use one place in turn.
    const bool by_strips = to_epilogue && stage.starts() && !tile_.across_batches &&
                           !stores_transposed<T>(e_) &&
                           band_rows_ * tile_.pitch() * int64_t(sizeof(T)) > kSumBytes;
    aim_columns(to_e);
    micro.rounds = to_e && e_.type != kOwnType<T>;
    // Tiny terms from before, or in the bias, could leave a subnormal for the quick rounding.
    if (stage.starts()) had_tiny_terms_ = false;
    Watch added;
    if (micro.rounds && bias_) added.see_addends(bias_, tile_.columns.size());
    const bool rounds_exactly = micro.rounds && (had_tiny_terms_ || added.needs_exact());
    for (Range band = band_at(tile_.rows.begin), next; band.size(); band = next) {
      next = band_at(band.end);
      left_.load(tile_, left, band, stage.depth, scratch_);
      if (to_e && band != e_band_) list_offsets(e_.rows, e_band_ = band, e_rows_);
      if (prefetching_) list_prefetches(stage, band, next);
      take_prefetches(band, micro);
      micro.left = left_.base;
      micro.left_step = left_.step;
      const bool exact = right.needs_exact() || left_.watch.needs_exact() || rounds_exactly;
      had_tiny_terms_ |= exact;
      T* const sums = sums_of(band, stage.batch - stage.tile->batch);
      for (int64_t row = 0, rows; row < band.size(); row += rows) {
        rows = strip_rows(band.size() - row);
        micro.left_rows = left_.offsets + row;
        if constexpr (kSame<T, Wrapping>) micro.starts = left_.starts + row % kBandRows;
        micro.earlier = stage.starts() ? nullptr : sums + row * micro.earlier_pitch;
        micro.to = to_e ? e : by_strips ? sums : sums + row * micro.earlier_pitch;
        micro.to_rows = to_e ? e_rows_ + row : sum_rows_;
        multiply_strip(rows, panels.panel_stride, to_e, exact, micro);
        if (by_strips) finish_rows(tile_, band.from(band.begin + row, rows), sums, scratch_);
      }
      if (!to_epilogue || by_strips) continue;
      if (tile_.across_batches)
        apply_epilogue(tile_, band, sums, scratch_);
      else
        finish_rows(tile_, band, sums, scratch_);
    }
  }

  Panels load_right(const Stage& stage, int64_t words) {
    if (right_in_place_) {
      const Matrix right = stage.matrix(tile_.right);
      const int64_t pitch = right.columns.stride[0];
      right_ = reinterpret_cast<T*>(right.base) + tile_.columns.begin + stage.depth.begin * pitch;
      return {width_, width_, pitch};
    }
    const Panels panels = across_panels_
                              ? Panels::side_by_side(width_, tile_.columns.size())
                              : Panels::separate(width_, kPaired ? stage.depth.size() : words);
    right_ = static_cast<T*>(scratch_.packed);
    if (tile_.shares_right) return panels;
    if constexpr (kSame<T, float>) {
      if (tile_.right.is_blocked()) {
        dequantize_panels({tile_, tile_.right, stage.batch}, tile_.columns, stage.depth, panels,
                          right_);
        return panels;
      }
    }
    if (!with_bytes<T>(kernels_.per_word, [&]<int kCount>() {
          pack_byte_panels<kCount>(stage.matrix(tile_.right), tile_.columns, stage.depth, panels,
                                   kCount == 4 ? kUnsigned : 0, right_, scratch_);
        }))
      pack_word_panels(tile_, tile_.right, tile_.columns, stage.depth, panels, right_, scratch_);
    return panels;
  }

  Watch watch_panels(const Panels& panels, int64_t words) const {
    Watch watch;
    const T* panel = right_;
    for (int64_t left = tile_.columns.size(); kPaired && left > 0;
         left -= width_, panel += panels.panel_stride)
      for (int64_t k = 0; k < words; ++k) watch.see(panel + k * panels.pitch, lesser(left, width_));
    return watch;
  }

  // Where each vector of a row goes, and what is added to it on the way.
  void aim_columns(bool at_e) {
    const int64_t columns = tile_.columns.size();
    for (int64_t i = 0; aimed_at_e_ != at_e && i < columns; i += kLanes<T>)
      vector_offsets_[i / kLanes<T>] = at_e ? e_.columns.offset(tile_.columns.begin + i) : i;
    aimed_at_e_ = at_e;
    bias_ = nullptr;
    if (at_e && tile_.problem->step_count()) {
      const int64_t row = 0;
      bias_ = static_cast<T*>(scratch_.bias);
      load_lines<T>({tile_.over_result(tile_.problem->first_d()), &row, 1, tile_.columns}, bias_,
                    0);
    }
  }

  T* sums_of(Range rows, int64_t batch) const {
    T* all = static_cast<T*>(tile_.split_sums ? tile_.split_sums : scratch_.sums);
    if (tile_.across_batches) all += batch * tile_.batch_pitch();
    const bool kept =
        tile_.split_sums || tile_.across_batches || tile_.depth.size() > tile_.depth_step;
    return kept ? all + (rows.begin - tile_.rows.begin) * tile_.pitch() : all;
  }

  // What the next band reads and writes, and this band's share of what is needed later.
  void list_prefetches(const Stage& stage, Range band, Range next) {
    constexpr int64_t kLastRows = 192;  // earlier requests would only crowd the cache
    for_band_.clear();
    const Stage ahead = next.size() ? stage : stage.next();
    if (const Tile* tile = ahead.tile) {
      const Range rows =
          next.size() ? next : tile->rows.from(tile->rows.begin, band_rows_ + kernels_.rows - 1);
      ahead.add_to(for_band_, tile->left, rows);
      if (ahead.finishes() && !tile->split_sums && !tile->across_batches)
        for_band_.add(ahead.e(), rows, tile->e_columns());
      if (!ahead.starts() && tile_.rows.size() > kLastRows)
        for_band_.add(uintptr_t(sums_of(rows, 0)), uintptr_t(sums_of({rows.end, rows.end}, 0)) - 1);
    }
    if (tile_.across_batches && !next.size() && stage.finishes()) list_batches(stage);
    const int64_t left = tile_.rows.end - band.begin;
    if (left < kLastRows + band.size()) for_band_.take(for_right_, band.size(), left);
  }

  // Each batch requests its share of the rows of E, for all of them.
  void list_batches(const Stage& stage) {
    const Tile& tile = *stage.tile;
    const int64_t share = ceil_div(tile.rows.size(), tile.batches);
    const Range rows = tile.rows.from(tile.rows.begin + (stage.batch - tile.batch) * share, share);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      for_band_.add(tile.row_of_batches(row), tile.batch_range(), tile.columns);
  }

  void take_prefetches(Range band, MicroTile<T>& micro) {
    micro.requests = for_band_.begin();
    micro.requests_end = for_band_.end();
    const int64_t count = for_band_.pieces();
    if (!count) return;
    const int64_t strips = quotient<int64_t>(band.size() - 1, kernels_.rows) + 1;
    micro.request_spacing =
        steps_per_request(strips * panel_count_ * micro.depth, count) * micro.panel_pitch;
  }

  CKREG_INLINE void multiply_strip(int64_t rows, int64_t panel_stride, bool to_e, bool exact,
                                   MicroTile<T>& micro) {
    const auto& kernels = kernels_.by_size[rows - 1];
    micro.panel = right_;
    micro.to_vectors = vector_offsets_;
    micro.bias = bias_;
    for (int64_t left = tile_.columns.size(); left > 0; left -= width_) {
      const unsigned columns = lesser(left, width_), vectors = (columns - 1) / kLanes<T> + 1;
      const int spare = vectors * kLanes<T> - columns;
      micro.overlap = right_in_place_ ? spare : 0;
      micro.last_lanes = kLanes<T> - (to_e && !right_in_place_ ? spare : 0);
      kernels[vectors - 1][exact](micro);
      micro.panel += panel_stride;
      micro.to_vectors += vectors;
      if (micro.earlier) micro.earlier += width_;
      if (micro.bias) micro.bias += width_;
    }
  }

  Tile tile_;  // at the stage's batch
  const Microkernels<T>& kernels_;
  const Scratch& scratch_;
  const Matrix e_;                     // in the first batch
  const int64_t panel_count_, width_;  // as even as whole vectors allow
  const bool direct_;                  // the microkernel writes E
  const bool across_panels_, right_in_place_;
  Band<T> left_;
  const int64_t band_rows_;
  bool prefetching_ = false, had_tiny_terms_ = false;
  RequestQueue for_band_, for_right_;
  T *right_ = nullptr, *bias_ = nullptr;
  int aimed_at_e_ = -1;
  Range e_band_{};  // the rows in `e_rows_`
  int64_t sum_rows_[kMaxStripRows], e_rows_[Band<T>::kMaxRows];
  int64_t vector_offsets_[kMaxColumns / kLanes<T>];
};

}  // namespace ckreg::cpu::inline CKREG_ISA
