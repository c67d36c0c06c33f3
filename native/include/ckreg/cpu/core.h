// The CPU tile core. `Params` is a row of the catalog:
//
//   core: packed   mr, nr        the register tile, in rows and float32 columns
//                  pipeline      v1 loads each K tile when it is needed; v3 prefetches two ahead
//                  stream_rows   slices with at most this many rows are streamed where that pays
//   core: stream                 streams every slice
//   dtypes                       all, or bfloat16 where operands are multiplied as pairs
#pragma once

#include "ckreg/cpu/packed.h"
#include "ckreg/cpu/quantized_core.h"
#include "ckreg/cpu/stream.h"

namespace ckreg::cpu::inline CKREG_ISA {

template <class Params>
constexpr int lookahead() {
  static_assert(Params::pipeline == "v1" || Params::pipeline == "v3");
  return Params::pipeline == "v3" ? 2 : 0;
}

// Integers have register tiles of their own. Without VNNI a small one keeps the multipliers busy.
template <class T, class Params, int kCount>
inline constexpr auto kKernels = [] {
  static_assert(Params::nr % kLanes<float> == 0);
  if constexpr (!kSame<T, Wrapping>)
    return Microkernels<T>::template up_to<Params::mr, Params::nr / kLanes<float>, kCount>();
  else if constexpr (kCount == 4)
    return Microkernels<T>::template up_to<6, 4, kCount>();
  else
    return Microkernels<T>::template up_to<4, 2, kCount>();
}();

// `kCount` elements make a word.
template <class T, class Params, int kCount>
void multiply_tile(const Tile& tile, const Scratch& scratch) {
  if constexpr (Params::core == "packed")
    if (tile.method == Method::packed)
      return PackedTile<T>(tile, kKernels<T, Params, kCount>, scratch).run(lookahead<Params>());
  stream_tile<T>(tile, scratch);
}

template <class T, class Params, int kCount>
void compute_tile(const Tile& tile, const Scratch& scratch) {
  if (!tile.depth.size()) return finish_zeros<T>(tile, scratch);
  if (tile.gate() != Gate::halves) return multiply_tile<T, Params, kCount>(tile, scratch);

  T* const sums = static_cast<T*>(tile.split_sums ? tile.split_sums : scratch.sums);
  Tile gates = tile, ups = tile;
  gates.split_sums = sums;
  gates.next = &ups;
  ups.split_sums = sums + tile.rows.size() * tile.pitch();
  ups.columns = tile.up_columns();
  ups.follows_another = true;
  multiply_tile<T, Params, kCount>(gates, scratch);
  multiply_tile<T, Params, kCount>(ups, scratch);
  if (!tile.split_sums) finish_tile(tile, sums, scratch);
}

template <class T, class Params, int kCount = kPerWord>
inline constexpr TileCore kTileCore = [] {
  TileCore core{};
  core.sum_bytes = sizeof(T);
  core.operand_bytes = sizeof(T) / kCount;
  core.lanes = kLanes<T>;
  core.packing_bytes = kPaired ? core.sum_bytes : core.operand_bytes;
  core.compute = compute_tile<T, Params, kCount>;
  core.reduce = reduce_splits<T>;
  if constexpr (Params::core == "packed") {
    core.strip_rows = kKernels<T, Params, kCount>.rows;
    core.panel_columns = kKernels<T, Params, kCount>.vectors * kLanes<T>;
    // Packing words of int8 is quicker than streaming them one element to a lane.
    core.stream_rows = kCount == kPerWord ? Params::stream_rows : 0;
  } else {
    static_assert(Params::core == "stream");
  }
  return core;
}();

template <class Params>
const TileCore& integer_core([[maybe_unused]] const Problem& problem) {
  if constexpr (kHasShorts && Params::core == "packed") {
    // What members combine to need not fit a byte.
    bool bytes = problem.dtype(problem.operand(kB)) == DType::i8;
    for (int64_t g = 0; bytes && problem.first_d() > 2 && g < problem.header->groups; ++g)
      bytes = loaded_members(problem, problem.group(g), kA) == 1 &&
              loaded_members(problem, problem.group(g), kB) == 1;
    if constexpr (kMayHaveBytes)
      if (bytes && has_vnni()) return kTileCore<Wrapping, Params, 4>;
    if (bytes) return kTileCore<Wrapping, Params, 2>;
  }
  return kTileCore<Wrapping, Params>;
}

template <class Params, bool kRounds>
void compute_quantized_tile(const Tile& tile, const Scratch& scratch) {
  if constexpr (kRounds) {
    const auto method = tile.method == Method::packed ? integer_method_for<RoundedPanels>
                                                      : integer_method_for<QuantizedStream>;
    compute_quantized(tile, method(tile), scratch);
  } else if (streams_quantized(tile)) {
    constexpr Word kWord = kPaired ? Word::pair : Word::single;
    compute_quantized(tile, method_for<QuantizedStream, kWord>(tile), scratch);
  } else {
    compute_tile<float, Params, kPerWord>(tile, scratch);
  }
}

template <class Params, bool kRounds>
inline constexpr TileCore kQuantizedCore = [] {
  TileCore core = kTileCore<float, Params>;
  if constexpr (decoded_rows(kRounds) > 0) core.compute = compute_quantized_tile<Params, kRounds>;
  core.rounds = kRounds;
  core.decoded_rows = decoded_rows(kRounds);
  return core;
}();

// For sums in float32. With `may_be_int8`, A is int8 already or may be rounded to it.
template <class Params>
const TileCore& float_core(const Problem& problem, bool may_be_int8) {
  if (may_be_int8 && may_round(problem)) return kQuantizedCore<Params, true>;
  const bool bytes = problem.dtype(problem.operand(kB)) == DType::i8;
  return bytes ? kQuantizedCore<Params, false> : kTileCore<float, Params>;
}

// A family that has no quantized operands compiles sooner without their own kernels.
template <class Params, bool kQuantized = true>
void run(const Problem& problem, const Slice* slices, int64_t count) {
  static_assert(Params::dtypes == (kPaired ? "bfloat16" : "all"));
  const DType type = problem.multiplied_as();
  if constexpr (!kPaired) {
    if (type == DType::f64) return run_tiles(problem, slices, count, kTileCore<double, Params>);
    if (type == DType::i8) return run_tiles(problem, slices, count, integer_core<Params>(problem));
  }
  if (!is_half(type) && type != DType::f32) return;
  if constexpr (kQuantized)
    run_tiles(problem, slices, count,
              float_core<Params>(problem, problem.format(kA).op == Op::int8));
  else
    run_tiles(problem, slices, count, kTileCore<float, Params>);
}

}  // namespace ckreg::cpu::inline CKREG_ISA
