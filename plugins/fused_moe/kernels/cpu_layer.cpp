// The layer as one job of the team. The choices are sorted by expert, and taken in waves whose rows
// stay in the cache: gather the tokens, multiply up, multiply down, and add to the tokens' sums.
// So a token's terms are added in the order of their experts, however many threads there are.
#include "cpu_layer.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <numeric>
#include <span>
#include <vector>

#include "ckreg/cpu/stages.h"

namespace fused_moe {
namespace {

using namespace ckreg;
using cpu::Range;
using cpu::Slice;

constexpr int64_t kWaveBytes = 8 << 20;
constexpr int64_t kFewestWaveRows = 1024;  // which repay reading an expert's weights again
constexpr int64_t kTaskElements = 1 << 15;

int64_t pitch(const Layout& layout) { return layout.row * size_of(layout.type); }

template <class Byte>
Byte* at(Byte* base, const Layout& layout, int64_t row, int64_t column = 0) {
  return base + (row * layout.row + column * layout.column) * size_of(layout.type);
}

// The products' addresses point into it, so it must not move once they are set.
struct Buffers {
  const uint64_t* given;
  int64_t *experts, *choices;  // of each choice, and of each sorted row
  char *gathered, *wide, *hidden, *terms, *sums;
  uint64_t up[6], down[6];

  char* operator[](Slot slot) const { return reinterpret_cast<char*>(given[slot]); }
};

// Sorted rows, and a slice of them for each expert. The slices count from the wave's first row.
struct Wave {
  Range rows;
  std::vector<Slice> up, down;
};

class LayerKernel final : public Kernel {
 public:
  LayerKernel(const Problem& up, const Problem& down, const Layer& layer, const Routines& routines)
      : up_(up),
        down_(down),
        layer_(layer),
        routines_(routines),
        up_core_(routines.core(layer, up)),
        down_core_(routines.core(layer, down)),
        experts_(down.group(0).extent(kBatch)),
        hidden_(down.group(0).extent(kN)),
        intermediate_(down.group(0).extent(kK)),
        choices_(down.group(0).extent(kM)) {
    const int64_t wide = layer.nonlinearity.modified ? pitch(layer.wide) : 0;
    const int64_t row = pitch(layer.gathered) + pitch(layer.hidden) + wide + pitch(layer.terms);
    wave_rows_ = lesser(choices_, greater(kWaveBytes / row, kFewestWaveRows));
    if (16.0 * choices_ + double(layer.tokens + wave_rows_) * row > 0x1p60) throw std::bad_alloc();
    const int64_t list = round_up(choices_ * sizeof(int64_t), cpu::kCacheLine);
    const int64_t sizes[] = {list,
                             list,
                             wave_rows_ * pitch(layer.gathered),
                             wave_rows_ * wide + 2 * cpu::kCacheLine,  // a gate reads past a row
                             wave_rows_ * pitch(layer.hidden),
                             wave_rows_ * pitch(layer.terms),
                             layer.tokens * pitch(layer.terms)};
    std::partial_sum(std::begin(sizes), std::end(sizes), ends_);
  }

  int64_t workspace_bytes() const override { return ends_[6]; }

  void launch(const ckreg::Buffers& launched) const override {
    if (!layer_.tokens || !hidden_) return;
    Buffers buffers;
    lay_out(launched, buffers);
    const std::vector<Wave> waves = cut_into_waves(sort_choices(buffers));
    cpu::Stages stages;
    for (const Wave& wave : waves) {
      for_each_row(stages, wave, hidden_, [&](int64_t row) { gather(buffers, wave, row); });
      stages.add_tiles(up_.at(buffers.up), wave.up.data(), wave.up.size(), up_core_);
      if (layer_.nonlinearity.modified)
        for_each_row(stages, wave, 4 * intermediate_, [&](int64_t row) {
          routines_.activate(layer_, at(buffers.wide, layer_.wide, row),
                             at(buffers.hidden, layer_.hidden, row), intermediate_);
        });
      stages.add_tiles(down_.at(buffers.down), wave.down.data(), wave.down.size(), down_core_);
      add_terms(stages, buffers, wave, &wave == &waves.front(), &wave == &waves.back());
    }
    stages.run();
  }

 private:
  void lay_out(const ckreg::Buffers& launched, Buffers& buffers) const {
    char* const start = launched.workspace;
    buffers.given = launched.addresses;
    buffers.experts = reinterpret_cast<int64_t*>(start);
    buffers.choices = reinterpret_cast<int64_t*>(start + ends_[0]);
    buffers.gathered = start + ends_[1];
    buffers.wide = start + ends_[2];
    buffers.hidden = start + ends_[3];
    buffers.terms = start + ends_[4];
    buffers.sums = start + ends_[5];
    const auto list = [&](const Problem& problem, char* a, Slot weight, char* e, uint64_t* to) {
      *to++ = uint64_t(a);
      const int members[] = {weight, weight + 1, weight == kUp ? kUpZeros : kDownZeros};
      for (int i = 0; i < problem.members(kB); ++i) *to++ = buffers.given[members[i]];
      if (problem.header->d_count) *to++ = buffers.given[weight + kUpBias - kUp];
      *to = uint64_t(e);
    };
    char* const first_result = layer_.nonlinearity.modified ? buffers.wide : buffers.hidden;
    list(up_, buffers.gathered, kUp, first_result, buffers.up);
    list(down_, buffers.hidden, kDown, buffers.terms, buffers.down);
  }

  // A counting sort, which returns where each expert's rows end. It reads each id once, so that a
  // race with their writer stays inside the buffers.
  std::vector<int64_t> sort_choices(const Buffers& buffers) const {
    std::vector<int64_t> next(experts_ + 1);
    for (int64_t token = 0, choice = 0; token < layer_.tokens; ++token) {
      for (int64_t place = 0; place < layer_.top_k; ++place, ++choice) {
        const char* const id = at(buffers[kIds], layer_.ids, token, place);
        const int64_t expert = layer_.ids.type == DType::i64
                                   ? *reinterpret_cast<const int64_t*>(id)
                                   : *reinterpret_cast<const int32_t*>(id);
        const bool real = 0 <= expert && expert < experts_;
        buffers.experts[choice] = real ? expert : -1;
        if (real) ++next[expert + 1];
      }
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int64_t choice = 0; choice < choices_; ++choice)
      if (const int64_t expert = buffers.experts[choice]; expert >= 0)
        buffers.choices[next[expert]++] = choice;
    next.pop_back();
    return next;
  }

  // There is always one, which writes the result. An expert is cut only if no wave could hold it.
  std::vector<Wave> cut_into_waves(const std::vector<int64_t>& ends) const {
    std::vector<Wave> waves(1);
    for (int64_t expert = 0, row = 0; expert < experts_; ++expert) {
      while (const int64_t left = ends[expert] - row) {
        const int64_t rows = ceil_div(left, ceil_div(left, wave_rows_));
        if (waves.back().rows.size() + rows > wave_rows_) waves.emplace_back().rows = {row, row};
        Wave& wave = waves.back();
        const int64_t first = wave.rows.size();
        wave.up.push_back({0, expert, expert + 1, first, first + rows, 0, hidden_, false});
        wave.down.push_back({0, expert, expert + 1, first, first + rows, 0, intermediate_, false});
        wave.rows.end = row += rows;
      }
    }
    return waves;
  }

  // `cost` is of one row, in elements that are copied.
  static void for_each_row(cpu::Stages& stages, const Wave& wave, int64_t cost, auto body) {
    const Range rows{0, wave.rows.size()};
    const int64_t each = ceil_div(kTaskElements, cost + 1);
    stages.add_tasks(ceil_div(rows.size(), each), [=](int64_t task) {
      const Range some = rows.from(task * each, each);
      for (int64_t row = some.begin; row < some.end; ++row) body(row);
    });
  }

  void gather(const Buffers& buffers, const Wave& wave, int64_t row) const {
    const int64_t token = buffers.choices[wave.rows.begin + row] / layer_.top_k;
    const char* const from = at(buffers[kX], layer_.x, token);
    char* const to = at(buffers.gathered, layer_.gathered, row);
    const auto copy = [&]<class Element>(Element) {
      for (int64_t i = 0; i < hidden_; ++i)
        std::memcpy(to + i * sizeof(Element), from + i * layer_.x.column * int(sizeof(Element)),
                    sizeof(Element));
    };
    const int size = size_of(layer_.x.type);
    if (layer_.x.column == 1)
      std::memcpy(to, from, hidden_ * size);
    else
      size == 2 ? copy(int16_t()) : size == 4 ? copy(int32_t()) : copy(int64_t());
  }

  // Each task has tokens of its own, whose rows are neighbours within each expert's. The first wave
  // clears every token's sums, and the last writes them out.
  void add_terms(cpu::Stages& stages, const Buffers& buffers, const Wave& wave, bool first,
                 bool last) const {
    const int64_t* const choices = buffers.choices + wave.rows.begin;
    Range tokens{0, layer_.tokens};
    if (!first && !last) {
      const auto [least, most] = std::ranges::minmax(std::span(choices, wave.rows.size()));
      tokens = {least / layer_.top_k, most / layer_.top_k + 1};
    }
    const int64_t rows = wave.rows.size() + (first + last) * tokens.size();
    const int64_t each = ceil_div(tokens.size(), ceil_div(rows * hidden_, kTaskElements));
    stages.add_tasks(ceil_div(tokens.size(), each), [=, this, &buffers, &wave](int64_t task) {
      const Range own = tokens.from(tokens.begin + task * each, each);
      const auto sums = [&](int64_t token) { return at(buffers.sums, layer_.terms, token); };
      if (first) std::memset(sums(own.begin), 0, own.size() * pitch(layer_.terms));
      for (const Slice& slice : wave.down) {
        const int64_t* const end = choices + slice.m_end;
        for (auto* choice =
                 std::lower_bound(choices + slice.m_begin, end, own.begin * layer_.top_k);
             choice != end && *choice < own.end * layer_.top_k; ++choice) {
          int64_t token = *choice;
          const int64_t place = take_coordinate(token, layer_.top_k);
          routines_.add(layer_, at(buffers[kWeights], layer_.weights, token, place),
                        at(buffers.terms, layer_.terms, choice - choices), sums(token), hidden_);
        }
      }
      for (int64_t token = own.begin; last && token < own.end; ++token)
        routines_.store(layer_, sums(token), at(buffers[kY], layer_.y, token), hidden_);
    });
  }

  const Problem up_, down_;
  const Layer& layer_;
  const Routines& routines_;
  const cpu::TileCore &up_core_, &down_core_;
  const int64_t experts_, hidden_, intermediate_, choices_;
  int64_t wave_rows_, ends_[7];  // of the parts of the workspace
};

}  // namespace

Kernel* make_layer(const Problem& up, const Routines& routines) {
  const auto [down, layer] = read_chain(up);
  return new LayerKernel(up, down, layer, routines);
}

}  // namespace fused_moe
