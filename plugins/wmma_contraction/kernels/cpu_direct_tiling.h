// The direct core's view of a problem, and its choice of vectors and tiles.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu_direct_route.h"

namespace ckreg::cpu::direct {

inline constexpr int64_t kBufferBytes = 192 << 10;  // bounds a tile of any tensor
inline constexpr int64_t kMostAdditions = 512;      // in a row to one sum, which bounds their error
inline constexpr int kMostModes = 63;               // of two or more each, so 2^63 products

struct Mode {
  int64_t extent;
  bool summed;
  std::vector<int64_t> strides;  // in each tensor, in elements
};

// The problem as one nest of loops, with no regard to its axes. Tensors are A, B, the Ds and E.
struct Nest {
  Nest(const Problem& problem, DType own);

  int e() const { return dtypes.size() - 1; }

  std::vector<Mode> modes;  // merged, none of extent one, the fastest in the largest tensor first
  std::vector<DType> dtypes;
  std::vector<int64_t> origins;  // in bytes from each address, since a mode may have been reversed
  std::vector<double> bytes;
  std::vector<std::vector<int>> orders;  // of each tensor: the modes that it has, the fastest first
  // Operands that are not read: one stands for an absent B, and zeros for an empty sum.
  enum class Constant { none, one, zero } constants[2] = {};
  double all_bytes;
  bool has_steps, prefetches, is_empty = false;
};

// The place of the sums after A and B, in lists of buffers. The Ds and E are laid out like them.
inline constexpr int kSums = 2;

// What a mode is to the product of a tile.
enum class Role {
  lanes,    // flattened into vectors
  rows,     // kept, and X lacks it
  repeats,  // any other that is kept
  depth,    // any other that is summed
};

// Which modes the vectors run along, and what follows from that.
struct Scheme {
  Scheme(const Nest& nest, const Routines& routines, int x, std::vector<int> lanes, bool dots);

  bool sweeps() const { return streams && !dots && !runs; }
  bool can_stream(const Nest& nest) const;
  // Whether the tensor is left to the processor's own prefetcher.
  bool is_streamed(int tensor) const {
    return streams && in_place[std::min(tensor, kSums)] && (tensor != y || pairs);
  }

  int x, y;                // the operands
  std::vector<int> lanes;  // a tile has the whole of all but the last
  bool dots;               // whether they are summed
  bool pairs;              // whether Y is read as vectors
  bool runs;               // whether nothing is summed
  bool halves = false;     // whether such runs are read and written in place, in 16 bits
  bool streams = false;    // whether it runs on the loops for long runs, which request nothing
  std::vector<Role> roles;
  bool in_place[3];             // whether A, B and the sums need no buffer
  std::vector<int> layouts[3];  // the modes of the buffer, the fastest first
};

using Extents = std::vector<int64_t>;  // of a tile, in each mode

// Between a tensor and its buffer.
Box box_of(const Nest& nest, const Scheme& scheme, const Extents& tile, int tensor);

// The size of the product of a tile, and of its blocks in registers.
struct Blocking {
  Blocking(const Nest& nest, const Routines& routines, const Scheme& scheme, const Extents& tile);

  int64_t lanes = 1, rows = 1, repeats = 1, depth = 1, vectors;
  int block_rows, block_vectors;
  bool shares_y = true;  // among the repeats
};

// Tiles follow each other along the summed modes and then the kept ones, each in the nest's order.
struct Tiling {
  Scheme scheme;
  Extents tile;
  double cycles;  // of the whole problem, on one core
};

// It depends on no count of threads, and so neither does the order of any sum.
Tiling choose_tiling(const Nest& nest, const Routines& routines);

}  // namespace ckreg::cpu::direct
