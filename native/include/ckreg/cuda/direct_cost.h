// How long a draft would take. It serves only to compare drafts; _direct.py ranks the instance.
#pragma once

#include <cmath>

#include "ckreg/cuda/direct_draft.h"

namespace ckreg::cuda::direct {

struct Card {
  int multiprocessors;
  int shared_bytes;  // of a multiprocessor
};

// What a block does, in instructions of a warp or turns of shared memory.
struct Usage {
  // For each visit.
  double rounds, chunks, rows, sectors, items, terms, arithmetic, loads;
  // For each tile.
  double results, stores, result_rounds, flushes, ragged_flushes, finishes, folds, result_sectors;
  // In all: the least bytes, and the separate runs in which they are read and written.
  double bytes, runs_read, runs_written, ragged_runs;
  double warps, blocks, tiles, k_boxes, sums;
};

// In cycles of a multiprocessor, or in bytes of traffic. Fitted to times on an H200.
struct Weights {
  // Issuing instructions.
  double visit = 190, round = 10, chunk = 2, item = 10, term = 3.1, arithmetic = 0.17;
  double tile = 220, result = 1.8, flush = 0.48, ragged_flush = 12, finish = 15, fold = 3.9;
  // Shared memory and L1.
  double load = 0.66, store = 0.94, chunk_turns = 5.5, row_turns = 1.1, flush_turns = 0.95,
         sector = 0.76;
  // One block's waits.
  double latency = 1800, alone = 2, tile_latency = 210, finish_latency = 680;
  // Memory.
  double bytes_per_cycle = 18, run_read = 8.4, run_written = 8.7, ragged_run = 180;
  double second_pass = 8000, partial_sum = 1.2, drain = 1.6;
};

struct Forecast {
  double cycles;
  int64_t splits;
};

// The turns that the first warp takes to reach an element of a tensor for each lane.
inline int bank_turns(const Draft& draft, int tensor, const ItemDigit* digits, int digit_count) {
  int offsets[kWarp] = {}, lanes = 1;
  for (int i = 0; i < digit_count && lanes < kWarp; ++i) {
    const int step = draft.regions[tensor].stride[digits[i].mode[tensor]] * digits[i].step[tensor];
    const int next = lesser(kWarp, lanes * digits[i].extent);
    for (int lane = lanes; lane < next; ++lane) offsets[lane] = offsets[lane - lanes] + step;
    lanes = next;
  }
  // Half a warp at a time reads elements of eight bytes.
  const int shift = draft.element_size(tensor) == 8 ? 3 : 2, banks = 128 >> shift;
  int turns = 0;
  for (int first = 0; first < lanes; first += banks) {
    int words[kWarp][kWarp], most = 1;
    uint8_t counts[kWarp] = {};
    for (int lane = first; lane < lesser(lanes, first + banks); ++lane) {
      const int word = offsets[lane] >> shift, bank = word & (banks - 1);
      int i = 0;
      while (i < counts[bank] && words[bank][i] != word) ++i;
      if (i == counts[bank]) words[bank][counts[bank]++] = word, most = greater(most, i + 1);
    }
    turns += most;
  }
  return turns;
}

inline int least_turns(const Draft& draft, int tensor) {
  return draft.element_size(tensor) == 8 ? 2 : 1;
}

// A warp's instructions for one term of its items.
inline int arithmetic_of(const Shape& shape, Variant kind) {
  const bool wide = shape.size(kA) == 8;
  if (kind.tensor) return 2 * (kind.a + kind.b) + kind.a * kind.b * (wide ? 16 : 1) / 2;
  const auto loading = [&](int side) { return shape.size(side) == 2 ? 2 : 1; };
  return kind.a * loading(kA) + kind.b * loading(kB) + kind.results() * (1 + wide);
}

inline Usage usage_of(const Draft& draft, const int (&turns)[3]) {
  const Shape& shape = *draft.shape;
  const Variant kind = variant_of(draft.variant);
  Usage usage = {};
  for (int tensor = 0; tensor < 3; ++tensor) {
    const Region& region = draft.regions[tensor];
    const int lane_bits = region.lane_bits();
    const double rounds = region.row_rounds(lane_bits), passes = rounds * region.passes(lane_bits);
    // Rows that were parted only to be padded are still one run.
    double run = region.length * shape.size(tensor) / draft.element_size(tensor);
    const std::vector<int>& order = shape.order[tensor];
    for (size_t i = region.row_rank; i < order.size(); ++i)
      if (shape.modes[order[i]].stride[tensor] * shape.size(tensor) == run)
        run *= draft.box[order[i]];
    const double sectors = region.rows * (region.length + 32 - region.granule) / 32.;
    const double runs = shape.bytes[tensor] / run;
    usage.bytes += shape.bytes[tensor];
    if (tensor != kResult) {
      usage.rounds += rounds, usage.chunks += passes, usage.rows += region.rows,
          usage.sectors += sectors;
      usage.runs_read += runs;
      continue;
    }
    if (draft.copied) usage.result_rounds = rounds, usage.flushes = passes;
    const int ends = region.granule | region.length;
    const double rows = region.rows / (draft.overlaps ? double(draft.boxes[draft.overlapping]) : 1);
    if (draft.copied && ends % kChunkBytes)
      usage.ragged_flushes = lesser<double>(2 * rows, region.rows) / lesser(shape.size(kA), 4);
    usage.finishes = draft.copied
                         ? parts(draft.addends, kWarp)
                         : parts(region.rows * region.pieces, kWarp) * (1 + 2 * shape.d_count);
    if (draft.images > 1) usage.folds = region.bytes / (kWarp * shape.sum_size());
    usage.result_sectors = sectors, usage.runs_written = runs;
    // Of the rows that may start within a sector, some do not.
    if (ends % kSectorBytes) usage.ragged_runs = draft.tiles * rows * (1 - (ends & -ends) / 32.);
  }
  usage.warps = draft.warps();
  usage.items = usage.warps * (1 + (kind.a + kind.b) / 16.);
  usage.terms = usage.warps * draft.term_count;
  usage.arithmetic = usage.terms * arithmetic_of(shape, kind);
  usage.loads = usage.terms * (kind.a * turns[kA] + kind.b * turns[kB]);
  usage.results = usage.warps * kind.results();
  usage.stores = usage.results * turns[kResult];
  usage.tiles = draft.tiles, usage.k_boxes = draft.k_boxes;
  usage.sums = double(shape.results) * shape.sum_size();
  return usage;
}

// Of times that overlap, but not perfectly.
inline double overlapped(auto... times) {
  return std::sqrt(std::sqrt((... + (times * times * times * times))));
}

inline Forecast forecast(const Usage& u, const Card& card, const Weights& w) {
  const double working = w.item * u.items + w.term * u.terms + w.arithmetic * u.arithmetic;
  const double visit_issue = w.visit + w.round * u.rounds + w.chunk * u.chunks + working;
  const double tile_issue = w.tile + w.round * u.result_rounds + w.result * u.results +
                            w.flush * u.flushes + w.ragged_flush * u.ragged_flushes +
                            w.finish * u.finishes + w.fold * u.folds;
  const double visit_turns =
      w.load * u.loads + w.chunk_turns * u.chunks + w.row_turns * u.rows + w.sector * u.sectors;
  const double tile_turns =
      w.store * u.stores + w.flush_turns * u.flushes + 2 * u.folds + w.sector * u.result_sectors;
  // A block alone leaves the multiprocessor idle, the more so if some of its warps have no item.
  const double idling = std::ceil(u.warps / 8) * 8 / u.warps;
  const double visit_alone = w.alone * (visit_issue + working * (idling - 1));
  const double tile_alone =
      w.alone * tile_issue + w.tile_latency + w.finish_latency * (u.finishes > 0);
  const double traffic = u.bytes + w.run_read * u.runs_read + w.run_written * u.runs_written +
                         w.ragged_run * u.ragged_runs;
  const double rate = w.bytes_per_cycle * card.multiprocessors;
  const double slots = u.blocks * card.multiprocessors;

  const auto with = [&](double splits) -> Forecast {
    const double visits = std::ceil(u.k_boxes / splits);
    splits = std::ceil(u.k_boxes / visits);
    const double units = u.tiles * splits, each = std::ceil(units / card.multiprocessors);
    const double waiting = overlapped(visits * w.latency, visits * visit_alone + tile_alone);
    double cycles = overlapped(each * (visits * visit_issue + tile_issue),
                               each * (visits * visit_turns + tile_turns),
                               std::ceil(units / slots) * waiting, traffic / rate);
    cycles += w.drain * (visit_alone + tile_alone);
    if (splits > 1) cycles += w.second_pass + w.partial_sum * 2 * splits * u.sums / rate;
    return {cycles, int64_t(splits)};
  };
  Forecast best = with(1);
  if (u.tiles >= kManyTiles) return best;
  for (const double rounds : {1, 3})
    if (const double splits = lesser(std::floor(rounds * slots / u.tiles), u.k_boxes); splits > 1)
      if (const Forecast split = with(splits); split.cycles < best.cycles) best = split;
  return best;
}

}  // namespace ckreg::cuda::direct
