// The tiles that multiply quantized weights before they scale them: streamed ones, and all that
// have int8 rows. That is right wherever it gives a finite sum. The other sums are made again from
// dequantized weights and unrounded rows, so an infinity or a NaN spreads as it would there.
#pragma once

#include "ckreg/cpu/quantized_packed.h"
#include "ckreg/cpu/quantized_stream.h"

namespace ckreg::cpu::inline CKREG_ISA {

struct QuantizedMethod {
  void (*pack_left)(const Tile&, Range depth, const Scratch&);
  // Adds to the sums, and requests the start of what will be read next.
  void (*multiply)(const Tile&, Range depth, const Tile& next, Range next_depth, float* sums,
                   const Scratch&);
};

template <template <class> class Method, Code kCode, Word kWord>
inline constexpr QuantizedMethod kMethod{Method<Decoder<kCode, kWord>>::pack_left,
                                         Method<Decoder<kCode, kWord>>::multiply};

template <template <class> class Method, Word kWord, Word kForInt8 = kWord>
QuantizedMethod method_for(const Tile& tile) {
  const Code code = Quantized(tile, tile.right, tile.batch).code;
  if (code == Code::mxfp4) return kMethod<Method, Code::mxfp4, kWord>;
  if (code == Code::int4) return kMethod<Method, Code::int4, kWord>;
  if (code == Code::int4_with_zeros) return kMethod<Method, Code::int4_with_zeros, kWord>;
  if constexpr (kWord <= Word::pair)
    if (code == Code::fp8) return kMethod<Method, Code::fp8, kWord>;
  return kMethod<Method, Code::int8, kForInt8>;
}

template <template <class> class Method>
QuantizedMethod integer_method_for(const Tile& tile) {
  if constexpr (CKREG_VECTOR_BYTES == 64)
    if (has_vnni()) return method_for<Method, Word::bytes>(tile);
  if constexpr (!kPaired) return method_for<Method, Word::nibbles, Word::shorts>(tile);
  __builtin_unreachable();  // see `may_round`
}

// Each sum is replaced or kept by its own value, so none depends on which tile it is in.
inline void redo_unless_finite(const Tile& tile, float* sums, const Scratch& scratch) {
  constexpr int64_t kRows = kMaxColumns * sizeof(double) / sizeof(float) / kMaxQuantizedColumns;
  float* const again = static_cast<float*>(scratch.bias);
  for (int64_t row = tile.rows.begin; row < tile.rows.end; row += kRows) {
    const Range rows = tile.rows.from(row, kRows);
    const int64_t count = rows.size() * tile.pitch();
    Lanes largest{};
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      const auto size = bits_as<Lanes>(absolute(load(sums + i)));
      largest = size > largest ? size : largest;
    }
    bool finite = true;
    for (int i = 0; i < kLanes<float>; ++i) finite &= largest[i] < 0x7f800000;
    if (!finite) {
      Tile part = tile;
      part.rows = rows;
      part.method = Method::dot_products;
      part.depth_step = kMaxRoundedDepth;
      stream_sums<float, kPaired>(part, again, scratch);
      for (int64_t i = 0; i < count; ++i)
        if (!__builtin_isfinite(sums[i])) sums[i] = again[i];
    }
    sums += count;
  }
}

inline void compute_quantized(const Tile& tile, QuantizedMethod method, const Scratch& scratch) {
  if (!tile.depth.size()) return finish_zeros<float>(tile, scratch);
  float* const sums = static_cast<float*>(tile.split_sums ? tile.split_sums : scratch.sums);
  const int parts = sum_blocks(*tile.problem);
  const int64_t apart = tile.rows.size() * tile.pitch();
  Tile ups = tile;
  if (parts == 2) ups.columns = tile.up_columns();

  clear<float>({sums, parts * tile.rows.size(), tile.pitch(), tile.pitch()});
  for (Range depth = tile.k_tile(0), later; depth.size(); depth = later) {
    later = tile.depth.from(depth.end, tile.depth_step);
    const Tile& next = later.size() || !tile.next ? tile : *tile.next;
    method.pack_left(tile, depth, scratch);
    if (parts == 2) method.multiply(tile, depth, ups, depth, sums, scratch);
    method.multiply(ups, depth, next, later.size() ? later : next.k_tile(0),
                    sums + (parts - 1) * apart, scratch);
  }
  for (int part = 0; part < parts; ++part)
    redo_unless_finite(part ? ups : tile, sums + part * apart, scratch);
  if (!tile.split_sums) finish_tile(tile, sums, scratch);
}

// Whether a tile of unrounded rows is one for QuantizedStream. With more rows than a pass takes,
// the other core keeps its converted int8 for the next pass.
inline bool streams_quantized(const Tile& tile) {
  const Matrix right = tile.member(tile.right);
  if (tile.method != Method::dot_products || !is_contiguous(right.columns)) return false;
  return tile.right.is_blocked() ||
         (right.type == DType::i8 && tile.right.members == 1 && tile.right.axis == kN &&
          tile.rows.size() <= kLanes<float> / 4);
}

// Whether B is integers that lie along K, and this processor has dot products for them.
inline bool may_round(const Problem& problem) {
  const int b = problem.operand(kB);
  if (CKREG_VECTOR_BYTES == 16 || (kPaired && !has_vnni())) return false;
  if (problem.dtype(b) != DType::i8 || problem.format(kB).op == Op::fp8) return false;
  for (int64_t index = 0; index < problem.header->groups; ++index) {
    const Group group = problem.group(index);
    if (!is_contiguous(group.modes(b, kK))) return false;
    if (!problem.format(kB) && loaded_members(problem, group, kB) > 1) return false;
  }
  return true;
}

}  // namespace ckreg::cpu::inline CKREG_ISA
