// From a problem's axes to a nest of loops, and the parts that those loops play in a tile.
#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "cpu_direct_tiling.h"

namespace ckreg::cpu::direct {
namespace {

// Each mode takes in any that continues it in every tensor.
void merge(std::vector<Mode>& modes) {
  const auto continues = [](const Mode& inner, const Mode& outer) {
    return &inner != &outer && inner.extent > 1 && outer.extent > 1 &&
           inner.summed == outer.summed &&
           std::ranges::equal(inner.strides, outer.strides,
                              [&](int64_t a, int64_t b) { return a * inner.extent == b; });
  };
  for (bool again = true; std::exchange(again, false);) {
    for (Mode& inner : modes) {
      for (Mode& outer : modes) {
        if (!continues(inner, outer)) continue;
        inner.extent *= std::exchange(outer.extent, 1);
        again = true;
      }
    }
  }
  std::erase_if(modes, [](const Mode& mode) { return mode.extent == 1; });
}

bool is_dense(const Nest& nest, const std::vector<int>& modes, int tensor) {
  int64_t stride = 1;
  for (int mode : modes) {
    if (nest.modes[mode].strides[tensor] != stride) return false;
    stride *= nest.modes[mode].extent;
  }
  return true;
}

// A small problem is likely to be in the caches. From its last cache an AMD processor streams a
// tenth faster with no requests, and from memory up to twice as fast with them.
bool pays_to_prefetch([[maybe_unused]] double bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return bytes > 16 << 20;
#endif
  return true;
}

// The size of the fewest equal blocks of at most `most`.
int even_block(int64_t count, int most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace

Nest::Nest(const Problem& problem, DType own) : has_steps(problem.step_count()) {
  const int tensors = problem.tensors();
  const Group group = problem.group(0);
  if (problem.header->family[0]) constants[kB] = Constant::one;
  for (Axis axis : {kBatch, kM, kN, kK}) {
    for (int i = 0; i < group.modes(0, axis).rank; ++i) {
      Mode mode{group.modes(0, axis).extent[i], axis == kK, {}};
      for (int tensor = 0; tensor < tensors; ++tensor)
        mode.strides.push_back(group.modes(tensor, axis).stride[i]);
      if (mode.extent == 0 && mode.summed) constants[kA] = constants[kB] = Constant::zero;
      if (mode.extent == 0 && !mode.summed) is_empty = true;
      if (mode.extent > 1) modes.push_back(std::move(mode));
    }
  }
  std::erase_if(modes, [&](const Mode& mode) {
    return is_empty || (mode.summed && constants[kA] == Constant::zero);
  });
  if (std::ssize(modes) > kMostModes)
    throw std::invalid_argument("the problem has over 2**63 products");

  for (int tensor = 0; tensor < tensors; ++tensor) {
    const bool constant = tensor <= kB && constants[tensor] != Constant::none;
    dtypes.push_back(constant ? own : problem.dtype(tensor));
    bytes.push_back(size_of(dtypes.back()));
    for (Mode& mode : modes) {
      if (constant) mode.strides[tensor] = 0;
      if (mode.strides[tensor]) bytes.back() *= mode.extent;
    }
  }
  all_bytes = std::reduce(bytes.begin(), bytes.end());
  prefetches = pays_to_prefetch(all_bytes);
  // A written byte costs more than a read one.
  const int operand = bytes[kB] > bytes[kA];
  const int largest = bytes[operand] > 1.5 * bytes[e()] ? operand : e();

  origins.resize(tensors);
  for (Mode& mode : modes) {
    if (mode.strides[mode.strides[largest] ? largest : operand] >= 0) continue;
    for (int tensor = 0; tensor < tensors; ++tensor) {
      origins[tensor] += (mode.extent - 1) * mode.strides[tensor] * size_of(dtypes[tensor]);
      mode.strides[tensor] *= -1;
    }
  }
  merge(modes);
  std::ranges::sort(modes, {}, [&](const Mode& mode) {
    return std::tuple(mode.strides[largest], magnitude(mode.strides[operand]),
                      magnitude(mode.strides[!operand]), magnitude(mode.strides[e()]));
  });

  orders.resize(tensors);
  for (int tensor = 0; tensor < tensors; ++tensor) {
    std::vector<int>& order = orders[tensor];
    const auto stride = [&](int mode) { return magnitude(modes[mode].strides[tensor]); };
    for (int mode = 0; mode < std::ssize(modes); ++mode)
      if (stride(mode))
        order.insert(std::ranges::upper_bound(order, stride(mode), {}, stride), mode);
  }
}

Scheme::Scheme(const Nest& nest, const Routines& routines, int x, std::vector<int> modes, bool dots)
    : x(x), y(!x), lanes(std::move(modes)), dots(dots), pairs(dots) {
  runs = std::ranges::none_of(nest.modes, &Mode::summed);
  for (const Mode& mode : nest.modes)
    roles.push_back(mode.summed               ? Role::depth
                    : runs || mode.strides[x] ? Role::repeats
                                              : Role::rows);
  for (int mode : lanes) {
    roles[mode] = Role::lanes;
    pairs |= nest.modes[mode].strides[y] != 0;
  }

  const auto lay_out = [&](int buffer, int tensor, bool has_lanes) {
    if (has_lanes) layouts[buffer] = lanes;
    for (int mode : nest.orders[tensor])
      if (roles[mode] != Role::lanes) layouts[buffer].push_back(mode);
    in_place[buffer] =
        nest.dtypes[tensor] == routines.own && (!has_lanes || is_dense(nest, lanes, tensor));
  };
  lay_out(x, x, true);
  lay_out(y, y, pairs);
  if (dots) {
    for (Role role : {Role::repeats, Role::rows})
      for (int mode = 0; mode < std::ssize(roles); ++mode)
        if (roles[mode] == role) layouts[kSums].push_back(mode);
  } else {
    lay_out(kSums, nest.e(), true);
  }
  in_place[kSums] = !dots && !nest.has_steps && in_place[kSums];

  const auto is_like_x = [&](int tensor) {
    return nest.dtypes[tensor] == nest.dtypes[x] && is_dense(nest, lanes, tensor);
  };
  halves = runs && !nest.has_steps && is_half(nest.dtypes[x]) && routines.own == DType::f32 &&
           is_like_x(x) && is_like_x(nest.e()) && (!pairs || is_like_x(y));
  if (halves) in_place[x] = in_place[kSums] = true, in_place[y] |= pairs;
}

// X must be read only once, so one block has all the rows. Stores alone are quicker with requests.
bool Scheme::can_stream(const Nest& nest) const {
  int64_t rows = 1;
  bool shares_y = dots || !pairs;
  for (size_t mode = 0; mode < roles.size(); ++mode) {
    if (roles[mode] == Role::depth && !nest.modes[mode].strides[x]) return false;
    if (roles[mode] == Role::rows) rows *= nest.modes[mode].extent;
    if (dots && roles[mode] == Role::repeats) shares_y &= !nest.modes[mode].strides[y];
  }
  return !lanes.empty() && in_place[x] && !halves && nest.bytes[x] >= nest.bytes[nest.e()] &&
         rows <= (shares_y ? kStreamRows : 1) &&
         (!pairs || in_place[y] || 8 * nest.bytes[y] <= nest.bytes[x]);
}

Box box_of(const Nest& nest, const Scheme& scheme, const Extents& tile, int tensor) {
  const std::vector<int>& layout = scheme.layouts[std::min(tensor, kSums)];
  Box box;
  box.reserve(layout.size());
  int64_t stride = 1;
  for (int mode : layout) {
    box.push_back({tile[mode], nest.modes[mode].strides[tensor], stride});
    stride *= tile[mode];
  }
  return box;
}

Blocking::Blocking(const Nest& nest, const Routines& routines, const Scheme& scheme,
                   const Extents& tile) {
  int64_t* const counts[] = {&lanes, &rows, &repeats, &depth};
  for (size_t mode = 0; mode < tile.size(); ++mode) {
    *counts[int(scheme.roles[mode])] *= tile[mode];
    if (scheme.roles[mode] == Role::repeats && tile[mode] > 1)
      shares_y &= !nest.modes[mode].strides[scheme.y];
  }
  vectors = ceil_div(lanes, routines.lanes);
  const int most_dot_rows = shares_y ? routines.dot_rows : 1;
  block_rows = even_block(rows, scheme.dots ? most_dot_rows : scheme.pairs ? 1 : kMostRows);
  block_vectors = even_block(vectors, routines.most_vectors[block_rows - 1]);
}

}  // namespace ckreg::cpu::direct
