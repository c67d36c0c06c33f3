// The cycles that one core takes over a problem, with a given tile. The constants are fitted to the
// times of random tiles on Zen 5, but for those of memory, which is slower on most processors, and
// those of streams, which were set where they begin to beat the other loops there.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu_direct_tiling.h"

namespace ckreg::cpu::direct {

constexpr double kLine = 64;
constexpr double kTileCycles = 100;
constexpr double kNearLineCycles = 3;         // from the L2 cache
constexpr double kNearRunLines = 0.6;         // what it costs to start a run there
constexpr double kFarLineCycles = 2;          // from the last cache
constexpr double kRunBytes = 50;              // what it costs to start a run there
constexpr double kColdLineCycles = 4;         // more from memory
constexpr double kWritten = 1.5;              // the factor on both for the result
constexpr double kLastCacheBytes = 24 << 20;  // a problem that is half in the cache
constexpr double kResidentBytes = 512 << 10;  // a tensor that may be walked in any order
constexpr double kNearBytes = 192 << 10;      // what stays in the L2 cache
constexpr double kL1Bytes = 28 << 10;

constexpr double kAheadBytes = 20 << 10;  // a tile that stays in L1 together with the next
constexpr double kEvicted = 0.34;         // the further share of traffic for one that does not
constexpr double kFilled = 0.6;           // the share of a tile's time that shrinks with it
constexpr double kShortStream = 0.15;     // the further share of traffic for the shortest streams
constexpr double kStreamBytes = 1700;     // the length that halves it
constexpr double kSpillCycles = 3.7;      // for a line of a buffer that has left L1
constexpr double kClashCycles = 1.4;      // for a line whose sets of L1 the tile has filled
constexpr double kClashBytes = 52 << 10;  // the tile that fills them, if it has all the sets
constexpr double kStraddling = 0.8;       // the further loads for a vector that lies in two lines
constexpr double kOverlapped = 0.15;      // the hidden share of the shorter of work and traffic
constexpr int kMostStreams = 32;

constexpr double kStreamed = 0.65;         // the factor on the traffic of a tensor that is streamed
constexpr double kStreamStartBytes = 800;  // what it costs to start one of its runs
constexpr double kSweptBytes = 32 << 10;   // of sums. Longer runs gain little, and leave few tasks

constexpr double kTileBytes = 192 << 10;  // so that this tile and the next fit in the L2 cache
constexpr double kStreamedTileBytes = 256 << 10;  // more would make the tasks coarse
constexpr int64_t kLongestTable = 1024;
constexpr int kMostUneven = 4;  // modes whose last tile is shorter. Each doubles the tables

// The further share of traffic for many runs that are walked side by side. AMD's prefetcher keeps
// up with only a few.
inline double crowding([[maybe_unused]] double runs) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return 0.1 * std::clamp(runs / 7 - 1, 0.0, 1.0);
#endif
  return 0;
}

class Model {
 public:
  Model(const Nest& nest, const Routines& routines, const Scheme& scheme)
      : nest_(nest),
        routines_(routines),
        scheme_(scheme),
        size_(size_of(routines.own)),
        far_line_(kFarLineCycles + kColdLineCycles / (1 + kLastCacheBytes / nest.all_bytes)) {}

  // Infinite if the tile is past a limit.
  double cycles(const Extents& tile) {
    const Blocking blocking(nest_, routines_, scheme_, tile);
    if (blocking.depth * (scheme_.dots ? blocking.vectors : 1) > kMostAdditions ||
        std::max(blocking.rows, blocking.repeats) > kLongestTable)
      return INFINITY;
    if (scheme_.sweeps() && blocking.rows * blocking.lanes * size_ > kSweptBytes) return INFINITY;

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
      if (scheme_.is_streamed(tensor) && tensor <= kB) {
        if (bytes > kStreamedTileBytes) return INFINITY;
        continue;
      }
      if (bytes > kBufferBytes) return INFINITY;
      const double visits = 1 / stay(tensor <= kB ? tensor : nest_.e());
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
    const double evicted = nest_.prefetches * std::clamp(held / kAheadBytes - 1, 0.0, 1.0);
    for (int tensor = 0; tensor <= nest_.e(); ++tensor)
      traffic += scheme_.is_streamed(tensor) ? streaming(tile, tensor, tiles)
                                             : reading(tile, tensor, tiles, evicted);
    work *= tiles;
    const double both = work + traffic - kOverlapped * std::min(work, traffic);
    return tiles * kTileCycles + (1 - kFilled + kFilled * filled) * both;
  }

 private:
  double product(const Blocking& b) const {
    const double rows = b.block_rows, row_blocks = ceil_div(b.rows, b.block_rows);
    // A vector that straddles two lines is read twice, and so in effect is one from beyond L1.
    const double straddling =
        kStraddling * routines_.lanes * size_ / kLine * (b.lanes % routines_.lanes != 0);
    const double load = 2.6 + straddling;
    if (scheme_.runs) {
      const double edge = !routines_.masks && b.lanes % routines_.lanes ? 3 : 0;
      const double vector = scheme_.halves ? 3 : 1 + straddling;
      return b.repeats * (2.5 + edge + b.vectors * vector);
    }
    if (scheme_.dots) {
      const auto block = [&](double repeats) {
        const double loads = load * (repeats + (rows > 1 ? rows : repeats));
        const double step =
            std::max({rows * repeats / 2, loads / 2, rows * repeats > 1 ? 4.0 : 2.0});
        return 6 + b.depth * (b.vectors * step + 2.3 + repeats) + rows * (4 + 2 * repeats);
      };
      return row_blocks *
             (b.repeats / kDotRepeats * block(kDotRepeats) + b.repeats % kDotRepeats * block(1));
    }
    if (scheme_.streams) {
      const double vector = (1 + scheme_.pairs) * load / 2 * b.depth;
      const double sweep = 12 + 3 * rows + b.vectors * rows * (1.5 + straddling);
      return b.repeats * (b.vectors * vector + ceil_div(b.depth, kSweptTerms) * sweep);
    }
    const double blocks = ceil_div(b.vectors, b.block_vectors), vectors = b.vectors / blocks;
    const bool spills = row_blocks > 1 && b.depth * b.lanes * size_ > kL1Bytes * 0.75;
    const double loads =
        5 + vectors * (load + 1.7 * spills) + (scheme_.pairs ? vectors * load : rows);
    // The additions of short sums overlap those of the next block.
    const double step = std::max({rows * vectors / 2, loads / 2, b.depth > 16 ? 4.0 : 2.0});
    const bool adds = loop_count_ && nest_.modes[loops_[0].mode].summed;
    const double block =
        3.7 + b.depth * step + rows * (1.3 + vectors * (1.5 + straddling) * (1 + adds));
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
  double reading(const Extents& tile, int tensor, double tiles, double evicted) const {
    const double size = size_of(nest_.dtypes[tensor]);
    double run = size, runs = 1;
    int64_t pitches = 4096;  // a way of L1
    int cut = -1;            // the mode along which a later tile continues the runs
    for (int mode : nest_.orders[tensor]) {
      const double step = magnitude(stride(mode, tensor)) * size;
      if (runs == 1 && cut < 0 && step < run + kLine) {
        run += step * (tile[mode] - 1);
        if (tile[mode] < nest_.modes[mode].extent) cut = mode;
      } else {
        runs *= tile[mode];
        if (tile[mode] > 1) pitches |= int64_t(step);
      }
    }
    // Runs that are a large power of two apart have only a few of the sets.
    const double apart = pitches & -pitches;
    const double clashing = run < apart ? std::clamp(runs * apart / kClashBytes - 1, 0.0, 1.0) : 0;
    const double near = tiles / stay(tensor) * runs * (run / kLine + kNearRunLines) *
                        (kNearLineCycles + kClashCycles * clashing);

    // A loop that the tensor lacks reads it again, from afar if the loops within have covered much.
    double far_tiles = 1, covered = runs * std::max(run, kLine);
    double stream = run;
    for (int i = 0; i < loop_count_; ++i) {
      const auto [mode, trips] = loops_[i];
      if (mode == cut && covered == runs * run && runs <= kMostStreams) stream *= trips;
      if (stride(mode, tensor) || covered > kNearBytes) far_tiles *= trips;
      if (stride(mode, tensor)) covered *= trips;
    }
    const double start = nest_.bytes[tensor] < kResidentBytes ? 0 : kRunBytes;
    const double far = far_tiles * runs * (run + start) / kLine * far_line_;
    // The processor's own prefetcher gains speed along a stream.
    double slowness = 1 + kShortStream / (1 + stream / kStreamBytes);
    if (nest_.bytes[tensor] >= kResidentBytes) slowness += crowding(runs);
    // Along a long run, the processor brings what was evicted back in time.
    const double again = 1 + kEvicted * evicted / (1 + run / kAheadBytes);
    return again * (near + far * slowness * (tensor == nest_.e() ? kWritten : 1));
  }

  // The same with no requests, when all depends on how far a run goes in the order of the loops.
  double streaming(const Extents& tile, int tensor, double tiles) const {
    double bytes = size_, run = size_;
    for (int mode : nest_.orders[tensor]) bytes *= tile[mode];
    for (int mode : scheme_.lanes) run *= tile[mode];
    for (int mode = 0; scheme_.runs && mode < std::ssize(tile); ++mode) {
      if (scheme_.roles[mode] == Role::lanes || tile[mode] == 1) continue;
      if (stride(mode, tensor) * size_ != run) break;
      run *= tile[mode];
    }
    double far_tiles = 1, covered = bytes;
    for (int i = 0; i < loop_count_; ++i) {
      const auto [mode, trips] = loops_[i];
      if (stride(mode, tensor) || covered > kNearBytes) far_tiles *= trips;
      if (stride(mode, tensor)) covered *= trips;
    }
    const double start = nest_.bytes[tensor] < kResidentBytes ? 0 : kStreamStartBytes;
    const double far = far_tiles * far_line_ * (tensor == nest_.e() ? kWritten : 1);
    const double lines = bytes / kLine * (kStreamed + start / run);
    return lines * (tiles / stay(tensor) * kNearLineCycles + far);
  }

  int64_t stride(int mode, int tensor) const { return nest_.modes[mode].strides[tensor]; }

  const Nest& nest_;
  const Routines& routines_;
  const Scheme& scheme_;
  const int size_;
  const double far_line_;
  struct {
    int mode;
    double trips;
  } loops_[kMostModes];  // over the tiles, the innermost first
  int loop_count_ = 0;
};

}  // namespace ckreg::cpu::direct
