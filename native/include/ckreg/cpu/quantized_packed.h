// Many int8 rows times integer weights. All of the tile's rows are rounded first, and wait in the
// L2 cache. Then one panel of the weights at a time is unpacked, and their strips pass over it.
// Sums are exact over 32 of K, and then join their totals in float32.
#pragma once

#include "ckreg/cpu/prefetch.h"
#include "ckreg/cpu/tokens.h"

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr int kRoundedRows = CKREG_VECTOR_BYTES == 64 ? 6 : 4;
inline constexpr int kRoundedVectors = 2;
inline constexpr int kRoundedColumns = kRoundedVectors * kLanes<float>;

template <Word kWord>
inline constexpr int kBlockWords = kRoundedDepth / (kWord == Word::shorts ? 2 : 4);

// Over one K tile. It is an odd number of cache lines, and each part has room for a vector more.
template <Word kWord>
struct RoundedRow {
  static constexpr int kBlocks = kMaxRoundedDepth / kRoundedDepth;
  uint32_t words[kBlocks * kBlockWords<kWord> + 16], starts[kBlocks + 16];
  float scales[kBlocks + 16];
};

// 32 of K.
template <Word kWord>
struct PanelBlock {
  Lanes words[kBlockWords<kWord>][kRoundedVectors];
  Vec<float> scales[kRoundedVectors];
};

template <Word kWord>
struct RoundedStrip {
  const RoundedRow<kWord>* rows;
  const PanelBlock<kWord>* panel;
  int64_t blocks;
  float* sums;  // added to
  int64_t sums_pitch;
  int vectors;                       // of the panel that are columns of the tile
  Request *requests, *requests_end;  // the kernel advances the first
  int64_t requests_per_block;
};

template <Word kWord, bool kScaled, int kRows>
void rounded_microkernel(RoundedStrip<kWord>& strip) {
  const auto each = [&](auto body) __attribute__((always_inline)) {
    CKREG_UNROLL
    for (int i = 0; i < kRows; ++i) {
      CKREG_UNROLL
      for (int j = 0; j < kRoundedVectors; ++j) body(i, j);
    }
  };
  Vec<float> totals[kRows][kRoundedVectors] = {};
  const RoundedRow<kWord>* const rows = strip.rows;
  const PanelBlock<kWord>* panel = strip.panel;
  Request* request = strip.requests;
  for (int64_t block = 0, blocks = strip.blocks; block < blocks; ++block, ++panel) {
    for (int64_t i = 0; i < strip.requests_per_block && request != strip.requests_end; ++i)
      request = prefetch_piece(request);
    Sums<kWord> sums[kRows][kRoundedVectors];
    each([&](int i, int j) { sums[i][j] = bits_as<Sums<kWord>>(splat(rows[i].starts[block])); });
#pragma GCC unroll 1
    for (int k = 0; k < kBlockWords<kWord>; ++k) {
      Lanes right[kRoundedVectors];
      CKREG_UNROLL
      for (int j = 0; j < kRoundedVectors; ++j) right[j] = in_register(panel->words[k][j]);
      each([&](int i, int j) __attribute__((always_inline)) {
        const Lanes word = splat(rows[i].words[block * kBlockWords<kWord> + k]);
        sums[i][j] = in_register(accumulate<kWord>(word, right[j], sums[i][j]));
      });
    }
    each([&](int i, int j) __attribute__((always_inline)) {
      Vec<float> scale = splat(rows[i].scales[block]);
      if constexpr (kScaled) scale *= panel->scales[j];
      totals[i][j] = multiply_add(as_floats(sums[i][j]), scale, totals[i][j]);
    });
  }
  strip.requests = request;
  each([&](int i, int j) __attribute__((always_inline)) {
    float* const to = strip.sums + i * strip.sums_pitch + j * kLanes<float>;
    if (j < strip.vectors) store(to, load(to) + totals[i][j]);
  });
}

template <Word kWord, bool kScaled, int kRows = kRoundedRows>
CKREG_INLINE void multiply_rounded_strip(int64_t rows, RoundedStrip<kWord>& strip) {
  if (rows == kRows) return rounded_microkernel<kWord, kScaled, kRows>(strip);
  if constexpr (kRows > 1) multiply_rounded_strip<kWord, kScaled, kRows - 1>(rows, strip);
}

template <class Decoded>
struct RoundedPanels {
  static constexpr Word kWord = Decoded::kForm;
  static constexpr int kBlockLanes = IntegerChunk<Decoded>::kBlockLanes;
  static_assert(kMaxRoundedRows * sizeof(RoundedRow<kWord>) <= kMaxBlockBytes);

  static void pack_left(const Tile& tile, Range depth, const Scratch& scratch) {
    auto* to = static_cast<RoundedRow<kWord>*>(scratch.packed);
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, ++to)
      for_each_chunk<Decoded>(
          tile, row, depth, scratch,
          [&](int64_t index, const IntegerChunk<Decoded>& chunk) { place(chunk, index, *to); });
  }

  static void multiply(const Tile& tile, Range depth, const Tile& next, Range next_depth,
                       float* sums, const Scratch& scratch) {
    const Quantized weights(tile, tile.right, tile.batch);
    auto* const panel = static_cast<PanelBlock<kWord>*>(scratch.member);
    const int64_t rows = tile.rows.size(), strips = ceil_div(rows, kRoundedRows);
    RoundedStrip<kWord> strip;
    strip.panel = panel;
    strip.blocks = ceil_div(depth.size(), kRoundedDepth);
    strip.sums_pitch = tile.pitch();
    for (int64_t first = tile.columns.begin; first < tile.columns.end; first += kRoundedColumns) {
      const Range columns = tile.columns.from(first, kRoundedColumns);
      strip.vectors = ceil_div(columns.size(), kLanes<float>);
      for (int j = 0; j < kRoundedVectors; ++j) unpack(weights, columns, j, depth, panel);

      RequestQueue queue(scratch, 0);
      if (columns.end < tile.columns.end)
        queue.add_quantized(weights, tile.columns.from(columns.end, kRoundedColumns), depth);
      else
        queue.add_quantized({next, next.right, next.batch},
                            next.columns.from(next.columns.begin, kRoundedColumns), next_depth);
      strip.requests = queue.begin();
      strip.requests_end = queue.end();
      strip.requests_per_block = ceil_div(queue.pieces(), strips * strip.blocks);

      for (int64_t row = 0, left = strips; left; --left) {
        const int64_t count = quotient(rows - row, left);
        strip.rows = static_cast<const RoundedRow<kWord>*>(scratch.packed) + row;
        strip.sums = sums + row * strip.sums_pitch + (first - tile.columns.begin);
        multiply_rounded_strip<kWord, Decoded::kPacked>(count, strip);
        row += count;
      }
    }
  }

 private:
  static CKREG_INLINE void place(const IntegerChunk<Decoded>& chunk, int64_t index,
                                 RoundedRow<kWord>& row) {
    constexpr int kSide = kLanes<float>;
    uint32_t* const words = row.words + index * Decoded::kWords * kSide;
    if constexpr (Decoded::kWords == 1) {
      store(words, chunk.words[0]);
    } else {
      store(words, shuffle<in_turn<0>>(chunk.words[0], chunk.words[1]));
      store(words + kSide, shuffle<in_turn<kSide / 2>>(chunk.words[0], chunk.words[1]));
    }
    const Lanes starts = chunk.starts_of_blocks();
    const int64_t block = index * (kSide / kBlockLanes);
    store(row.starts + block, shuffle<first_of_block>(starts, starts));
    store(row.scales + block, shuffle<first_of_block>(chunk.scales, chunk.scales));
  }

  template <int kFirst>
  static constexpr int in_turn(int lane) {
    return kFirst + lane / 2 + lane % 2 * kLanes<float>;
  }
  static constexpr int first_of_block(int block) { return block * kBlockLanes % kLanes<float>; }

  // Vector j of the panel. It may write blocks past the last, up to a whole square of them.
  static void unpack(const Quantized& weights, Range columns, int j, Range depth,
                     PanelBlock<kWord>* panel) {
    int64_t rows[kLanes<float>];
    list_rows(columns, columns.begin + j * kLanes<float>, rows);
    const Range blocks = weights.blocks(depth);
    BlocksAcross across;
    if constexpr (Decoded::kPacked) across.load(weights, rows, blocks);
    for (int64_t i = 0; Decoded::kHasZeros && i < blocks.size(); ++i)
      spread_zeros(across.scales + i, across.zeros + i);
    for (int64_t k = depth.begin; k < depth.end;) {
      Lanes square[kLanes<float>];
      weights.load_square(rows, k, depth.end, square);
      CKREG_UNROLL
      for (int lane = 0; lane < kLanes<float>; lane += kBlockLanes, k += kRoundedDepth, ++panel) {
        const int64_t block = lesser(k >> weights.depth_shift, blocks.end - 1) - blocks.begin;
        Bytes zeros{};
        if constexpr (Decoded::kHasZeros) zeros = bits_as<Bytes>(across.zeros[block]);
        if constexpr (Decoded::kPacked) panel->scales[j] = across.scales[block];
        CKREG_UNROLL
        for (int w = 0; w < kBlockWords<kWord>; ++w)
          panel->words[w][j] =
              Decoded::word(square[lane + w / Decoded::kWords], w % Decoded::kWords, zeros);
      }
    }
  }
};

}  // namespace ckreg::cpu::inline CKREG_ISA
