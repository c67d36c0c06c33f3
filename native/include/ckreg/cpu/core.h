// The CPU tile core. `Params` is a row of the catalog:
//
//   core: packed   mr, nr        the register tile, in rows and float32 columns
//                  pipeline      v1 loads each K tile when it is needed; v3 prefetches two ahead
//                  stream_rows   slices with at most this many rows are streamed where that pays
//   core: stream                 streams every slice
//   dtypes                       all, or bfloat16 where operands are multiplied as pairs
#pragma once

#include "ckreg/cpu/packed.h"
#include "ckreg/cpu/stream.h"

namespace ckreg::cpu::inline CKREG_ISA {

template <class Params>
constexpr int lookahead() {
  static_assert(Params::pipeline == "v1" || Params::pipeline == "v3");
  return Params::pipeline == "v3" ? 2 : 0;
}

template <class T, class Params>
void multiply_tile(const Tile& tile, const Scratch& scratch) {
  if constexpr (Params::core == "packed") {
    static_assert(Params::nr % kLanes<float> == 0);
    static constexpr auto kKernels =
        Microkernels<T>::template up_to<Params::mr, Params::nr / kLanes<float>>();
    if (tile.method == Method::packed)
      return PackedTile<T>(tile, kKernels, scratch).run(lookahead<Params>());
  }
  stream_tile<T>(tile, scratch);
}

template <class T, class Params>
void compute_tile(const Tile& tile, const Scratch& scratch) {
  if (!tile.depth.size()) return finish_zeros<T>(tile, scratch);
  if (tile.gate() != Gate::halves) return multiply_tile<T, Params>(tile, scratch);

  T* const sums = static_cast<T*>(tile.split_sums ? tile.split_sums : scratch.sums);
  Tile gates = tile, ups = tile;
  gates.split_sums = sums;
  gates.next = &ups;
  ups.split_sums = sums + tile.rows.size() * tile.pitch();
  ups.columns = tile.up_columns();
  ups.follows_another = true;
  multiply_tile<T, Params>(gates, scratch);
  multiply_tile<T, Params>(ups, scratch);
  if (!tile.split_sums) finish_tile(tile, sums, scratch);
}

template <class T, class Params>
inline constexpr TileCore kTileCore = [] {
  TileCore core{sizeof(T), sizeof(T) / kPerWord,    kLanes<T>,       0, 0,
                0,         compute_tile<T, Params>, reduce_splits<T>};
  if constexpr (Params::core == "packed") {
    core.strip_rows = Params::mr;
    core.panel_columns = Params::nr / kLanes<float> * kLanes<T>;
    core.stream_rows = Params::stream_rows;
  } else {
    static_assert(Params::core == "stream");
  }
  return core;
}();

template <class Params>
void run(const Problem& problem, const Slice* slices, int64_t count) {
  static_assert(Params::dtypes == (kPaired ? "bfloat16" : "all"));
  if constexpr (!kPaired) {
    if (problem.dtype(0) == DType::f64)
      return run_tiles(problem, slices, count, kTileCore<double, Params>);
    if (problem.dtype(0) == DType::i8)
      return run_tiles(problem, slices, count, kTileCore<Wrapping, Params>);
  }
  if (is_half(problem.dtype(0)) || problem.dtype(0) == DType::f32)
    run_tiles(problem, slices, count, kTileCore<float, Params>);
}

}  // namespace ckreg::cpu::inline CKREG_ISA
