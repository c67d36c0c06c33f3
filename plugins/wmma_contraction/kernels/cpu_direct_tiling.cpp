// Tries each likely choice of lanes, grows a tile for it, and keeps what the model finds quickest.
#include "cpu_direct_tiling.h"

#include <optional>

#include "cpu_direct_model.h"

namespace ckreg::cpu::direct {
namespace {

constexpr double kLeastReuse = 4;  // the depth and the rows that a tile starts with
constexpr double kWorthGrowing = 0.99, kWorthReshaping = 1.3;
constexpr int64_t kLongRun = 1024;     // the lanes that a stream would like
constexpr double kTrialCycles = 1000;  // of the model, on one tile

// The first few kept or summed modes of each tensor, which may fill vectors or a stream only
// together, and the longest mode alone.
std::vector<Scheme> schemes(const Nest& nest, const Routines& routines) {
  std::vector<Scheme> all;
  const auto add = [&](const std::vector<int>& lanes, bool streams_only = false) {
    if (std::ranges::any_of(all, [&](const Scheme& each) { return each.lanes == lanes; })) return;
    int64_t spans[2] = {1, 1};
    for (int mode : lanes)
      for (int side : {kA, kB})
        if (nest.modes[mode].strides[side]) spans[side] *= nest.modes[mode].extent;
    const bool b_first =
        spans[kA] == spans[kB] ? nest.bytes[kB] > nest.bytes[kA] : spans[kB] > spans[kA];
    Scheme scheme(nest, routines, b_first, lanes, !lanes.empty() && nest.modes[lanes[0]].summed);
    if (!streams_only) all.push_back(scheme);
    scheme.streams = scheme.can_stream(nest);
    if (scheme.streams) all.push_back(std::move(scheme));
  };
  for (bool summed : {false, true}) {
    for (int tensor : {nest.e(), int(kA), int(kB)}) {
      std::vector<int> lanes;
      int64_t count = 1;
      for (int mode : nest.orders[tensor]) {
        if (nest.modes[mode].summed != summed || count >= kLongRun) continue;
        const bool is_filled = count >= 4 * routines.lanes;
        lanes.push_back(mode);
        count *= nest.modes[mode].extent;
        if (4 * count >= routines.lanes) add(lanes, is_filled);
      }
      if (!lanes.empty() && 4 * count < routines.lanes) add(lanes);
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

// A shape may be met only once, so the search ends when it has cost a few launches.
bool is_spent(int trials, const Tiling& best) { return trials * kTrialCycles > 5 * best.cycles; }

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

// Growth stops at the first tile that fills the caches, whatever its shape. This trades one mode's
// length for another's while that helps.
void reshape(const Nest& nest, const Routines& routines, Tiling& best, int& trials) {
  const Scheme& scheme = best.scheme;
  Model model(nest, routines, scheme);
  const auto can_change = [&](int mode) {
    return scheme.roles[mode] != Role::lanes || mode == scheme.lanes.back();
  };
  const auto resized = [&](int mode, int64_t wanted) {
    int64_t length = 1;
    while (length < nest.modes[mode].extent && 3 * length < 2 * wanted)
      length = grown(nest, routines, scheme, mode, length);
    return length;
  };
  const int count = best.tile.size();
  for (double before = INFINITY; best.cycles < kWorthGrowing * before && !is_spent(trials, best);) {
    before = best.cycles;
    for (int pair = 0; pair < count * count; ++pair) {
      const int up = pair / count, down = pair % count;
      if (!can_change(up) || !can_change(down)) continue;
      for (const int factor : {2, 8}) {
        Extents tile = best.tile;
        if (tile[up] == nest.modes[up].extent || (up != down && tile[down] == 1)) break;
        tile[down] = resized(down, tile[down] / factor);
        tile[up] = resized(up, best.tile[up] * factor);
        ++trials;
        if (const double cycles = model.cycles(tile); cycles < kWorthGrowing * best.cycles)
          best.tile = std::move(tile), best.cycles = cycles;
      }
    }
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
  int trials = 0;
  for (const Scheme& scheme : all) {
    Tiling tiling = grow(nest, routines, scheme, trials);
    if (!best || tiling.cycles < kWorthReshaping * best->cycles)
      reshape(nest, routines, tiling, trials);
    consider(std::move(tiling));
    if (is_spent(trials, *best)) break;
  }
  return *best;
}

}  // namespace ckreg::cpu::direct
