// The core for many rows. For each K tile, the right operand is packed into panels that stay in the
// L2 cache, and strips of the left operand pass over them.
#pragma once

#include "ckreg/cpu/epilogue.h"
#include "ckreg/cpu/microkernel.h"
#include "ckreg/cpu/pack_words.h"

namespace ckreg::cpu::inline CKREG_ISA {

template <class T>
class PackedTile {
 public:
  PackedTile(const Tile& tile, const Microkernels<T>& kernels, const Scratch& scratch)
      : tile_(tile),
        kernels_(kernels),
        scratch_(scratch),
        left_(tile.member(tile.left)),
        e_(tile.over_result(tile.problem->e())),
        source_(left_source()),
        panel_count_(ceil_div(tile.columns.size(), kernels.vectors * kLanes<T>)),
        width_(ceil_div(tile.columns.size(), panel_count_ * kLanes<T>) * kLanes<T>),
        k_tiles_(ceil_div(tile.depth.size(), tile.depth_step)),
        direct_(can_store_directly<T>(tile, e_)),
        for_strip_(scratch, 0),
        for_band_(scratch, 1),
        for_right_(scratch, 2) {}

  // While one K tile is multiplied, the next `lookahead` are on their way. They run on into the
  // thread's next tile, whose pipeline then starts full.
  void run(int lookahead) {
    constexpr int64_t kFewestSteps = 192;  // in a strip that repays listing its requests
    prefetching_ = lookahead && panel_count_ * tile_.depth_step >= kFewestSteps;
    int64_t requested = tile_.follows_another ? lesser<int64_t>(lookahead, k_tiles_) : 1;
    for (int64_t index = 0; index < k_tiles_; ++index) {
      for_right_.clear();
      // The prologue requests several K tiles, the main loop one, and the tail none.
      for (; prefetching_ && requested <= index + lookahead; ++requested) {
        const auto [tile, depth] = k_tile(requested);
        if (depth.size()) for_right_.add(tile->member(tile->right), tile->columns, depth);
      }
      multiply(index);
    }
  }

 private:
  // The microkernel broadcasts the left operand's words, so it needs no particular layout.
  enum class Source { in_place, across_in_place, lines, band };

  Source left_source() const {
    if (left_.type == kWordType<T> && tile_.left.members == 1 && is_contiguous(left_.columns) &&
        tile_.depth.size() % kPerWord == 0)
      return Source::in_place;
    // Broadcasting from a new cache line at each step beats a copy that few panels would share.
    if (!kPaired && left_.type == kOwnType<T> && tile_.left.members == 1 &&
        is_contiguous(left_.rows) && left_.columns.rank == 1 &&
        magnitude(left_.columns.stride[0]) <= 256 && tile_.columns.size() <= 256)
      return Source::across_in_place;
    const bool transposable = UnitMode::of(left_.rows).extent || UnitMode::of(left_.columns).extent;
    return UnitMode::of(left_.columns).is_first() || !transposable ? Source::lines : Source::band;
  }

  struct KTile {
    const Tile* tile;
    Range depth;
  };

  KTile k_tile(int64_t index) const {
    if (index < k_tiles_ || !tile_.next) return {&tile_, tile_.k_tile(index)};
    return {tile_.next, tile_.next->k_tile(index - k_tiles_)};
  }

  // Two even strips at the end keep more sums in flight than a full one and a sliver.
  Range strip_at(int64_t row) const {
    const int64_t left = tile_.rows.end - row, full = kernels_.rows;
    return tile_.rows.from(row, left > full && left < 2 * full ? (left + 1) / 2 : full);
  }

  void multiply(int64_t index) {
    const Range depth = tile_.k_tile(index);
    const Panels panels = runs_across_panels(tile_.member(tile_.right))
                              ? Panels::side_by_side(width_, tile_.columns.size())
                              : Panels::separate(width_, depth.size());
    pack_word_panels(tile_, tile_.right, tile_.columns, depth, panels,
                     static_cast<T*>(scratch_.packed), scratch_);

    const bool finishes = depth.end == tile_.depth.end && !tile_.split_sums;
    MicroTile<T> micro;
    micro.panel_pitch = panels.pitch;
    micro.depth = ceil_div(depth.size(), kPerWord);
    micro.earlier_pitch = tile_.pitch();
    aim_columns(finishes && direct_);
    const Watch right = watch_panels(panels, micro.depth);
    band_ = {};
    for (Range strip = strip_at(tile_.rows.begin); strip.size(); strip = strip_at(strip.end)) {
      const bool loads = load_strip(strip, depth, micro);
      if (prefetching_) list_prefetches(strip, index, loads, finishes);
      T* const sums = sums_of(strip);
      micro.earlier = index ? sums : nullptr;
      if (finishes && direct_) {
        micro.to = reinterpret_cast<T*>(e_.base);
        list_offsets(e_.rows, strip, micro.to_rows);
      } else {
        micro.to = sums;
        for (int i = 0; i < kMaxStripRows; ++i) micro.to_rows[i] = i * tile_.pitch();
      }
      const bool exact = right.needs_exact() || watch_strip(strip, loads, micro).needs_exact();
      multiply_strip(strip.size(), panels.panel_stride, finishes && direct_, exact, micro);
      if (finishes && !direct_) finish_strip(tile_, strip, sums, scratch_);
    }
  }

  Watch watch_panels(const Panels& panels, int64_t words) const {
    Watch watch;
    const T* panel = static_cast<const T*>(scratch_.packed);
    for (int64_t left = tile_.columns.size(); left > 0;
         left -= width_, panel += panels.panel_stride)
      for (int64_t k = 0; k < words; ++k) watch.see(panel + k * panels.pitch, lesser(left, width_));
    return watch;
  }

  // A band is watched whole, when it is loaded.
  const Watch& watch_strip(Range strip, bool loaded, const MicroTile<T>& micro) {
    if (!loaded) return left_watch_;
    Watch watch;
    if (band_.size()) {
      for (int64_t k = 0; k < micro.depth; ++k)
        watch.see(micro.left + k * micro.left_step, band_.size());
    } else {
      for (int i = 0; i < strip.size(); ++i)
        watch.see(micro.left + micro.left_rows[i], micro.depth);
    }
    return left_watch_ = watch;
  }

  // Where each vector of a row goes, and what is added to it on the way.
  void aim_columns(bool at_e) {
    const int64_t columns = tile_.columns.size();
    for (int64_t i = 0; i < columns; i += kLanes<T>)
      vector_offsets_[i / kLanes<T>] = at_e ? e_.columns.offset(tile_.columns.begin + i) : i;
    bias_ = nullptr;
    if (at_e && tile_.problem->step_count()) {
      const int64_t row = 0;
      bias_ = static_cast<T*>(scratch_.bias);
      load_lines<T>({tile_.over_result(tile_.problem->first_d()), &row, 1, tile_.columns}, bias_,
                    0);
    }
  }

  // Returns false if the strip was in the band already.
  bool load_strip(Range strip, Range depth, MicroTile<T>& micro) {
    T* const buffer = static_cast<T*>(scratch_.band);
    const auto describe = [&](const T* first, int64_t row_stride, int64_t step) {
      micro.left = reinterpret_cast<const char*>(first);
      micro.left_step = step * sizeof(T);
      for (int i = 0; i < kMaxStripRows; ++i) micro.left_rows[i] = i * row_stride * sizeof(T);
    };
    if (source_ == Source::in_place) {
      constexpr int kElement = size_of(kWordType<T>);
      micro.left = left_.base + depth.begin * kElement;
      micro.left_step = sizeof(T);
      list_offsets(left_.rows, strip, micro.left_rows, kElement);
      return true;
    }
    if (source_ == Source::lines) {
      const int64_t pitch = line_pitch(depth.size());
      pack_word_lines(tile_, tile_.left, strip, depth, buffer, pitch, scratch_);
      describe(buffer, pitch, 1);
      return true;
    }
    const bool loads = strip.end > band_.end;
    if (source_ == Source::across_in_place) {
      band_ = tile_.rows;
      const int64_t step = left_.columns.stride[0];
      describe(reinterpret_cast<const T*>(left_.base) + strip.begin + depth.begin * step, 1, step);
      return loads;
    }
    if (loads) {
      band_ = tile_.rows.from(strip.begin, kBandRows);
      pack_word_panels(tile_, tile_.left, band_, depth, Panels{kBandRows, kBandRows, kBandRows},
                       buffer, scratch_);
    }
    describe(buffer + (strip.begin - band_.begin), 1, kBandRows);
    return loads;
  }

  T* sums_of(Range strip) const {
    T* const all = static_cast<T*>(tile_.split_sums ? tile_.split_sums : scratch_.sums);
    const bool kept = tile_.split_sums || k_tiles_ > 1;
    return kept ? all + (strip.begin - tile_.rows.begin) * tile_.pitch() : all;
  }

  // The left rows that are loaded after those that end at `row`.
  void list_next_left(RequestQueue& queue, int64_t row, int64_t count, int64_t index) const {
    if (row < tile_.rows.end)
      return queue.add(left_, tile_.rows.from(row, count), tile_.k_tile(index));
    const auto [tile, depth] = k_tile(index + 1);
    if (depth.size())
      queue.add(tile->member(tile->left), tile->rows.from(tile->rows.begin, count), depth);
  }

  // What is read and written next, and this strip's share of what is needed later.
  void list_prefetches(Range strip, int64_t index, bool loaded, bool finishes) {
    const auto strips_until = [&](int64_t row) {
      return ceil_div(row - strip.begin, kernels_.rows);
    };
    for_strip_.clear();
    if (finishes) for_strip_.add(e_, direct_ ? strip_at(strip.end) : strip, tile_.e_columns());
    if (!band_.size()) {
      list_next_left(for_strip_, strip.end, kernels_.rows, index);
    } else {
      if (loaded) {
        for_band_.clear();
        list_next_left(for_band_, band_.end, greater<int64_t>(kBandRows, band_.size()), index);
      }
      for_strip_.add(for_band_.take(strips_until(band_.end)));
    }
    for_strip_.add(for_right_.take(strips_until(tile_.rows.end)));
  }

  void multiply_strip(int64_t rows, int64_t panel_stride, bool to_e, bool exact,
                      MicroTile<T>& micro) {
    const auto& kernels = kernels_.by_size[rows - 1];
    micro.panel = static_cast<const T*>(scratch_.packed);
    micro.to_vectors = vector_offsets_;
    micro.bias = bias_;
    const auto [first, count] = for_strip_.take(1);
    micro.requests = first;
    micro.requests_end = first + count;
    if (count)
      micro.request_spacing =
          steps_per_request(panel_count_ * micro.depth, count) * micro.panel_pitch;
    for (int64_t left = tile_.columns.size(); left > 0; left -= width_) {
      const int columns = lesser(left, width_), vectors = ceil_div(columns, kLanes<T>);
      micro.last_lanes = to_e ? columns - (vectors - 1) * kLanes<T> : kLanes<T>;
      kernels[vectors - 1][exact](micro);
      micro.panel += panel_stride;
      micro.to_vectors += vectors;
      if (micro.earlier) micro.earlier += width_;
      if (micro.bias) micro.bias += width_;
    }
  }

  const Tile& tile_;
  const Microkernels<T>& kernels_;
  const Scratch& scratch_;
  const Matrix left_, e_;
  const Source source_;
  const int64_t panel_count_, width_;  // as even as whole vectors allow
  const int64_t k_tiles_;
  const bool direct_;  // the microkernel writes E
  bool prefetching_ = false;
  RequestQueue for_strip_, for_band_, for_right_;
  Range band_{};  // the rows of the left operand that are in the band buffer
  Watch left_watch_;
  T* bias_ = nullptr;
  int64_t vector_offsets_[kMaxColumns / kLanes<T>];
};

}  // namespace ckreg::cpu::inline CKREG_ISA
