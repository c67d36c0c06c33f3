// The CPU's complex core. A complex element is worth four multiplications, which pays for moving
// each through a table of offsets. So any strides and any number of modes run at one speed, and
// there is nothing to plan.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "ckreg/complex.h"
#include "ckreg/cpu/complex_routines.h"
#include "ckreg/cpu/team.h"
#include "cpu_blocks.h"
#include "cpu_host.h"

namespace ckreg::cpu::complex {
namespace {

constexpr int64_t kRowBytes = 2048;  // of a block of B, and of the sums
constexpr int64_t kPitch = kRowBytes + kCacheLine;
constexpr int64_t kMostRows = 192, kMostDepth = 128;
constexpr int64_t kMostResults = 512;  // of a block without reuse
constexpr int64_t kStreams = 8;        // terms of its sums that are read side by side
constexpr int64_t kUnitsWanted = 8, kLeastSplitDepth = 1024;  // for which a long sum is split
constexpr int64_t kLeastSide = 24;  // of a block that is made smaller so that threads share it
constexpr double kWorkPerTask = 1 << 17;  // in multiply-adds. Less does not repay waking a thread
constexpr double kMoveWork = 12;          // moving an element, in the same unit
constexpr int kTasksPerWorker = 16;
static_assert(kMostRows * kPitch <= kMaxBlockBytes && kMostDepth * kRowBytes <= kMaxBlockBytes);

// A group, cut up. Without reuse the batch takes the place of the columns.
struct Cut {
  int64_t group;
  Axis across;
  int64_t batches;
  Blocks rows, columns, depth;
  int64_t first_unit = 0;

  int64_t units() const { return batches * rows.count * columns.count; }
  int64_t sums_bytes() const { return across == kN ? rows.length() * kPitch : kMostResults * 16; }
};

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
    go_to(unit);
    if (cut_.across == kN)
      return multiply({0, cut_.depth.count}, static_cast<char*>(scratch_.sums), true);
    const int e = problem_.e();
    const bool in_place = tables_.columns[e].dense && !problem_.step_count();
    Element* const sums = in_place ? start<Element>(e) : static_cast<Element*>(scratch_.sums);
    sum_each({0, cut_.depth.count}, sums);
    if (!in_place) finish(sums, 0, 1);
  }

  // One of the unit's `splits` of K. Whichever worker ends the last adds them all, in order.
  void run(int64_t unit, int64_t split, int64_t splits, char* sums, std::atomic<int64_t>& ended) {
    go_to(unit);
    const int64_t bytes = cut_.sums_bytes(), blocks = cut_.depth.count;
    const Range own{blocks * split / splits, blocks * (split + 1) / splits};
    if (cut_.across == kN)
      multiply(own, sums + split * bytes, false);
    else
      sum_each(own, reinterpret_cast<Element*>(sums + split * bytes));
    if (ended.fetch_add(1, std::memory_order_acq_rel) + 1 < splits) return;
    for (int64_t row = 0; row < rows_; ++row) {
      T* const total = reinterpret_cast<T*>(sums + row * kPitch);
      for (int64_t other = 1; other < splits; ++other)
        for (int64_t i = 0; i < 2 * columns_; ++i)
          total[i] += total[other * (bytes / sizeof(T)) + i];
    }
    finish(reinterpret_cast<Element*>(sums), 0, rows_);
  }

 private:
  static constexpr int kTensors = kMostComplexDs + 3;
  struct Tables {
    Offsets rows[kTensors], columns[kTensors], depth[2];
    Left strip[kStripRows * kMostDepth];
  };
  static_assert(sizeof(Tables) <= kMaxBlockBytes);

  void go_to(int64_t unit) {
    const Range rows = cut_.rows[take_coordinate(unit, cut_.rows.count)];
    const Range columns = cut_.columns[take_coordinate(unit, cut_.columns.count)];
    rows_ = rows.size(), columns_ = columns.size();
    for (int tensor = 0; tensor <= problem_.e(); ++tensor) {
      starts_[tensor] = group_.modes(tensor, cut_.across).offset(columns.begin);
      if (cut_.across == kN)
        starts_[tensor] +=
            group_.modes(tensor, kBatch).offset(unit) + group_.modes(tensor, kM).offset(rows.begin);
    }
  }

  template <class Type>
  Type* start(int tensor, int64_t k = 0) const {
    static T one = 1;
    if (tensor == kA && problem_.header->family[0]) return reinterpret_cast<Type*>(&one);
    const int64_t along_k = k ? group_.modes(tensor, kK).offset(k) : 0;
    return reinterpret_cast<Type*>(group_.base(tensor)) + starts_[tensor] + along_k;
  }

  // An empty K is one empty block.
  Range depth_of(int64_t block) const { return cut_.depth.count ? cut_.depth[block] : Range{0, 0}; }

  // If it `finishes` in one block, every strip's sums take the same few lines.
  void multiply(Range blocks, char* all_sums, bool finishes) {
    const Offsets &a_rows = tables_.rows[kA], &b_columns = tables_.columns[kB];
    const Offsets &a_depth = tables_.depth[kA], &b_depth = tables_.depth[kB];
    const int64_t width = routines_.panel_bytes / sizeof(Element);
    const int64_t height = ceil_div(rows_, ceil_div(rows_, kStripRows));
    const int64_t row_pitch = finishes && blocks.size() <= 1 ? 0 : kPitch;
    Element* const packed = static_cast<Element*>(scratch_.packed);
    for (int64_t block = blocks.begin; block < greater<int64_t>(blocks.end, 1); ++block) {
      const Range k = depth_of(block);
      const int64_t depth = k.size();
      Element* const b = start<Element>(kB, k.begin);
      const bool along_k = depth > 1 && (columns_ == 1 || b_depth.step() < b_columns.step());
      for (int64_t column = 0; column < columns_; column += width) {
        Element* const panel = packed + column * depth;
        const int64_t count = lesser(width, columns_ - column);
        if (count < width) std::memset(panel, 0, width * depth * sizeof(Element));
        move<false>(b, b_depth.at, depth, along_k, b_columns.at + column, count, b_columns.dense,
                    panel, width);
      }

      Left* const a = start<Left>(kA, k.begin);
      const int64_t panels = ceil_div(columns_, width);
      const Range later = block + 1 < blocks.end ? depth_of(block + 1) : Range{0, 0};
      const Element* const later_b = start<Element>(kB, later.begin);
      const int64_t k_share = ceil_div(depth, panels),
                    b_share = ceil_div(later.size(), ceil_div(rows_, height));
      for (int64_t row = 0; row < rows_; row += height) {
        const int64_t count = lesser(height, rows_ - row);
        static constexpr int64_t kPackedRows[kStripRows] = {0, 1, 2, 3, 4, 5};
        const Strip strip =
            a_depth.dense ? Strip{a, a_rows.at + row, 1} : Strip{tables_.strip, kPackedRows, count};
        if (!a_depth.dense)
          move<false>(a, a_depth.at, depth, true, a_rows.at + row, count, false, tables_.strip,
                      count);
        const int64_t b_first = row / height * b_share;
        char* const sums = all_sums + row * row_pitch;
        for (int64_t panel = 0; panel < panels; ++panel) {
          // The next strip of A, and the next block of B, arrive in pieces during this one.
          prefetch(a, a_rows, {row + count, lesser(row + count + height, rows_)}, a_depth,
                   {panel * k_share, lesser(depth, (panel + 1) * k_share)});
          prefetch(later_b, b_columns, {panel * width, lesser(columns_, (panel + 1) * width)},
                   b_depth, {b_first, lesser(later.size(), b_first + b_share)});
          routines_.multiply[count - 1](strip, packed + panel * width * depth, depth,
                                        sums + panel * routines_.panel_bytes, kPitch,
                                        block > blocks.begin);
        }
        if (finishes && block + 1 >= blocks.end)
          finish(reinterpret_cast<Element*>(sums), row, count);
      }
    }
  }

  // How lanes would take an axis of both operands, and about what that costs.
  struct Lanes {
    int64_t run;
    Access access[2];
    int cost = 0;

    Lanes(const Offsets* offsets, int64_t length, int64_t in_vector) : run(offsets->run) {
      const bool in_runs = run >= in_vector;
      for (int side : {kA, kB}) {
        const int64_t step = length > 1 ? offsets[side].at[1] : 0;
        access[side] = in_runs               ? step == 1 ? kDense
                                               : step    ? kGathered
                                                         : kRepeated
                       : offsets[side].dense ? kDense
                                             : kGathered;
        cost += access[side] == kGathered;
      }
      if (!in_runs) run = length;
      if (length < in_vector) cost = 3;
    }
  };

  void sum_each(Range blocks, Element* sums) const {
    const int64_t in_vector = routines_.vector_bytes / sizeof(Element);
    const Lanes results(tables_.columns, cut_.columns.length(), in_vector);
    const Lanes terms(tables_.depth, cut_.depth.length(), in_vector);
    const SumRoutine along_terms = routines_.terms[terms.access[kA]][terms.access[kB]];
    const int64_t *a_at = tables_.columns[kA].at, *b_at = tables_.columns[kB].at;
    const int64_t *a_depth = tables_.depth[kA].at, *b_depth = tables_.depth[kB].at;
    for (int64_t block = blocks.begin; block < greater<int64_t>(blocks.end, 1); ++block) {
      const Range k = depth_of(block);
      const void *a = start<Left>(kA, k.begin), *b = start<Element>(kB, k.begin);
      const bool add = block > blocks.begin;
      if (along_terms && terms.cost < results.cost) {
        along_terms(
            {{a, b}, {a_depth, b_depth}, {a_at, b_at}, k.size(), terms.run, columns_, sums, add});
        continue;
      }
      for (int64_t j = 0; j < greater<int64_t>(k.size(), 1); j += kStreams) {
        routines_.results[results.access[kA]][results.access[kB]]({{a, b},
                                                                   {a_at, b_at},
                                                                   {a_depth + j, b_depth + j},
                                                                   columns_,
                                                                   results.run,
                                                                   lesser(kStreams, k.size() - j),
                                                                   sums,
                                                                   add || j});
      }
    }
  }

  // An element of every D is read before that of E is written, so E may be one of them.
  void finish(Element* sums, int64_t first_row, int64_t rows) const {
    constexpr int64_t kLine = kPitch / sizeof(Element);
    for (int64_t row = 0; problem_.step_count() && row < rows; ++row) {
      for (int64_t column = 0; column < columns_; ++column) {
        Element& x = sums[row * kLine + column];
        x = apply_epilogue(problem_, x, [&](int d) {
          const int64_t offset =
              tables_.rows[d].at[first_row + row] + tables_.columns[d].at[column];
          return group_.base(d) + (starts_[d] + offset) * size_of(problem_.dtype(d));
        });
      }
    }
    const Offsets &down = tables_.rows[problem_.e()], &across = tables_.columns[problem_.e()];
    const bool by_columns = rows > 1 && (columns_ == 1 || down.step() < across.step());
    move<true>(start<Element>(problem_.e()), down.at + first_row, rows, by_columns, across.at,
               columns_, across.dense, sums, kLine);
  }

  const Problem& problem_;
  const Group group_;
  const Routines& routines_;
  const Scratch& scratch_;
  const Cut& cut_;
  Tables& tables_;
  int64_t rows_, columns_, starts_[kTensors];  // of the unit, in elements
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

  // The result's bits do not depend on the number of threads.
  void launch(const Buffers& buffers) const override {
    const Problem problem = problem_.at(buffers.addresses);
    const double most_tasks = work_ / kWorkPerTask;
    const int workers = most_tasks >= 2 ? int(lesser<double>(team_size(), most_tasks)) : 1;
    const Scratch* const scratch = team_scratch(workers);
    if (const int64_t splits = this->splits(); splits > 1) {
      const Cut whole = cut(problem.group(0), 0, 0);
      const int64_t tasks = whole.units() * splits, bytes = whole.sums_bytes();
      const Memory partial = allocate(tasks * bytes, kCacheLine);
      std::atomic<int64_t> ended[kUnitsWanted] = {};
      return run_tasks(tasks, int(lesser<int64_t>(workers, tasks)), [&](int64_t task, int thread) {
        const int64_t unit = task / splits;
        Worker<T, Left>(problem, routines_, scratch[thread], whole)
            .run(unit, task % splits, splits, partial.get() + unit * splits * bytes, ended[unit]);
      });
    }

    std::vector<Cut> cuts;
    int64_t units = 0;
    for (int64_t group = 0; group < problem.header->groups; ++group) {
      Cut own = cut(problem.group(group), group, workers);
      if (!own.units()) continue;
      own.first_unit = std::exchange(units, units + own.units());
      cuts.push_back(own);
    }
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
  int64_t splits() const {
    if (problem_.header->groups != 1 || work_ < 2 * kWorkPerTask) return 1;
    const Cut whole = cut(problem_.group(0), 0, 0);
    const int64_t most = lesser(problem_.group(0).extent(kK) / kLeastSplitDepth, whole.depth.count);
    return whole.units() ? lesser(most, kUnitsWanted / whole.units()) : 1;
  }

  // For no workers, in the largest blocks.
  Cut cut(const Group& group, int64_t index, int workers) const {
    const Axis across = has_no_reuse(group) ? kBatch : kN;
    const int64_t batches = across == kN ? group.extent(kBatch) : 1;
    const int64_t width = routines_.panel_bytes / sizeof(Complex<T>);
    // Only a tile's sums are the same however it is cut.
    if (across == kBatch && workers) workers = work_ < 2 * kWorkPerTask ? 1 : kUnitsWanted;
    const int64_t wanted = workers > 1 ? ceil_div(2 * workers, problem_.header->groups) : 1;
    const int64_t depth = across == kN ? kMostDepth : kMostOffsets;
    for (int64_t rows = kMostRows,
                 columns = across == kN ? kRowBytes / sizeof(Complex<T>) : kMostResults;
         ;) {
      const Cut cut{index,
                    across,
                    batches,
                    {group.modes(kA, kM), rows, kStripRows},
                    {group.modes(kB, across), columns, width},
                    {group.modes(kA, kK), depth}};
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
  if (!has_real_a(problem)) return new ComplexKernel<T, Complex<T>>(problem, routines);
  return new ComplexKernel<T, T>(problem, routines);
}

}  // namespace

Kernel* make_kernel(const Problem& problem, const Routines& routines) {
  validate_for_complex_cores(problem);
  return problem.dtype(kB) == DType::c128 ? make_typed<double>(problem, routines)
                                          : make_typed<float>(problem, routines);
}

}  // namespace ckreg::cpu::complex
