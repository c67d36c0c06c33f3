#include "cpu_direct_route.h"

#include <algorithm>
#include <bit>

namespace ckreg::cpu::direct {
namespace {

using Loops = uint64_t;  // a set of places in a box

// One pass. The loops that are neither along nor across give its starts.
struct Route {
  Way way;
  Loops along, across;
  double cycles;
};

constexpr Loops only(int place) { return Loops(1) << place; }

void merge(Box& box) {
  size_t count = 0;
  for (const Loop loop : box) {
    if (loop.extent == 1) continue;
    if (count && loop.memory == box[count - 1].memory * box[count - 1].extent)
      box[count - 1].extent *= loop.extent;
    else
      box[count++] = loop;
  }
  box.resize(count);
  if (!count) box.push_back({1, 1, 1});
}

double elements(const Box& box) {
  double product = 1;
  for (const Loop& loop : box) product *= loop.extent;
  return product;
}

int find(const Box& box, int64_t memory, Loops taken) {
  for (int i = 0; i < std::ssize(box); ++i)
    if (box[i].memory == memory && !(taken & only(i))) return i;
  return -1;
}

Route by_runs(const Box& box, DType type, bool stores, const Routines& routines) {
  const auto [extent, step, _] = box[0];
  const bool whole = extent >= routines.lanes;
  double vector = type == routines.own ? 1.9 : stores ? 4.5 : 2;
  if (step == 2 && whole && !stores)
    vector *= 2;
  else if (step != 0 && step != 1)
    vector += 12 + 1.7 * std::min<int64_t>(extent, routines.lanes);
  else if (!whole && !routines.masks)
    vector += type == routines.own && !stores ? 1 : 12;
  const double run = (whole ? 3.8 : 0.7) + vector * ceil_div(extent, routines.lanes);
  return {Way::runs, only(0), box.size() > 1 ? only(1) : 0, elements(box) / extent * run};
}

Route by_elements(const Box& box) {
  int longest = 0;
  for (int i = 1; i < std::ssize(box); ++i)
    if (box[i].extent > box[longest].extent && box[longest].extent < 16) longest = i;
  return {Way::elements, only(longest), box.size() > 1 ? only(!longest) : 0,
          elements(box) * (1.7 + 4.0 / box[longest].extent)};
}

Route quickest(const Box& box, DType type, bool stores, const Routines& routines) {
  Route best = by_runs(box, type, stores, routines);
  const bool converts = type != routines.own;
  if (converts && (stores || !is_half(type) || routines.own != DType::f32)) return best;
  const auto consider = [&](const Route& route) {
    if (route.cycles < best.cycles) best = route;
  };
  if (!converts) consider(by_elements(box));
  const int unit = find(box, 1, 0);
  if (unit <= 0) return best;

  const int lanes = routines.lanes, cell = 16 / size_of(type);
  const double total = elements(box);
  int64_t along = box[unit].extent, across = box[0].extent;
  Loops along_loops = only(unit), across_loops = only(0);
  const auto offer = [&](Way way, int block_along, int block_across, double block) {
    if (along < block_along || across < block_across || (converts && way != Way::squares)) return;
    const double row = 2.8 + block * ceil_div(along, block_along);
    consider({way, along_loops, across_loops,
              total / (along * across) * row * ceil_div(across, block_across)});
  };
  if (along <= 3 && box[0].memory == along)
    offer(along == 2 ? Way::pairs : Way::triples, along, lanes, 1.5 * along);

  // Each side takes in the modes that continue it, the shorter side first.
  for (int next = 1;;) {
    const int further = find(box, along, along_loops | across_loops);
    const bool widens = next < std::ssize(box) && !(along_loops & only(next));
    if (widens && (further < 0 || across < along)) {
      across_loops |= only(next);
      across *= box[next++].extent;
    } else if (further >= 0) {
      along_loops |= only(further);
      along *= box[further].extent;
    } else {
      break;
    }
  }
  offer(Way::squares, lanes, lanes,
        lanes * (1.5 * std::countr_zero(unsigned(lanes)) + 1.0 + converts));
  const double of_cells = 1.7 * lanes + 1.5 * cell;
  offer(Way::memory_cells, cell, lanes, of_cells);
  offer(Way::buffer_cells, lanes, cell, of_cells);
  return best;
}

// Gives the box from memory to the spare buffer, and points `box` at that buffer.
Box split_off(Box& box) {
  Box outer;
  outer.reserve(box.size());
  Loops done = 0;
  for (int64_t stride = 1;;) {
    int next = -1;
    for (int i = 0; i < std::ssize(box); ++i)
      if (box[i].memory && !(done & only(i)) &&
          (next < 0 || magnitude(box[i].memory) < magnitude(box[next].memory)))
        next = i;
    if (next < 0) break;
    outer.push_back({box[next].extent, box[next].memory, stride});
    box[next].memory = stride;
    stride *= box[next].extent;
    done |= only(next);
  }
  merge(outer);
  merge(box);
  return outer;
}

struct Itinerary {
  Box outer_box, inner_box;  // the second is empty if one pass will do
  Route outer, inner;
};

Itinerary itinerary(Box box, DType type, bool stores, const Routines& routines) {
  constexpr double kPassCycles = 42;
  merge(box);
  Route alone = quickest(box, type, stores, routines);
  alone.cycles += kPassCycles;
  if (box[0].memory != 1 && (type != routines.own || find(box, 1, 0) < 0)) {
    Box inner_box = box, outer_box = split_off(inner_box);
    Route outer = quickest(outer_box, type, stores, routines);
    const Route inner = quickest(inner_box, routines.own, stores, routines);
    outer.cycles += 2 * kPassCycles;
    if (outer.cycles + inner.cycles < alone.cycles)
      return {std::move(outer_box), std::move(inner_box), outer, inner};
  }
  return {std::move(box), {}, alone, {}};
}

// In bytes, for each index of the loops, the first loop fastest.
std::vector<Place> places(const Box& box, Loops loops, Place sizes) {
  std::vector<Place> all{{0, 0}};
  for (int i = 0; i < std::ssize(box); ++i) {
    if (!(loops & only(i))) continue;
    const size_t period = all.size();
    all.resize(period * box[i].extent);
    for (size_t j = period; j < all.size(); ++j)
      all[j] = {all[j - period].memory + box[i].memory * sizes.memory,
                all[j - period].buffer + box[i].buffer * sizes.buffer};
  }
  return all;
}

}  // namespace

double Move::cycles(Box box, DType type, bool stores, const Routines& routines) {
  const Itinerary chosen = itinerary(std::move(box), type, stores, routines);
  return chosen.outer.cycles + chosen.inner.cycles;
}

Move::Move(Box box, DType type, bool stores, const Routines& routines) : stores_(stores) {
  const auto pass_of = [&](const Box& loops, const Route& route, DType stored) {
    const Place sizes{size_of(stored), size_of(routines.own)};
    Pass pass{};
    pass.routine = routines.pass(route.way, stored, stores);
    std::vector<Place> starts = places(loops, ~(route.along | route.across), sizes);
    pass.start_count = starts.size();
    pass.starts = starts_.keep(std::move(starts));

    if (route.way == Way::runs || route.way == Way::elements) {
      const Loop along = loops[std::countr_zero(route.along)];
      const Loop across = route.across ? loops[std::countr_zero(route.across)] : Loop{1, 0, 0};
      pass.along = along.extent;
      pass.across = across.extent;
      pass.step = {along.memory * sizes.memory, along.buffer * sizes.buffer};
      pass.pitch = {across.memory * sizes.memory, across.buffer * sizes.buffer};
      return pass;
    }
    const auto rows = [&](Loops side, int64_t Place::* dense, int64_t Place::* other,
                          int64_t& count) {
      const std::vector<Place> all = places(loops, side, sizes);
      std::vector<int64_t> table(count = all.size());
      for (const Place& place : all) table[place.*dense / sizes.*dense] = place.*other;
      return rows_.keep(std::move(table));
    };
    pass.buffer_rows = rows(route.along, &Place::memory, &Place::buffer, pass.along);
    pass.memory_rows = rows(route.across, &Place::buffer, &Place::memory, pass.across);
    return pass;
  };
  const Itinerary chosen = itinerary(std::move(box), type, stores, routines);
  outer_ = pass_of(chosen.outer_box, chosen.outer, type);
  if (!chosen.inner_box.empty()) inner_ = pass_of(chosen.inner_box, chosen.inner, routines.own);
}

void Move::run(Cursor memory, char* buffer, char* spare) const {
  if (!inner_.routine) return outer_.routine(outer_, memory, buffer);
  if (!stores_) outer_.routine(outer_, memory, spare);
  inner_.routine(inner_, {spare, 0}, buffer);
  if (stores_) outer_.routine(outer_, memory, spare);
}

}  // namespace ckreg::cpu::direct
