// The CPU's complex core. A complex element is worth four multiplications, which pays for moving
// each through a table of offsets. So any strides and any number of modes run at one speed, and
// there is nothing to plan.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "ckreg/complex.h"
#include "ckreg/cpu/complex_routines.h"
#include "ckreg/cpu/team.h"
#include "cpu_host.h"

namespace ckreg::cpu::complex {
namespace {

constexpr int64_t kRowBytes = 2048;  // of a block of B, and of the sums
constexpr int64_t kPitch = kRowBytes + kCacheLine;
constexpr int64_t kMostRows = 192, kMostDepth = 128, kMostOffsets = 256;
constexpr int64_t kLeastSide = 24;  // of a block that is made smaller so that threads share it
constexpr double kWorkPerTask = 1 << 17;  // in multiply-adds. Less does not repay waking a thread
constexpr double kMoveWork = 12;          // moving an element, in the same unit
constexpr int kTasksPerWorker = 16;
static_assert(kMostRows * kPitch <= kMaxBlockBytes && kMostDepth * kRowBytes <= kMaxBlockBytes);

// An axis in blocks whose elements all lie alike about their start: whole modes, and a piece of the
// next.
class Blocks {
 public:
  Blocks(const Modes& modes, int64_t most, int64_t granule = 1) {
    int mode = 0;
    for (; mode < modes.rank - 1 && inner_ * modes.extent[mode] <= most; ++mode)
      inner_ *= modes.extent[mode];
    extent_ = modes.extent[mode];
    if (!inner_ || !extent_) return;
    const int64_t widest = greater<int64_t>(most / inner_, 1);
    piece_ = ceil_div(extent_, ceil_div(extent_, widest));
    if (inner_ == 1) piece_ = std::min({round_up(piece_, granule), widest, extent_});
    count = pieces_ = ceil_div(extent_, piece_);
    while (++mode < modes.rank) count *= modes.extent[mode];
  }

  Range operator[](int64_t block) const {
    const int64_t first = take_coordinate(block, pieces_) * piece_;
    const int64_t begin = (block * extent_ + first) * inner_;
    return {begin, begin + lesser(piece_, extent_ - first) * inner_};
  }

  int64_t length() const { return count ? piece_ * inner_ : 0; }

  int64_t count = 0;

 private:
  int64_t inner_ = 1, extent_, piece_ = 1, pieces_ = 1;
};

// Where one tensor has the elements of a block, from the block's start.
struct Offsets {
  int64_t at[kMostOffsets];
  bool dense;

  void fill(const Modes& modes, int64_t length) {
    at[0] = 0;
    dense = true;
    for (int64_t mode = 0, filled = 1; filled < length; ++mode) {
      const int64_t end = lesser(filled * modes.extent[mode], length);
      for (int64_t i = filled; i < end; ++i) at[i] = at[i - filled] + modes.stride[mode];
      dense &= end == filled || modes.stride[mode] == filled;
      filled = end;
    }
  }

  int64_t step() const { return magnitude(at[1]); }
};

// A group, cut up. Without reuse the batch takes the place of the columns.
struct Cut {
  int64_t group;
  Axis across;
  int64_t batches;
  Blocks rows, columns, depth;
  int64_t first_unit = 0;

  int64_t units() const { return batches * rows.count * columns.count; }
};

// Moves `lines` of `count` elements between a tensor and a packed buffer, along whichever of the
// two is nearer in the tensor's memory.
template <bool kStores, class Element>
void move(Element* tensor, const int64_t* line_at, int64_t lines, bool lines_nearer,
          const int64_t* at, int64_t count, bool dense, Element* buffer, int64_t pitch) {
  const auto one = [](Element& in_tensor, Element& in_buffer) {
    std::memcpy(kStores ? &in_tensor : &in_buffer, kStores ? &in_buffer : &in_tensor,
                sizeof(Element));
  };
  if (lines_nearer) {
    for (int64_t i = 0; i < count; ++i) {
      Element* const start = tensor + at[i];
#pragma GCC unroll 4
      for (int64_t line = 0; line < lines; ++line)
        one(start[line_at[line]], buffer[line * pitch + i]);
    }
    return;
  }
  constexpr int64_t kPiece = 32 / sizeof(Element);
  for (int64_t line = 0; line < lines; ++line, buffer += pitch) {
    Element* const start = tensor + line_at[line];
    int64_t i = 0;
    for (Element* const run = start + at[0]; dense && i + kPiece <= count; i += kPiece)
      std::memcpy(kStores ? run + i : buffer + i, kStores ? buffer + i : run + i, 32);
#pragma GCC unroll 4
    for (; i < count; ++i) one(start[at[i]], buffer[i]);
  }
}

// One thread's way through units of work. A is of `Left`.
template <class T, class Left>
class Worker {
  using Element = Complex<T>;

 public:
  Worker(const Problem& problem, const Routines& routines, const Scratch& scratch, const Cut& cut)
      : problem_(problem),
        group_(problem.group(cut.group)),
        routines_(routines),
        scratch_(scratch),
        cut_(cut),
        tables_(*static_cast<Tables*>(scratch.member)) {
    for (int tensor = 0; tensor <= problem.e(); ++tensor) {
      tables_.rows[tensor].fill(group_.modes(tensor, kM), cut.rows.length());
      tables_.columns[tensor].fill(group_.modes(tensor, cut.across), cut.columns.length());
      if (tensor <= kB) tables_.depth[tensor].fill(group_.modes(tensor, kK), cut.depth.length());
    }
  }

  void run(int64_t unit) {
    const Range rows = cut_.rows[take_coordinate(unit, cut_.rows.count)];
    const Range columns = cut_.columns[take_coordinate(unit, cut_.columns.count)];
    for (int tensor = 0; tensor <= problem_.e(); ++tensor) {
      starts_[tensor] = group_.modes(tensor, kBatch).offset(unit) +
                        group_.modes(tensor, kM).offset(rows.begin) +
                        group_.modes(tensor, cut_.across).offset(columns.begin);
    }
    if (cut_.across == kBatch)
      sum_each(columns.size());
    else
      multiply(rows.size(), columns.size());
  }

 private:
  static constexpr int kTensors = kMostComplexDs + 3;
  struct Tables {
    Offsets rows[kTensors], columns[kTensors], depth[2];
    Left strip[kStripRows * kMostDepth];
  };
  static_assert(sizeof(Tables) <= kMaxBlockBytes);

  template <class Type>
  Type* start(int tensor, int64_t k = 0) const {
    const int64_t along_k = k ? group_.modes(tensor, kK).offset(k) : 0;
    return reinterpret_cast<Type*>(group_.base(tensor)) + starts_[tensor] + along_k;
  }

  // The sums of a strip stay in the first lines of the buffer unless they wait for more of K.
  void multiply(int64_t rows, int64_t columns) {
    const Offsets &a_rows = tables_.rows[kA], &b_columns = tables_.columns[kB];
    const Offsets &a_depth = tables_.depth[kA], &b_depth = tables_.depth[kB];
    const int64_t width = routines_.panel_bytes / sizeof(Element);
    const int64_t height = ceil_div(rows, ceil_div(rows, kStripRows));
    Element* const packed = static_cast<Element*>(scratch_.packed);
    for (int64_t block = 0; block < greater<int64_t>(cut_.depth.count, 1); ++block) {
      const Range k = cut_.depth.count ? cut_.depth[block] : Range{0, 0};
      const int64_t depth = k.size();
      Element* const b = start<Element>(kB, k.begin);
      const bool along_k = depth > 1 && (columns == 1 || b_depth.step() < b_columns.step());
      for (int64_t column = 0; column < columns; column += width) {
        Element* const panel = packed + column * depth;
        const int64_t count = lesser(width, columns - column);
        if (count < width) std::memset(panel, 0, width * depth * sizeof(Element));
        move<false>(b, b_depth.at, depth, along_k, b_columns.at + column, count, b_columns.dense,
                    panel, width);
      }

      Left* const a = start<Left>(kA, k.begin);
      for (int64_t row = 0; row < rows; row += height) {
        const int64_t count = lesser(height, rows - row);
        move<false>(a, a_depth.at, depth, true, a_rows.at + row, count, false, tables_.strip,
                    count);
        char* const sums =
            static_cast<char*>(scratch_.sums) + (cut_.depth.count > 1) * row * kPitch;
        for (int64_t column = 0; column < columns; column += width) {
          routines_.multiply[count - 1](tables_.strip, packed + column * depth, depth,
                                        sums + column * sizeof(Element), kPitch, block > 0);
        }
        if (block + 1 >= cut_.depth.count)
          finish(reinterpret_cast<Element*>(sums), row, count, columns);
      }
    }
  }

  void sum_each(int64_t count) {
    typedef T Pair __attribute__((vector_size(sizeof(Element))));
    Pair* const sums = static_cast<Pair*>(scratch_.sums);
    std::memset(sums, 0, count * sizeof(Pair));
    const int64_t *a_depth = tables_.depth[kA].at, *b_depth = tables_.depth[kB].at;
    for (int64_t block = 0; block < cut_.depth.count; ++block) {
      const Range k = cut_.depth[block];
      const Left* const a = start<Left>(kA, k.begin);
      const Element* const b = start<Element>(kB, k.begin);
      for (int64_t i = 0; i < count; ++i) {
        const Left* const x = a + tables_.columns[kA].at[i];
        const Element* const y = b + tables_.columns[kB].at[i];
        Pair by_real = {}, by_imaginary = {}, term;
        for (int64_t j = 0; j < k.size(); ++j) {
          std::memcpy(&term, y + b_depth[j], sizeof term);
          if constexpr (std::is_same_v<Left, T>) {
            by_real += x[a_depth[j]] * term;
          } else {
            by_real += x[a_depth[j]].re * term;
            by_imaginary += x[a_depth[j]].im * term;
          }
        }
        sums[i] += by_real + Pair{-by_imaginary[1], by_imaginary[0]};
      }
    }
    finish(static_cast<Element*>(scratch_.sums), 0, 1, count);
  }

  // An element of every D is read before that of E is written, so E may be one of them.
  void finish(Element* sums, int64_t first_row, int64_t rows, int64_t columns) const {
    constexpr int64_t kLine = kPitch / sizeof(Element);
    for (int64_t row = 0; problem_.step_count() && row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        Element& x = sums[row * kLine + column];
        x = apply_epilogue(problem_, x, [&](int d) {
          const int64_t offset =
              tables_.rows[d].at[first_row + row] + tables_.columns[d].at[column];
          return group_.base(d) + (starts_[d] + offset) * size_of(problem_.dtype(d));
        });
      }
    }
    const Offsets &down = tables_.rows[problem_.e()], &across = tables_.columns[problem_.e()];
    const bool by_columns = rows > 1 && (columns == 1 || down.step() < across.step());
    move<true>(start<Element>(problem_.e()), down.at + first_row, rows, by_columns, across.at,
               columns, across.dense, sums, kLine);
  }

  const Problem& problem_;
  const Group group_;
  const Routines& routines_;
  const Scratch& scratch_;
  const Cut& cut_;
  Tables& tables_;
  int64_t starts_[kTensors];  // of the unit, in elements
};

template <class T, class Left>
class ComplexKernel final : public Kernel {
 public:
  ComplexKernel(const Problem& problem, const Routines& routines)
      : problem_(problem), routines_(routines) {
    for (int64_t index = 0; index < problem.header->groups; ++index) {
      const Group group = problem.group(index);
      const double m = group.extent(kM), n = group.extent(kN), k = group.extent(kK);
      work_ += group.extent(kBatch) * (m * n * k + kMoveWork * (m * n + m * k + k * n));
    }
  }

  // Only K's blocks bear on the result's bits, and they do not depend on the number of threads.
  void launch(const Buffers& buffers) const override {
    const Problem problem = problem_.at(buffers.addresses);
    const double most_tasks = work_ / kWorkPerTask;
    const int workers = most_tasks >= 2 ? int(lesser<double>(team_size(), most_tasks)) : 1;
    std::vector<Cut> cuts;
    int64_t units = 0;
    for (int64_t group = 0; group < problem.header->groups; ++group) {
      Cut own = cut(problem.group(group), group, workers);
      if (!own.units()) continue;
      own.first_unit = std::exchange(units, units + own.units());
      cuts.push_back(own);
    }
    const Scratch* const scratch = team_scratch(workers);
    const int64_t tasks = lesser<int64_t>(units, workers > 1 ? workers * kTasksPerWorker : 1);
    if (!tasks) return;
    run_tasks(tasks, int(lesser<int64_t>(workers, tasks)), [&](int64_t task, int thread) {
      int64_t unit = units / tasks * task + lesser(task, units % tasks);
      const int64_t end = unit + units / tasks + (task < units % tasks);
      auto own = std::ranges::upper_bound(cuts, unit, {}, &Cut::first_unit) - 1;
      for (; unit < end; ++own) {
        Worker<T, Left> worker(problem, routines_, scratch[thread], *own);
        for (; unit < lesser(end, own->first_unit + own->units()); ++unit)
          worker.run(unit - own->first_unit);
      }
    });
  }

 private:
  Cut cut(const Group& group, int64_t index, int workers) const {
    const Axis across = has_no_reuse(group) ? kBatch : kN;
    const int64_t batches = across == kN ? group.extent(kBatch) : 1;
    const int64_t width = routines_.panel_bytes / sizeof(Complex<T>);
    const int64_t wanted = workers > 1 ? ceil_div(2 * workers, problem_.header->groups) : 1;
    for (int64_t rows = kMostRows, columns = kRowBytes / sizeof(Complex<T>);;) {
      const Cut cut{index,
                    across,
                    batches,
                    {group.modes(kA, kM), rows, kStripRows},
                    {group.modes(kB, across), columns, width},
                    {group.modes(kA, kK), kMostDepth}};
      rows = cut.rows.length(), columns = cut.columns.length();
      if (!cut.units() || cut.units() >= wanted || greater(rows, columns) < 2 * kLeastSide)
        return cut;
      int64_t& longer = rows > columns ? rows : columns;
      longer = ceil_div(longer, 2);
    }
  }

  const Problem problem_;
  const Routines& routines_;
  double work_ = 0;
};

template <class T>
Kernel* make_typed(const Problem& problem, const Routines& routines) {
  if (is_complex(problem.dtype(kA))) return new ComplexKernel<T, Complex<T>>(problem, routines);
  return new ComplexKernel<T, T>(problem, routines);
}

}  // namespace

Kernel* make_kernel(const Problem& problem, const Routines& routines) {
  validate_for_complex_cores(problem);
  return problem.dtype(kB) == DType::c128 ? make_typed<double>(problem, routines)
                                          : make_typed<float>(problem, routines);
}

}  // namespace ckreg::cpu::complex
