// Tries each likely choice of lanes, grows a tile for it, and keeps what a model finds quickest.
// The model counts the cycles of one core.
#include "cpu_direct_tiling.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace ckreg::cpu::direct {
namespace {

constexpr double kLine = 64;
constexpr double kTileCycles = 150;
constexpr double kNearLineCycles = 2.5;  // from the L2 cache
constexpr double kFarLineCycles = 6;
constexpr double kNearBytes = 128 << 10;      // what stays in the L2 cache
constexpr double kResidentBytes = 512 << 10;  // a tensor that may be walked in any order
constexpr double kRunBytes = 192;             // what it costs to start a run far from the last
constexpr double kResumedBytes = 128;         // the same, where a recent tile left off
constexpr double kL1Bytes = 32 << 10;
constexpr double kAheadBytes = 18 << 10;  // a tile that stays in L1 together with the next
constexpr double kEvicted = 0.15;         // the further share of traffic for one that does not
constexpr double kFilled = 0.6;           // the share of a tile's time that shrinks with it
constexpr double kShortStream = 0.45;     // the further share of traffic for the shortest streams
constexpr double kStreamBytes = 2048;     // the length that halves it
constexpr double kSpillCycles = 3;        // for a line of a buffer that has left L1
constexpr double kTileBytes = 192 << 10;  // so that this tile and the next fit in the L2 cache
constexpr double kLeastReuse = 4;         // the depth and the rows that a tile starts with
constexpr double kWorthGrowing = 0.99;
constexpr double kTrialCycles = 1000;   // of this model, on one tile
constexpr int64_t kLongestChain = 512;  // of additions in one register, which bounds their error
constexpr int kMostStreams = 32;
constexpr int64_t kLongestTable = 1024;
constexpr int kMostUneven = 4;  // modes whose last tile is shorter. Each doubles the tables

// The further share of traffic for long runs that are walked side by side. AMD's prefetcher and L1
// keep up with only eight.
double crowding([[maybe_unused]] double runs, [[maybe_unused]] double bytes) {
#ifdef __x86_64__
  if (runs > 8 && bytes >= 1024 && __builtin_cpu_is("amd")) return 0.35;
#endif
  return 0;
}

class Model {
 public:
  Model(const Nest& nest, const Routines& routines, const Scheme& scheme)
      : nest_(nest), routines_(routines), scheme_(scheme), size_(size_of(routines.own)) {}

  // Infinite if the tile is past a limit.
  double cycles(const Extents& tile) {
    const Blocking blocking(nest_, routines_, scheme_, tile);
    if (blocking.depth * (scheme_.dots ? blocking.vectors : 1) > kLongestChain ||
        std::max(blocking.rows, blocking.repeats) > kLongestTable)
      return INFINITY;

    double tiles = 1, filled = 1;
    int uneven = 0;
    loop_count_ = 0;
    for (bool summed : {true, false}) {
      for (int mode = 0; mode < std::ssize(tile); ++mode) {
        const int64_t extent = nest_.modes[mode].extent;
        if (nest_.modes[mode].summed != summed || tile[mode] == extent) continue;
        const int64_t trips = ceil_div(extent, tile[mode]);
        loops_[loop_count_++] = {mode, double(trips)};
        tiles *= trips;
        filled *= double(extent) / (trips * tile[mode]);
        uneven += trips * tile[mode] != extent;
      }
    }
    if (uneven > kMostUneven) return INFINITY;

    double work = product(blocking), traffic = 0, held = 0, buffered = 0;
    for (int tensor = 0; tensor <= nest_.e(); ++tensor) {
      const int buffer = std::min(tensor, kSums);
      double bytes = size_;
      for (int mode : scheme_.layouts[buffer]) bytes *= tile[mode];
      if (bytes > kBufferBytes) return INFINITY;
      const double visits = 1 / stay(tensor <= kB ? tensor : nest_.e());
      traffic += reading(tile, tensor, tiles);
      if (tensor <= buffer) held += bytes;
      if (scheme_.in_place[buffer]) continue;
      if (tensor <= buffer) buffered += bytes;
      work += visits * Move::cycles(box_of(nest_, scheme_, tile, tensor), nest_.dtypes[tensor],
                                    tensor == nest_.e(), routines_);
    }
    if (held > kTileBytes) return INFINITY;
    // The rest of the tile streams through L1 too, and pushes the buffers out.
    work += kSpillCycles * buffered / kLine * std::clamp(held / kL1Bytes - 1, 0.0, 1.0);
    // And what is prefetched for the next one no longer stays there.
    traffic *= 1 + kEvicted * std::clamp(held / kAheadBytes - 1, 0.0, 1.0);
    work *= tiles;
    return tiles * kTileCycles + (1 - kFilled + kFilled * filled) * (work + traffic);
  }

 private:
  double product(const Blocking& b) const {
    const double rows = b.block_rows, row_blocks = ceil_div(b.rows, b.block_rows);
    // A vector that straddles two lines is read twice, and so in effect is one from beyond L1.
    const double straddling = routines_.lanes * size_ / kLine * (b.lanes % routines_.lanes != 0);
    const double load = 1.5 + straddling;
    if (scheme_.dots) {
      const auto block = [&](double repeats) {
        const double loads = load * (repeats + (rows > 1 ? rows : repeats));
        const double step =
            std::max({rows * repeats / 2, loads / 2, rows * repeats > 1 ? 4.0 : 2.0});
        return 6 + b.depth * (b.vectors * step + 2 + repeats) + rows * (4 + 2 * repeats);
      };
      return row_blocks *
             (b.repeats / kDotRepeats * block(kDotRepeats) + b.repeats % kDotRepeats * block(1));
    }
    const double blocks = ceil_div(b.vectors, b.block_vectors), vectors = b.vectors / blocks;
    const bool spills = row_blocks > 1 && b.depth * b.lanes * size_ > kL1Bytes * 0.75;
    const double loads =
        2 + vectors * (load + 2 * spills) + (scheme_.pairs ? vectors * load : rows);
    // The additions of short sums overlap those of the next block.
    const double step = std::max({rows * vectors / 2, loads / 2, b.depth > 16 ? 4.0 : 2.0});
    const bool adds = loop_count_ && nest_.modes[loops_[0].mode].summed;
    const double block = 3 + b.depth * step + rows * (1 + vectors * (1 + straddling) * (1 + adds));
    const double edge = !routines_.masks && b.lanes % routines_.lanes ? 3 * rows : 0;
    return b.repeats * row_blocks * (3 + rows + blocks * block + edge);
  }

  // For how many tiles in a row the tensor's part is the same.
  double stay(int tensor) const {
    double tiles = 1;
    for (int i = 0; i < loop_count_ && !stride(loops_[i].mode, tensor); ++i)
      tiles *= loops_[i].trips;
    return tiles;
  }

  // Of bringing the tensor to the core, for all the tiles.
  double reading(const Extents& tile, int tensor, double tiles) const {
    const double size = size_of(nest_.dtypes[tensor]);
    double run = size, runs = 1;
    int cut = -1;  // the mode along which a later tile continues the runs
    for (int mode : nest_.orders[tensor]) {
      const double step = magnitude(stride(mode, tensor)) * size;
      if (runs == 1 && cut < 0 && step < run + kLine) {
        run += step * (tile[mode] - 1);
        if (tile[mode] < nest_.modes[mode].extent) cut = mode;
      } else {
        runs *= tile[mode];
      }
    }
    const double near = tiles / stay(tensor) * runs * (run / kLine + 0.75) * kNearLineCycles;

    // A loop that the tensor lacks reads it again, from afar if the loops within have covered much.
    double far_tiles = 1, covered = runs * std::max(run, kLine);
    double stream = run, before_cut = INFINITY;
    for (int i = 0; i < loop_count_; ++i) {
      const auto [mode, trips] = loops_[i];
      if (mode == cut) before_cut = covered;
      if (mode == cut && covered == runs * run && runs <= kMostStreams) stream *= trips;
      if (stride(mode, tensor) || covered > kNearBytes) far_tiles *= trips;
      if (stride(mode, tensor)) covered *= trips;
    }
    double start = before_cut < kNearBytes ? kResumedBytes : kRunBytes;
    if (nest_.bytes[tensor] < kResidentBytes) start = 0;
    const double far = far_tiles * runs * (run + start) / kLine * kFarLineCycles;
    // The processor's own prefetcher gains speed along a stream.
    double slowness = 1 + kShortStream / (1 + stream / kStreamBytes);
    if (nest_.bytes[tensor] >= kResidentBytes) slowness += crowding(runs, run);
    return near + far * slowness * (tensor == nest_.e() ? 1.3 : 1);
  }

  int64_t stride(int mode, int tensor) const { return nest_.modes[mode].strides[tensor]; }

  const Nest& nest_;
  const Routines& routines_;
  const Scheme& scheme_;
  const int size_;
  struct {
    int mode;
    double trips;
  } loops_[kMostModes];  // over the tiles, the innermost first
  int loop_count_ = 0;
};

// The first few kept or summed modes of each tensor, which may fill vectors only together, and the
// longest mode alone.
std::vector<Scheme> schemes(const Nest& nest, const Routines& routines) {
  std::vector<Scheme> all;
  const auto add = [&](const std::vector<int>& lanes) {
    if (std::ranges::any_of(all, [&](const Scheme& each) { return each.lanes == lanes; })) return;
    int64_t spans[2] = {1, 1};
    for (int mode : lanes)
      for (int side : {kA, kB})
        if (nest.modes[mode].strides[side]) spans[side] *= nest.modes[mode].extent;
    const bool b_first =
        spans[kA] == spans[kB] ? nest.bytes[kB] > nest.bytes[kA] : spans[kB] > spans[kA];
    all.emplace_back(nest, routines, b_first, lanes, !lanes.empty() && nest.modes[lanes[0]].summed);
  };
  for (bool summed : {false, true}) {
    for (int tensor : {nest.e(), int(kA), int(kB)}) {
      std::vector<int> lanes;
      int64_t count = 1;
      for (int mode : nest.orders[tensor]) {
        if (nest.modes[mode].summed != summed || count >= 4 * routines.lanes) continue;
        lanes.push_back(mode);
        count *= nest.modes[mode].extent;
        if (4 * count >= routines.lanes) add(lanes);
      }
      if (!lanes.empty()) add(lanes);
    }
  }
  const auto longest = std::ranges::max_element(nest.modes, {}, &Mode::extent);
  add(nest.modes.empty() ? std::vector<int>{} : std::vector{int(longest - nest.modes.begin())});
  return all;
}

// About twice as long, in whole vectors or cells where they matter, and cutting the mode evenly.
int64_t grown(const Nest& nest, const Routines& routines, const Scheme& scheme, int mode,
              int64_t length) {
  const Mode& own = nest.modes[mode];
  const bool is_fastest = std::ranges::count(own.strides, 1);
  int64_t unit = 1;
  if (scheme.roles[mode] == Role::lanes || is_fastest)
    unit = routines.lanes;
  else if (length >= 2)
    unit = length >= routines.lanes ? routines.lanes : 4;
  if (own.extent < unit + unit / 2) return own.extent;
  const int64_t trips = ceil_div(own.extent, std::max(2 * length + length / 4, unit));
  return std::min(own.extent, round_up(ceil_div(own.extent, trips), unit));
}

// Doubles the tile along whichever mode helps most, until none can be. Only a mode that lengthens
// some tensor's runs, or is next in its role, is tried.
Tiling grow(const Nest& nest, const Routines& routines, const Scheme& scheme, int& trials) {
  Model model(nest, routines, scheme);
  Extents tile(nest.modes.size(), 1);
  for (int mode : scheme.lanes) tile[mode] = nest.modes[mode].extent;
  if (!scheme.lanes.empty()) {
    int64_t& last = tile[scheme.lanes.back()];
    last = std::min<int64_t>(last, routines.lanes);
  }
  for (Role role : {Role::depth, Role::rows}) {
    int64_t count = 1;
    for (int mode = 0; mode < std::ssize(tile); ++mode) {
      if (scheme.roles[mode] != role) continue;
      while (count * tile[mode] < kLeastReuse && tile[mode] < nest.modes[mode].extent) {
        Extents larger = tile;
        larger[mode] = grown(nest, routines, scheme, mode, tile[mode]);
        if (model.cycles(larger) == INFINITY) break;
        tile = larger;
      }
      count *= tile[mode];
    }
  }
  Tiling best{scheme, tile, model.cycles(tile)};
  for (;;) {
    const auto is_cut = [&](int mode) { return tile[mode] < nest.modes[mode].extent; };
    uint64_t modes = 0, roles = 0;
    for (int tensor : {int(kA), int(kB), nest.e()})
      if (const auto mode = std::ranges::find_if(nest.orders[tensor], is_cut);
          mode != nest.orders[tensor].end())
        modes |= uint64_t(1) << *mode;
    int chosen = -1;
    int64_t chosen_length = 0;
    double least = INFINITY;
    for (int mode = 0; mode < std::ssize(tile); ++mode) {
      const int role = 1 << int(scheme.roles[mode]);
      if (!is_cut(mode) || (roles & role && !(modes >> mode & 1))) continue;
      roles |= role;
      ++trials;
      const int64_t length = tile[mode];
      tile[mode] = grown(nest, routines, scheme, mode, length);
      if (const double cycles = model.cycles(tile); cycles < least)
        least = cycles, chosen = mode, chosen_length = tile[mode];
      tile[mode] = length;
    }
    if (chosen < 0) return best;
    tile[chosen] = chosen_length;
    if (least < kWorthGrowing * best.cycles) best.tile = tile, best.cycles = least;
  }
}

}  // namespace

Tiling choose_tiling(const Nest& nest, const Routines& routines) {
  // A search would take longer than a small problem, which is one tile if it can be.
  constexpr double kSmallCycles = 10'000;
  Extents whole;
  double products = 1;
  for (const Mode& mode : nest.modes) products *= whole.emplace_back(mode.extent);

  const std::vector<Scheme> all = schemes(nest, routines);
  std::optional<Tiling> best;
  const auto consider = [&](Tiling tiling) {
    if (!best || tiling.cycles < best->cycles) best = std::move(tiling);
  };
  if (products < kSmallCycles * routines.lanes) {
    for (const Scheme& scheme : all)
      consider({scheme, whole, Model(nest, routines, scheme).cycles(whole)});
    if (best->cycles < kSmallCycles) return *best;
  }
  // A shape may be met only once, so the search ends when it has cost a few launches.
  int trials = 0;
  for (const Scheme& scheme : all) {
    consider(grow(nest, routines, scheme, trials));
    if (trials * kTrialCycles > 5 * best->cycles) break;
  }
  return *best;
}

}  // namespace ckreg::cpu::direct
