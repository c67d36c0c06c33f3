// Loads a block of a quantized operand into scratch memory, as its values in float32 or as words.
// Any strides will do. A range of K starts at a multiple of kFormatDepth.
#pragma once

#include "ckreg/cpu/decode.h"
#include "ckreg/cpu/lines.h"

namespace ckreg::cpu::inline CKREG_ISA {

// A quantized operand in one batch, or one of plain int8. Rows are M or N, and columns are K.
class Quantized {
 public:
  Quantized(const Tile& tile, const Operand& operand, int64_t batch)
      : values(tile.matrix(operand.first, operand.axis, kK, batch)) {
    if (!operand.is_blocked()) return;
    const Format format = tile.problem->format(operand.axis == kM ? kA : kB);
    code = format.op == Op::fp8     ? Code::fp8
           : format.op == Op::mxfp4 ? Code::mxfp4
           : format.has_zeros       ? Code::int4_with_zeros
                                    : Code::int4;
    scales = tile.matrix(operand.first + 1, operand.axis, kK, batch);
    if (format.has_zeros) zeros = tile.matrix(operand.first + 2, operand.axis, kK, batch);
    packing = format.is_packed();
    row_shift = __builtin_ctzll(format.rows);
    if (format.depth < values.columns.extent[0]) depth_shift = __builtin_ctzll(format.depth);
  }

  Matrix values, scales{}, zeros{};
  Code code = Code::int8;
  int packing = 0;                      // from K to bytes, as a shift
  int row_shift = 0, depth_shift = 62;  // to blocks

  Range bytes(Range depth) const { return {depth.begin >> packing, depth.end >> packing}; }
  Range blocks(Range depth) const { return shifted(depth, depth_shift); }
  static Range shifted(Range range, int shift) {
    return {range.begin >> shift, ((range.end - 1) >> shift) + 1};
  }

  const char* line(int64_t row, int64_t k) const {
    return values.base + row * values.rows.stride[0] + (k >> packing) * values.columns.stride[0];
  }

  // A line of float32 for each row, padded with finite numbers to a whole vector.
  void load_scales(const int64_t* rows, int count, Range range, float* to, int64_t pitch) const {
    load(scales, rows, count, range, to, pitch);
    if (code != Code::mxfp4) return;
    each_byte(count, range, to, pitch, [](Vec<int32_t> byte) {
      return bits_as<Vec<float>>(byte == 0 ? splat(1 << 22) : byte << 23);
    });
  }

  void load_zeros(const int64_t* rows, int count, Range range, float* to, int64_t pitch) const {
    load(zeros, rows, count, range, to, pitch);
    each_byte(count, range, to, pitch,
              [](Vec<int32_t> byte) { return __builtin_convertvector(byte, Vec<float>); });
  }

  // A vector of bytes from each row, transposed. Those past `end` are zero.
  CKREG_INLINE void load_square(const int64_t* rows, int64_t k, int64_t end, Lanes* square) const {
    const int64_t pitch = values.rows.stride[0], count = (end - k) >> packing;
    const char* const first = line(0, k);
    if (values.columns.stride[0] == 1 && count >= int64_t(sizeof(Lanes))) {
      CKREG_UNROLL
      for (int i = 0; i < kLanes<float>; ++i) square[i] = load_as<Lanes>(first + rows[i] * pitch);
    } else {
      Lanes edge[kLanes<float>];
      load_edge(first, rows, lesser<int64_t>(count, sizeof(Lanes)), edge);
      CKREG_UNROLL
      for (int i = 0; i < kLanes<float>; ++i) square[i] = edge[i];
    }
    transpose<uint32_t>(square);
  }

 private:
  void load(const Matrix& matrix, const int64_t* rows, int count, Range range, float* to,
            int64_t pitch) const {
    int64_t offsets[16];
    for (int i = 0; i < count; ++i) offsets[i] = (rows[i] >> row_shift) * matrix.rows.stride[0];
    load_lines<float>({matrix, offsets, count, range}, to, pitch);
  }

  // Bytes were loaded as if they had a sign.
  static CKREG_INLINE void each_byte(int count, Range range, float* to, int64_t pitch, auto body) {
    for (int line = 0; line < count; ++line, to += pitch)
      for (int64_t i = 0; i < range.size(); i += kLanes<float>)
        store(to + i, body(__builtin_convertvector(cpu::load(to + i), Vec<int32_t>) & 255));
  }

  __attribute__((noinline)) void load_edge(const char* first, const int64_t* rows, int count,
                                           Lanes* to) const {
    const int64_t step = values.columns.stride[0];
    for (int i = 0; i < kLanes<float>; ++i) {
      const char* const from = first + rows[i] * values.rows.stride[0];
      to[i] = step == 1 ? bits_as<Lanes>(load_first<Bytes>(from, count)) : Lanes{};
      for (int j = 0; step != 1 && j < count; ++j)
        reinterpret_cast<char*>(to + i)[j] = from[j * step];
    }
  }
};

// The last row is repeated to fill a vector.
CKREG_INLINE void list_rows(Range range, int64_t first, int64_t* rows) {
  for (int i = 0; i < kLanes<float>; ++i) rows[i] = lesser(first + i, range.end - 1);
}

// The scales and zeros of a vector of rows, over one K tile: a vector for each block.
struct BlocksAcross {
  static constexpr int kMost = greater(kMaxPackedDepth, kMaxRoundedDepth) / 32;
  Vec<float> scales[kMost], zeros[kMost];

  void load(const Quantized& operand, const int64_t* rows, Range blocks) {
    constexpr int kSide = kLanes<float>;
    for (int64_t at = 0; at < blocks.size(); at += kSide) {
      const Range some = blocks.from(blocks.begin + at, kSide);
      operand.load_scales(rows, kSide, some, reinterpret_cast<float*>(scales + at), kSide);
      turn(scales + at);
      if (operand.code != Code::int4_with_zeros) continue;
      operand.load_zeros(rows, kSide, some, reinterpret_cast<float*>(zeros + at), kSide);
      turn(zeros + at);
    }
  }

 private:
  __attribute__((noinline)) static void turn(Vec<float>* square) { transpose<float>(square); }
};

// The value of word j. The zero is taken off in float32, where any byte is exact.
template <Code kCode>
CKREG_INLINE Vec<float> dequantize(Lanes raw, int j, Vec<float> zero, Vec<float> scale) {
  using Decoded = Decoder<kCode, Word::single>;
  const auto x = bits_as<Vec<float>>(Decoded::word(raw, j));
  if constexpr (kCode == Code::int4)
    return multiply_add(x, splat(Decoded::kUnit), 8 - zero) * scale;
  return x * Decoded::kUnit * scale;
}

template <class Body>
CKREG_INLINE void with_float_code(Code code, Body body) {
  if (code == Code::fp8) return body.template operator()<Code::fp8>();
  if (code == Code::mxfp4) return body.template operator()<Code::mxfp4>();
  body.template operator()<Code::int4>();
}

// Writes a vector of rows of a panel. A last lane of the bytes is written whole.
template <Code kCode>
void dequantize_columns(const Quantized& operand, const int64_t* rows, Range depth, float* to,
                        int64_t pitch) {
  constexpr int kDepth = Decoder<kCode, Word::single>::kDepth;
  const Range blocks = operand.blocks(depth);
  const bool has_zeros = operand.code == Code::int4_with_zeros;
  const int shift = operand.depth_shift;
  BlocksAcross across;
  across.load(operand, rows, blocks);
  for (int64_t k = depth.begin; k < depth.end;) {
    Lanes square[kLanes<float>];
    operand.load_square(rows, k, depth.end, square);
    const int64_t lanes = lesser<int64_t>(kLanes<float>, ceil_div(depth.end - k, kDepth));
#pragma GCC unroll 1
    for (int i = 0; i < lanes; ++i, k += kDepth) {
      const int64_t block = (k >> shift) - blocks.begin;
      const Vec<float> scale = across.scales[block];
      const Vec<float> zero = has_zeros ? across.zeros[block] : splat(8.0f);
      const Lanes raw = square[i];
      CKREG_UNROLL
      for (int j = 0; j < kDepth; j += kPerWord, to += pitch) {
        Vec<float> word = dequantize<kCode>(raw, j, zero, scale);
#if CKREG_PAIRED
        // Only fp8 may end within a pair, and its scale may be infinite.
        const bool alone = kCode == Code::fp8 && k + j + 1 == depth.end;
        word = pair_across(word, alone ? Vec<float>{} : dequantize<kCode>(raw, j + 1, zero, scale));
#endif
        if (k + j < depth.end) store(to, word);
      }
    }
  }
}

// Vectors run along K. The last is padded with zeros.
inline void dequantize_lines(const Quantized& operand, Range range, Range depth, float* to,
                             int64_t pitch) {
  const int64_t step = operand.values.columns.stride[0];
  const int packing = operand.packing;
  const auto lane = tabulate<Vec<int32_t>, [](int i) { return i; }>();
  for (int64_t row = range.begin; row < range.end; ++row, to += pitch) {
    Vec<float> scales{}, zeros = splat(8.0f);
    Range loaded{};
    for (int64_t k = depth.begin; k < depth.end; k += kLanes<float>) {
      const int64_t block = k >> operand.depth_shift;
      if (block >= loaded.end) {
        loaded = operand.blocks(depth).from(block, kLanes<float>);
        operand.load_scales(&row, 1, loaded, reinterpret_cast<float*>(&scales), 0);
        if (operand.code == Code::int4_with_zeros)
          operand.load_zeros(&row, 1, loaded, reinterpret_cast<float*>(&zeros), 0);
      }
      const int count = lesser<int64_t>(kLanes<float>, depth.end - k);
      const auto* const from = reinterpret_cast<const int8_t*>(operand.line(row, k));
      auto raw = step == 1 ? load_widened<Wrapping, DType::i8>(from, count >> packing)
                           : gather<Wrapping, DType::i8>(from, step, count >> packing);
      if (packing)
        raw = shuffle<[](int i) { return i / 2; }>(raw, raw) >> bits_as<Lanes>(lane % 2 * 4);
      with_float_code(operand.code, [&]<Code kCode>() {
        const Vec<float> x = dequantize<kCode>(raw, 0, splat(zeros[block - loaded.begin]),
                                               splat(scales[block - loaded.begin]));
        store(to + k - depth.begin, lane < count ? x : Vec<float>{});
      });
    }
  }
}

}  // namespace ckreg::cpu::inline CKREG_ISA
