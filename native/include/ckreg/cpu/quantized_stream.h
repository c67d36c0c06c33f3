// A few rows times quantized weights that are contiguous along K. The weights are read once and
// decoded in registers. A lane's neighbours share a scale, which multiplies their sum.
#pragma once

#include <initializer_list>

#include "ckreg/cpu/stream.h"
#include "ckreg/cpu/tokens.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Each pass of a few rows decodes the weights again, so more than these are better packed.
constexpr int decoded_rows(bool rounds) {
  return CKREG_VECTOR_BYTES == 16   ? 0
         : rounds                   ? 6
         : kPaired                  ? 16
         : CKREG_VECTOR_BYTES == 64 ? 12
                                    : 4;
}

// A group has one line from each of kDotColumns streams, and the next group has the lines after.
struct QuantizedPass {
  const void* left;               // chunks
  int64_t chunks;                 // in a row
  int64_t groups, bytes, stride;  // the last two are of a line
  const char* lines[kDotColumns];
  // The line `lead` further on is requested. From group `turn`, those of `next` take its place.
  int64_t lead, turn;
  uintptr_t next[kDotColumns];
  const float *scales, *zeros;                // a zero fills each byte of its word
  int64_t blocks_of_stream, blocks_of_group;  // pitches of those two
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

// It is inlined so that the sums stay in their registers, and is not unrolled, since it is rare.
CKREG_INLINE void load_ends(const QuantizedPass& pass, int64_t offset, int bytes, Lanes* to) {
#pragma GCC unroll 1
  for (int j = 0; j < kDotColumns; ++j)
    to[j] = bits_as<Lanes>(load_first<Bytes>(pass.lines[j] + offset, bytes));
}

template <class Decoded, int kRows>
void quantized_dot_products(const QuantizedPass& pass) {
  constexpr Word kWord = Decoded::kForm;
  constexpr int kChunk = Decoded::kDepth * kLanes<float>;
  // Each partial sum is a chain of products, so several must be in flight.
  constexpr int kTogether = kDotColumns * kLanes<float> / 16 / kRows;
  const int shift = pass.depth_shift;
  const Lanes block_of_lane =
      tabulate<Lanes, [](int lane) { return uint32_t(lane * Decoded::kDepth); }>() >>
      lesser(shift, 31);
  const int64_t chunks = pass.chunks, bytes = pass.bytes, blocks_apart = pass.blocks_of_stream;

  for (int64_t group = 0; group < pass.groups; ++group) {
    const char* lines[kDotColumns];
    uintptr_t ahead[kDotColumns];
    CKREG_UNROLL
    for (int j = 0; j < kDotColumns; ++j) {
      lines[j] = pass.lines[j] + group * pass.stride;
      ahead[j] = group < pass.turn ? uintptr_t(lines[j]) + pass.lead * pass.stride
                                   : pass.next[j] + (group - pass.turn) * pass.stride;
    }
    Vec<float> sums[kRows][kDotColumns] = {};
    const auto* left = static_cast<const Chunk<Decoded>*>(pass.left);
    for (int64_t at = 0, k = 0; at < bytes; at += sizeof(Lanes), k += kChunk, ++left) {
      Lanes raw[kDotColumns];
      if (at + int64_t(sizeof(Lanes)) <= bytes) [[likely]] {
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) raw[j] = load_as<Lanes>(lines[j] + at);
      } else {
        Lanes last[kDotColumns];
        load_ends(pass, group * pass.stride + at, bytes - at, last);
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) raw[j] = last[j];
      }
      if (at % kCacheLine == 0) {
        CKREG_UNROLL
        for (int j = 0; j < kDotColumns; ++j) prefetch(ahead[j] + at);
      }

      const int64_t block = group * pass.blocks_of_group + (k >> shift);
      CKREG_UNROLL
      for (int first = 0; first < kDotColumns; first += kTogether) {
        Sums<kWord> partial[kRows][kDotColumns] = {};
        const auto each = [&](auto body) __attribute__((always_inline)) {
          CKREG_UNROLL
          for (int j = first; j < first + kTogether; ++j) {
            CKREG_UNROLL
            for (int i = 0; i < kRows; ++i) body(i, j, left[i * chunks]);
          }
        };
        if constexpr (Decoded::kOffset)
          each([&](int i, int j, auto& chunk) { partial[i][j] = chunk.starts; });
        CKREG_UNROLL
        for (int w = 0; w < Decoded::kWords; ++w) {
          each([&](int i, int j, auto& chunk) __attribute__((always_inline)) {
            Bytes zeros{};
            if constexpr (Decoded::kHasZeros)
              zeros = bits_as<Bytes>(spread(pass.zeros + block + j * blocks_apart, block_of_lane));
            partial[i][j] =
                accumulate<kWord>(chunk.words[w], Decoded::word(raw[j], w, zeros), partial[i][j]);
          });
        }
        each([&](int i, int j, auto& chunk) __attribute__((always_inline)) {
          Vec<float> scale = splat(1.0f);
          if constexpr (Decoded::kPacked)
            scale = spread(pass.scales + block + j * blocks_apart, block_of_lane);
          else if constexpr (Decoded::kHasBlocks)
            scale = splat(pass.scales[block + j * blocks_apart]);
          if constexpr (kWord > Word::pair) scale *= chunk.scales;
          sums[i][j] = multiply_add(as_floats(partial[i][j]), scale, sums[i][j]);
        });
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
// Up to three are left over.
struct Streams {
  Quantized weights;
  Range columns, depth;
  int64_t length;

  Streams(const Tile& tile, Range depth)
      : weights(tile, tile.right, tile.batch),
        columns(tile.columns),
        depth(depth),
        length(columns.size() / kDotColumns) {}

  int64_t column(int stream, int64_t place) const {
    if (place < length) return columns.begin + stream * length + place;
    return lesser(columns.begin + kDotColumns * length + stream, columns.end - 1);
  }

  // Whether the blocks of a stream's lines are one run, and no lane reads those of another line.
  bool is_run(const Matrix& matrix) const {
    return !weights.row_shift && matrix.columns.stride[0] == 1 &&
           depth.size() % kFormatDepth == 0 &&
           matrix.rows.stride[0] == weights.blocks(depth).size();
  }

  // GCC takes a function that only prefetches for one with no effect, and drops its calls.
  CKREG_INLINE void request_blocks(int64_t place, int64_t groups) const {
    const Range blocks = weights.blocks(depth);
    for (const Matrix* matrix : {&weights.scales, &weights.zeros}) {
      if (!matrix->base || magnitude(matrix->columns.stride[0]) > 1) continue;
      const int64_t size = size_of(matrix->type), pitch = matrix->rows.stride[0] * size;
      const int64_t bytes = blocks.size() * size * (is_run(*matrix) ? groups : 1);
      const int64_t runs = is_run(*matrix) || weights.row_shift ? 1 : groups;
      for (int stream = 0; stream < kDotColumns; ++stream) {
        const int64_t row = column(stream, place) >> weights.row_shift;
        uintptr_t first = uintptr_t(matrix->base) + row * pitch + blocks.begin * size;
        for (int64_t run = 0; run < runs; ++run, first += pitch)
          for (uintptr_t at = first & -kCacheLine; at < first + bytes; at += kCacheLine)
            prefetch(at);
      }
    }
  }

  // Widens those of the pass's groups.
  void load_blocks(int64_t place, QuantizedPass& pass, float* scales) const {
    const bool has_zeros = weights.code == Code::int4_with_zeros;
    Range blocks = weights.blocks(depth);
    int64_t rows[kDotColumns], loads = pass.groups;
    bool shared = true;  // by the lines of each stream
    for (int stream = 0; stream < kDotColumns; ++stream) {
      rows[stream] = column(stream, place);
      shared &= (rows[stream] ^ (rows[stream] + pass.groups - 1)) >> weights.row_shift == 0;
    }
    pass.blocks_of_group = round_up(blocks.size(), kLanes<float>);
    if (shared) {
      pass.blocks_of_group = 0;
      loads = 1;
    } else if (is_run(weights.scales) && (!has_zeros || is_run(weights.zeros))) {
      pass.blocks_of_group = blocks.size();
      blocks.end += (pass.groups - 1) * blocks.size();
      loads = 1;
    }
    const int64_t pitch = line_pitch(loads * round_up(blocks.size(), kLanes<float>));
    float* const zeros = scales + kDotColumns * pitch;
    for (int64_t at = 0; loads; --loads, at += pass.blocks_of_group) {
      weights.load_scales(rows, kDotColumns, blocks, scales + at, pitch);
      if (has_zeros) weights.load_zeros(rows, kDotColumns, blocks, zeros + at, pitch);
      for (int stream = 0; stream < kDotColumns; ++rows[stream++])
        for (int64_t i = 0; has_zeros && i < blocks.size(); i += kLanes<float>)
          spread_zeros(scales + at + stream * pitch + i, zeros + at + stream * pitch + i);
    }
    pass.scales = scales;
    pass.zeros = zeros;
    pass.blocks_of_stream = pitch;
  }
};

// By the rows that they take: 1, 2 and, where decoding is dear and registers allow, 4.
using DotProducts = void (*[3])(const QuantizedPass&);

// `next` is read after it, and may be the same again.
inline void stream_quantized(const Streams& streams, const Streams& next, int64_t rows,
                             const DotProducts& kernels, int64_t left_bytes, QuantizedPass pass,
                             const Scratch& scratch) {
  constexpr int64_t kBytesAtOnce = 4096;  // of each stream, which all rows then pass over
  const Quantized& weights = streams.weights;
  const char* const left = static_cast<const char*>(pass.left);
  float* const sums = pass.sums;
  pass.bytes = weights.bytes(streams.depth).size();
  pass.stride = weights.values.rows.stride[0];
  pass.lead = ceil_div(kLeadBytes / kDotColumns, pass.bytes);
  pass.depth_shift = weights.depth_shift;
  for (int stream = 0; stream < kDotColumns; ++stream)
    pass.next[stream] = uintptr_t(next.weights.line(next.column(stream, 0), next.depth.begin));
  const int64_t most = lesser<int64_t>(ceil_div(kBytesAtOnce, pass.bytes), 16);
  const int64_t length = streams.length, places = ceil_div(streams.columns.size(), kDotColumns);

  for (int64_t place = 0; place < places; place += pass.groups) {
    const bool left_over = place == length;
    pass.groups = left_over ? 1 : lesser(most, length - place);
    pass.turn = length - pass.lead - place;
    pass.sums_step = left_over ? 1 : length;
    for (int stream = 0; stream < kDotColumns; ++stream)
      pass.lines[stream] = weights.line(streams.column(stream, place), streams.depth.begin);
    if (weights.code != Code::int8) {
      streams.load_blocks(place, pass, static_cast<float*>(scratch.band));
      const bool last = place + pass.groups >= length;
      (last ? next : streams).request_blocks(last ? 0 : place + pass.groups, most);
    }
    for (int64_t row = 0; row < rows;) {
      const int size = rows - row >= 4 && kernels[2] ? 2 : rows - row >= 2;
      pass.left = left + row * left_bytes;
      pass.sums = sums + row * pass.sums_pitch + (left_over ? kDotColumns * length : place);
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
    static constexpr DotProducts kKernels = {
        quantized_dot_products<Decoded, 1>, quantized_dot_products<Decoded, 2>, [] {
          if constexpr (CKREG_VECTOR_BYTES == 64 && Decoded::kForm <= Word::pair)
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
