// The direct core's kernel: tables for each shape of tile, and the walk over the tiles.
#include <algorithm>
#include <atomic>
#include <bit>

#include "ckreg/cpu/team.h"
#include "ckreg/validate.h"
#include "cpu_direct_shape.h"
#include "native/src/cpu_host.h"

namespace ckreg::cpu::direct {
namespace {

constexpr double kCyclesPerTask = 24'000;  // less does not repay waking a thread
constexpr int64_t kLongestChain = 64;  // of tiles added to the same sums, which bounds their error
constexpr int kTasksPerWorker = 16;
constexpr int64_t kTasksWanted = 64;       // which a long sum is split to give
constexpr double kCyclesPerSplitByte = 8;  // of sums: the work that hides the cost of adding them
// It leaves room for a last vector. And each buffer starts earlier in its page than the one that it
// is filled from, or loads would seem to depend on the stores just before them.
constexpr int64_t kBufferPitch = kBufferBytes + 4096 - 13 * kCacheLine;
static_assert(5 * kBufferPitch <= kMaxBlockBytes);

// A loop over tiles.
struct TileLoop {
  int64_t trips;
  std::vector<int64_t> strides;  // of each tensor, in bytes
  int shape_bit;                 // zero unless its last tile is shorter
};

class DirectKernel final : public Kernel {
 public:
  DirectKernel(const Problem& problem, const Routines& routines)
      : problem_(problem),
        routines_(routines),
        nest_(problem, routines.own),
        tiling_(choose_tiling(nest_, routines)) {
    std::vector<Extents> tiles{tiling_.tile};
    for (bool summed : {true, false}) {
      for (size_t i = 0; i < nest_.modes.size(); ++i) {
        const Mode& mode = nest_.modes[i];
        const int64_t length = tiling_.tile[i], rest = mode.extent % length;
        if (mode.summed != summed || length == mode.extent) continue;
        TileLoop& loop = loops_.emplace_back(
            TileLoop{ceil_div(mode.extent, length), mode.strides, rest ? int(tiles.size()) : 0});
        for (int tensor = 0; tensor <= nest_.e(); ++tensor)
          loop.strides[tensor] *= length * size_of(nest_.dtypes[tensor]);
        for (int shape = 0; shape < loop.shape_bit; ++shape)
          tiles.emplace_back(Extents(tiles[shape]))[i] = rest;
        for (int side : {kA, kB})
          if (std::ranges::count(tiling_.scheme.layouts[side], i))
            shape_bits_[side] |= loop.shape_bit;
        (summed ? depth_tiles_ : result_tiles_) *= loop.trips;
      }
    }

    sums_bytes_ = size_of(routines.own);
    for (int mode : tiling_.scheme.layouts[kSums]) sums_bytes_ *= tiling_.tile[mode];
    sums_bytes_ = round_up(sums_bytes_, kCacheLine);
    const double least = std::max(kCyclesPerTask, kCyclesPerSplitByte * sums_bytes_);
    const int64_t most_splits = std::clamp<int64_t>(kTasksWanted / result_tiles_, 1, depth_tiles_);
    // A power of two is shared evenly by the usual counts of threads.
    splits_ = std::bit_floor<uint64_t>(
        std::clamp<double>(tiling_.cycles / result_tiles_ / least, 1, most_splits));
    // A sweep adds each term straight to the sums.
    if (tiling_.scheme.sweeps())
      chain_ = kMostAdditions / Blocking(nest_, routines, tiling_.scheme, tiling_.tile).depth;
    if (splits_ > 1 || depth_tiles_ > chain_) tiling_.scheme.in_place[kSums] = false;

    shapes_.reserve(tiles.size());
    for (const Extents& tile : tiles) shapes_.emplace_back(nest_, routines, tiling_.scheme, tile);
  }

  void launch(const Buffers& buffers) const override {
    if (nest_.is_empty) return;
    const int64_t most_tasks =
        std::clamp<double>(tiling_.cycles / kCyclesPerTask, 1, result_tiles_ * splits_);
    const int workers = most_tasks > 1 ? std::min<int64_t>(team_size(), most_tasks) : 1;
    const Scratch* const scratch = team_scratch(workers);
    if (splits_ == 1) {
      const int64_t tasks =
          workers > 1 ? std::min<int64_t>(most_tasks, workers * kTasksPerWorker) : 1;
      return run_tasks(tasks, workers, [&](int64_t task, int worker) {
        const int64_t begin = share(result_tiles_, task, tasks),
                      end = share(result_tiles_, task + 1, tasks);
        Walk walk(*this, buffers.addresses, scratch[worker], begin * depth_tiles_);
        for (int64_t tile = begin; tile < end; ++tile, walk.advance()) {
          walk.sum(depth_tiles_, walk.sums());
          walk.finish(walk.sums());
        }
      });
    }

    // Whichever worker ends a tile's last split adds them all, in order.
    const Memory partial = allocate(result_tiles_ * splits_ * sums_bytes_, kCacheLine);
    std::atomic<int64_t> ended[kTasksWanted] = {};
    run_tasks(result_tiles_ * splits_, workers, [&](int64_t task, int worker) {
      const int64_t tile = task / splits_, split = task % splits_;
      const int64_t begin = share(depth_tiles_, split, splits_);
      char* const sums = partial.get() + tile * splits_ * sums_bytes_;
      Walk walk(*this, buffers.addresses, scratch[worker], tile * depth_tiles_ + begin);
      walk.sum(share(depth_tiles_, split + 1, splits_) - begin, sums + split * sums_bytes_);
      if (ended[tile].fetch_add(1, std::memory_order_acq_rel) + 1 < splits_) return;
      for (int64_t i = 1; i < splits_; ++i) walk.add(sums, sums + i * sums_bytes_);
      walk.finish(sums);
    });
  }

 private:
  // Where part `index` of `parts` begins.
  static int64_t share(int64_t count, int64_t index, int64_t parts) {
    return count / parts * index + std::min(index, count % parts);
  }

  // One worker's way through consecutive tiles.
  class Walk {
   public:
    Walk(const DirectKernel& kernel, const uint64_t* addresses, const Scratch& scratch,
         int64_t tile)
        : k_(kernel), addresses_(addresses), buffers_(static_cast<char*>(scratch.packed)) {
      for (size_t i = 0; i < k_.loops_.size(); ++i)
        index_[i] = take_coordinate(tile, k_.loops_[i].trips);
      find_shape();
    }

    const Shape& shape() const { return k_.shapes_[shape_]; }
    char* sums() const { return buffer(kSums); }

    void advance() {
      for (size_t i = 0; i < k_.loops_.size() && ++index_[i] == k_.loops_[i].trips; ++i)
        index_[i] = 0;
      find_shape();
    }

    // Adds up the products of `count` tiles, in E if that is used in place. It stays on the last.
    void sum(int64_t count, char* sums) {
      const bool in_place = k_.tiling_.scheme.in_place[kSums];
      add_chain(count, in_place ? cursor(k_.nest_.e()) : Cursor{sums, 0});
      while ((count -= k_.chain_) > 0) {
        advance();
        add_chain(count, {buffer(kTerm), 0});
        add(sums, buffer(kTerm));
      }
    }

    void add(char* sums, const char* term) const {
      k_.routines_.apply({Op::add, 1, 1}, sums, shape().sums, term);
    }

    // A tile of every D is read before that of E is written, so E may be one of them.
    void finish(char* sums) const {
      if (k_.tiling_.scheme.in_place[kSums]) return;
      int tensor = k_.problem_.first_d();
      for (int i = 0; i < k_.problem_.step_count(); ++i) {
        const Step& step = k_.problem_.epilogue()[i];
        if (step.reads_tensor()) move(tensor++, buffer(kTerm));
        k_.routines_.apply(step, sums, shape().sums, buffer(kTerm));
      }
      move(k_.nest_.e(), sums);
    }

   private:
    enum { kTerm = kSums + 1, kSpare };  // more buffers. A term is a D, or part of a long sum

    char* buffer(int which) const { return buffers_ + which * kBufferPitch; }

    void add_chain(int64_t count, Cursor sums) {
      const Scheme& scheme = k_.tiling_.scheme;
      for (int64_t i = 0; i < std::min(count, k_.chain_); ++i) {
        if (i) advance();
        const Cursor x = operand(scheme.x), y = operand(scheme.y);
        for (const Patch& patch : shape().patches) patch.routine(patch, x, y, sums, i > 0);
      }
    }

    void find_shape() {
      shape_ = 0;
      for (size_t i = 0; i < k_.loops_.size(); ++i)
        if (index_[i] == k_.loops_[i].trips - 1) shape_ |= k_.loops_[i].shape_bit;
    }

    Cursor cursor(int tensor) const {
      if (tensor <= kB && k_.nest_.constants[tensor] != Nest::Constant::none)
        return {k_.constant(tensor), 0};
      int64_t offset = 0, ahead = 0;
      for (size_t i = 0; i < k_.loops_.size(); ++i) {
        const int64_t stride = k_.loops_[i].strides[tensor];
        // The first loop that moves the tensor and has not ended. Those before it start again.
        if (!ahead && index_[i] + 1 < k_.loops_[i].trips) ahead = stride - offset;
        offset += index_[i] * stride;
      }
      return {reinterpret_cast<char*>(addresses_[tensor]) + k_.nest_.origins[tensor] + offset,
              k_.nest_.prefetches && !k_.tiling_.scheme.is_streamed(tensor) ? ahead : 0};
    }

    void move(int tensor, char* to) const {
      shape().moves[tensor]->run(cursor(tensor), to, buffer(kSpare));
    }

    Cursor operand(int side) {
      const Cursor memory = cursor(side);
      if (k_.tiling_.scheme.in_place[side]) return memory;
      const std::pair wanted{memory.at, shape_ & k_.shape_bits_[side]};
      if (held_[side] != wanted) shape().moves[side]->run(memory, buffer(side), buffer(kSpare));
      held_[side] = wanted;
      return {buffer(side), 0};
    }

    const DirectKernel& k_;
    const uint64_t* const addresses_;
    char* const buffers_;
    int64_t index_[kMostModes];
    int shape_;
    std::pair<char*, int> held_[2] = {};  // what the operands' buffers hold
  };

  char* constant(int side) const {
    static double doubles[] = {0, 1};
    static float floats[] = {0, 1};
    const bool one = nest_.constants[side] == Nest::Constant::one;
    return routines_.own == DType::f64 ? reinterpret_cast<char*>(doubles + one)
                                       : reinterpret_cast<char*>(floats + one);
  }

  const Problem problem_;
  const Routines& routines_;
  const Nest nest_;
  Tiling tiling_;
  std::vector<TileLoop> loops_;  // the innermost first
  std::vector<Shape> shapes_;    // by the bits of the loops that are at a shorter tile
  int shape_bits_[2] = {};       // those that bear on each operand's buffer
  int64_t depth_tiles_ = 1, result_tiles_ = 1, chain_ = kLongestChain, splits_, sums_bytes_;
};

}  // namespace

Kernel* make_kernel(const Problem& problem, const Routines& routines) {
  validate_for_cores(problem);
  const Header& header = *problem.header;
  require(is_floating(problem.dtype(0)), "the direct core takes no A of dtype code ",
          problem.dtype(0));
  if (header.groups != 1 || problem.first_d() != 2 || header.k_batch != 1 ||
      header.gate != Gate::none)
    throw std::invalid_argument(
        "the direct core takes one product, with no gate and a k_batch of 1");
  return new DirectKernel(problem, routines);
}

}  // namespace ckreg::cpu::direct
