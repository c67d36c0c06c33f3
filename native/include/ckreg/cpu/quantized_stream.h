// A few rows times quantized weights that are contiguous along K. The weights are read once and
// decoded in registers. A lane's neighbours share a scale, which multiplies their sum.
#pragma once

#include <initializer_list>

#include "ckreg/cpu/stream.h"
#include "ckreg/cpu/tokens.h"

namespace ckreg::cpu::inline CKREG_ISA {

inline constexpr int kGroupsAtOnce = 4;  // of kDotColumns lines, whose scales are widened together
inline constexpr int kLinesAtOnce = kGroupsAtOnce * kDotColumns;

// Each pass of a few rows decodes the weights again, so more than these are better packed.
inline constexpr int kDecodedRows = CKREG_VECTOR_BYTES == 64 ? 8 : CKREG_VECTOR_BYTES == 32 ? 4 : 0;

struct QuantizedPass {
  const void* left;  // chunks
  int64_t chunks;    // in a row
  int64_t bytes;     // in a line
  int groups;
  const char* lines[kLinesAtOnce];
  uintptr_t ahead[kLinesAtOnce];  // the line to request while each is read
  const float *scales, *zeros;    // a zero fills each byte of its word
  int64_t scales_pitch;
  int depth_shift;
  float* sums;  // added to
  int64_t sums_pitch, sums_step;
};

// Lane i is `from[index[i]]`. The indices are under 4.
CKREG_INLINE Vec<float> spread(const float* from, [[maybe_unused]] Lanes index) {
#if CKREG_VECTOR_BYTES == 64
  return _mm512_maskz_permutevar_ps(
      0xffff, _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from)), bits_as<__m512i>(index));
#elif CKREG_VECTOR_BYTES == 32
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)),
                              bits_as<__m256i>(index));
#else
  return splat(*from);
#endif
}

template <class Decoded, int kRows>
void quantized_dot_products(const QuantizedPass& pass) {
  constexpr Word kWord = Decoded::kForm;
  constexpr int kChunk = Decoded::kDepth * kLanes<float>;
  const int shift = pass.depth_shift;
  const Lanes block_of_lane =
      tabulate<Lanes, [](int lane) { return uint32_t(lane * Decoded::kDepth); }>() >>
      lesser(shift, 31);
  const int64_t chunks = pass.chunks, bytes = pass.bytes, scales_pitch = pass.scales_pitch;

  for (int group = 0, first = 0; group < pass.groups; ++group, first += kDotColumns) {
    Vec<float> sums[kRows][kDotColumns] = {};
    const auto* left = static_cast<const Chunk<Decoded>*>(pass.left);
    for (int64_t at = 0, k = 0; at < bytes; at += sizeof(Lanes), k += kChunk, ++left) {
      Lanes raw[kDotColumns];
      if (at + int64_t(sizeof(Lanes)) <= bytes) [[likely]] {
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) raw[j] = load_as<Lanes>(pass.lines[first + j] + at);
      } else {
        Lanes last[kDotColumns];
#pragma GCC unroll 1
        for (int j = 0; j < kDotColumns; ++j)
          last[j] = bits_as<Lanes>(load_first<Bytes>(pass.lines[first + j] + at, bytes - at));
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) raw[j] = last[j];
      }
      if (at % kCacheLine == 0) {
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) prefetch(pass.ahead[first + j] + at);
      }

      CKREG_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        const int64_t block = (first + j) * scales_pitch + (k >> shift);
        Bytes zeros{};
        if constexpr (Decoded::kHasZeros)
          zeros = bits_as<Bytes>(spread(pass.zeros + block, block_of_lane));
        Lanes partial[kRows] = {};
        if constexpr (Decoded::kOffset) {
          CKREG_UNROLL
          for (int i = 0; i < kRows; ++i) partial[i] = left[i * chunks].starts;
        }
        CKREG_UNROLL
        for (int w = 0; w < Decoded::kWords; ++w) {
          const Lanes word = Decoded::word(raw[j], w, zeros);
          CKREG_UNROLL
          for (int i = 0; i < kRows; ++i)
            partial[i] = accumulate<kWord>(left[i * chunks].words[w], word, partial[i]);
        }
        Vec<float> scale = splat(1.0f);
        if constexpr (Decoded::kPacked)
          scale = spread(pass.scales + block, block_of_lane);
        else if constexpr (kWord <= Word::pair)
          scale = splat(pass.scales[block]);
        CKREG_UNROLL
        for (int i = 0; i < kRows; ++i) {
          Vec<float> both = scale;
          if constexpr (kWord > Word::pair) both *= left[i * chunks].scales;
          sums[i][j] = multiply_add(as_floats<kWord>(partial[i]), both, sums[i][j]);
        }
      }
    }

    CKREG_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto totals = sum_lanes<float>(sums[i]);
      float* const to = pass.sums + i * pass.sums_pitch + group;
      CKREG_UNROLL
      for (int j = 0; j < kDotColumns; ++j) to[j * pass.sums_step] += totals[j];
    }
  }
}

// A tile's lines as kDotColumns streams, one from each quarter, since memory gives most to those.
struct Streams {
  Quantized weights;
  Range columns, depth;
  int64_t length;

  Streams(const Tile& tile, Range depth)
      : weights(tile, tile.right, tile.batch),
        columns(tile.columns),
        depth(depth),
        length(ceil_div(columns.size(), kDotColumns)) {}

  // The last line fills the last stream.
  int64_t column(int stream, int64_t place) const {
    return lesser(columns.begin + stream * length + place, columns.end - 1);
  }

  void request_blocks(int64_t place) const {
    const Range blocks = weights.blocks(depth);
    for (const Matrix* matrix : {&weights.scales, &weights.zeros}) {
      if (!matrix->base || matrix->columns.stride[0] > 1) continue;
      const int64_t size = size_of(matrix->type), pitch = matrix->rows.stride[0] * size;
      const int64_t bytes = blocks.size() * size;
      const int lines = weights.row_shift || pitch != bytes ? 1 : kGroupsAtOnce;  // in one run
      for (int stream = 0; stream < kDotColumns; ++stream) {
        for (int line = 0; line < kGroupsAtOnce; line += lines) {
          const int64_t row = column(stream, place + line) >> weights.row_shift;
          const uintptr_t first = uintptr_t(matrix->base) + row * pitch + blocks.begin * size;
          for (int64_t at = 0; at < lines * bytes; at += kCacheLine) prefetch(first + at);
        }
      }
    }
  }
};

inline void load_blocks(const Quantized& weights, const int64_t* columns, Range blocks,
                        float* scales, float* zeros, int64_t pitch) {
  weights.load_scales(columns, kLinesAtOnce, blocks, scales, pitch);
  if (weights.code != Code::int4_with_zeros) return;
  weights.load_zeros(columns, kLinesAtOnce, blocks, zeros, pitch);
  for (int line = 0; line < kLinesAtOnce; ++line)
    for (int64_t i = line * pitch; i < line * pitch + blocks.size(); i += kLanes<float>)
      spread_zeros(scales + i, zeros + i);
}

// By the rows that they take: 1, 2 and, where registers allow, 4.
using DotProducts = void (*[3])(const QuantizedPass&);

// `next` is read after it, and may be the same again.
inline void stream_quantized(const Streams& streams, const Streams& next, int64_t rows,
                             const DotProducts& kernels, int64_t left_bytes, QuantizedPass pass,
                             const Scratch& scratch) {
  const Quantized& weights = streams.weights;
  const Range blocks = weights.blocks(streams.depth);
  pass.bytes = weights.bytes(streams.depth).size();
  pass.depth_shift = weights.depth_shift;
  pass.scales_pitch = line_pitch(blocks.size());
  pass.sums_step = streams.length;
  float* const scales = static_cast<float*>(scratch.band);
  float* const zeros = scales + kLinesAtOnce * pass.scales_pitch;
  pass.scales = scales;
  pass.zeros = zeros;
  const char* const left = static_cast<const char*>(pass.left);
  float* const sums = pass.sums;
  const int64_t lead = ceil_div(kLeadBytes / kDotColumns, pass.bytes);  // in lines

  for (int64_t place = 0; place < streams.length; place += kGroupsAtOnce) {
    pass.groups = lesser<int64_t>(kGroupsAtOnce, streams.length - place);
    int64_t columns[kLinesAtOnce];
    for (int group = 0; group < kGroupsAtOnce; ++group) {
      const bool leaves = place + group + lead >= streams.length;
      const Streams& later = leaves ? next : streams;
      const int64_t ahead = place + group + lead - leaves * streams.length;
      for (int stream = 0, i = group * kDotColumns; stream < kDotColumns; ++stream, ++i) {
        columns[i] = streams.column(stream, place + group);
        pass.lines[i] = weights.line(columns[i], streams.depth.begin);
        pass.ahead[i] =
            uintptr_t(later.weights.line(later.column(stream, ahead), later.depth.begin));
      }
    }
    if (weights.code != Code::int8) {
      const int64_t ahead = place + 2 * kGroupsAtOnce,
                    end = round_up(streams.length, kGroupsAtOnce);
      ahead < end ? streams.request_blocks(ahead) : next.request_blocks(ahead - end);
      load_blocks(weights, columns, blocks, scales, zeros, pass.scales_pitch);
    }
    for (int64_t row = 0; row < rows;) {
      const int size = rows - row >= 4 && kernels[2] ? 2 : rows - row >= 2;
      pass.left = left + row * left_bytes;
      pass.sums = sums + row * pass.sums_pitch + place;
      kernels[size](pass);
      row += 1 << size;
    }
  }
}

template <class Decoded>
struct QuantizedStream {
  static constexpr int kChunk = Decoded::kDepth * kLanes<float>;

  static void pack_left(const Tile& tile, Range depth, const Scratch& scratch) {
    auto* to = static_cast<Chunk<Decoded>*>(scratch.packed);
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row)
      for_each_chunk<Decoded>(tile, row, depth, scratch,
                              [&](int64_t, const Chunk<Decoded>& chunk) { *to++ = chunk; });
  }

  static void multiply(const Tile& tile, Range depth, const Tile& next, Range next_depth,
                       float* sums, const Scratch& scratch) {
    static constexpr DotProducts kKernels = {quantized_dot_products<Decoded, 1>,
                                             quantized_dot_products<Decoded, 2>, [] {
                                               if constexpr (CKREG_VECTOR_BYTES == 64)
                                                 return quantized_dot_products<Decoded, 4>;
                                               else
                                                 return nullptr;
                                             }()};
    QuantizedPass pass{};
    pass.left = scratch.packed;
    pass.chunks = ceil_div(depth.size(), kChunk);
    pass.sums = sums;
    pass.sums_pitch = tile.pitch();
    stream_quantized({tile, depth}, {next, next_depth}, tile.rows.size(), kKernels,
                     pass.chunks * sizeof(Chunk<Decoded>), pass, scratch);
  }
};

}  // namespace ckreg::cpu::inline CKREG_ISA
