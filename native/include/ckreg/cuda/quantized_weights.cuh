// Quantized weights in shared memory, dequantized in registers to be the matrix instruction's
// operand.
#pragma once

#include "ckreg/cuda/mma.cuh"
#include "ckreg/cuda/weight_blocks.cuh"

namespace ckreg::cuda {

// A thread's share of `kBoxes` boxes: two columns of each, a quarter of a step at a time.
template <class T, class Block, int kBoxes>
class QuantizedWeights {
 public:
  using Fragments = uint32_t[kBoxes][2][4];  // for each 16 of K

  template <int kLines>
  CKREG_DEVICE QuantizedWeights(const BlockScales<kLines>& scales, int first_box)
      : layout_(scales.layout),
        k_(scales.k_begin + (kScalesSums ? 0 : 32 * lane())),
        k_last_(scales.k_last) {
    const int line = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kFetched; ++i) {
      const int column = kScalesSums ? lane() % kColumns : i;
      first_[i] = scales.first[(first_box + column / 2) * kBoxRows + line + column % 2 * 8];
    }
    own_ = remembered(line * kLine +
                      (kPacked ? line / 2 % 4 * kChunkBytes : line % 8 * kChunkBytes + 2 * lane()));
    byte_ = remembered(lane());
    fetch();
  }

  CKREG_DEVICE void start_step() {
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kFetched; ++i)
      any |= fetched_[i].words[0], ready_[i] = fetched_[i].ready(layout_.type);
    large_ = kMxfp4 && __any_sync(kWholeWarp, any & 128);
    if constexpr (kScalesSums) {
      const Block own = ready_[0];
#pragma unroll
      for (int i = 0; i < 2 * kColumns; ++i)
        ready_[i / 2].words[i % 2] = __shfl_sync(kWholeWarp, own.words[i % 2], i / 2, 4);
    }
    fetch();
  }

  CKREG_DEVICE void load(uint32_t boxes, int quarter) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int line = i / 2 * kBoxBytes + i % 2 * 8 * kLine;
      uint32_t (&words)[4] = loaded_[i];
      if constexpr (kPacked) {
        load_chunk(words, ((boxes + own_) ^ quarter * kChunkBytes) + line);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          asm volatile(
              "ld.shared.u16 %0, [%1];"
              : "=r"(words[j])
              : "r"(((boxes + own_) ^ (2 * quarter + j / 2) * kChunkBytes) + line + j % 2 * 8));
      }
    }
  }

  CKREG_DEVICE void decode(Fragments& fragments, int quarter) const {
    Block blocks[kColumns];
    const auto each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i)
        function(place(fragments, i), blocks[i / 4], loaded_[i / 4][i % 4]);
    };
#pragma unroll
    for (int i = 0; i < kColumns * Block::kWords; ++i)
      blocks[i % kColumns].words[i / kColumns] =
          __shfl_sync(kWholeWarp, ready_[i % kColumns].words[i / kColumns], quarter, 4);
    each([&](uint32_t& pair, const Block& block, uint32_t word) {
      pair = block.decode(word, byte_);
    });
    finish(each);
  }

  // A whole step of 4-bit weights, for so few rows that decoding takes most of the time. mma.sync
  // takes the rows from registers, where K can be in any order. So each lane decodes its own
  // quarter of the step, whole words at a time, and the rows follow suit. Its sums lie as wgmma's
  // do.
  template <int kRows, int kSize>
  CKREG_DEVICE void multiply_few(float (&sums)[kBoxes][kSize], uint32_t a, int line_bytes,
                                 uint32_t boxes) {
    float products[kBoxes][kRows / 2] = {};
    load(boxes, byte_);
    a += byte_ / 2 * line_bytes + chunk_offset(threadIdx.x % 32 / 4, byte_ % 2 * 4);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t rows[kRows / 8][4];
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i)
        load_chunk(rows[i], (a ^ word * kChunkBytes) + 8 * i * kLineBytes);
      Fragments fragments;
      const auto each = [&](auto function) {
#pragma unroll
        for (int i = 0; i < 4 * kColumns; ++i) function(place(fragments, i), ready_[i / 4], i);
      };
      each([&](uint32_t& pair, const Block& block, int i) {
        pair = block.decode_apart(loaded_[i / 4][word], i % 4);
      });
      finish(each);
#pragma unroll
      for (int i = 0; i < 2 * kRows / 8; ++i) {
        const int half = i / (kRows / 8), eighth = i % (kRows / 8);
        const uint32_t low = rows[eighth][half], high = rows[eighth][half + 2];
        const uint32_t even = __byte_perm(low, high, 0x5410), odd = __byte_perm(low, high, 0x7632);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box)
          mma<T>((kScalesSums ? products[box] : sums[box]) + 4 * eighth, fragments[box][half], even,
                 odd);
      }
    }
    if constexpr (kScalesSums) {
#pragma unroll
      for (int i = 0; i < kBoxes * kRows / 2; ++i)
        sums[i % kBoxes][i / kBoxes] +=
            products[i % kBoxes][i / kBoxes] * ready_[i % kBoxes * 2 + i / kBoxes / 2 % 2].scale();
    }
  }

 private:
  // Of pair i % 4 of column i / 4.
  static CKREG_DEVICE uint32_t& place(Fragments& fragments, int i) {
    return fragments[i / 8][i / 2 % 2][i / 4 % 2 + i % 2 * 2];
  }

  template <class Each>
  CKREG_DEVICE void finish(Each each) const {
    if constexpr (kMxfp4) {
      if (large_)
        each([](uint32_t& pair, const Block& block, auto) { pair = block.enlarged(pair); });
      if constexpr (std::is_same_v<T, Half>)
        each(
            [](uint32_t& pair, const Block&, auto) { pair = scaled<T>(as_pair<BFloat>(pair), 1); });
    }
  }

  static CKREG_DEVICE void load_chunk(uint32_t (&words)[4], uint32_t address) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }

  static constexpr int kColumns = 2 * kBoxes, kLine = kScaleStep * Block::kBits / 8;
  static constexpr bool kPacked = Block::kBits == 4, kMxfp4 = std::is_same_v<Block, Mxfp4Block>;
  // Where a step is one block, each lane fetches for one column instead.
  static constexpr bool kScalesSums = std::is_same_v<Block, Int4Step<T>>;
  static constexpr int kFetched = kScalesSums ? 1 : kColumns;

  static CKREG_DEVICE int lane() { return threadIdx.x % 4; }

  // Each lane takes the block of one quarter of the step. Past the end of K its scale is zero.
  CKREG_DEVICE void fetch() {
    const uint32_t along = (k_ >> layout_.k_shift) * layout_.k;
#pragma unroll
    for (Block& block : fetched_) block = {};
    if (k_ <= k_last_) {
#pragma unroll
      for (int i = 0; i < kFetched; ++i) fetched_[i].fetch(layout_, first_[i] + along);
    }
    k_ += kScaleStep;
  }

  const ScaleLayout layout_;
  int k_, k_last_;
  uint32_t first_[kFetched], own_, byte_, loaded_[kColumns][4];
  Block fetched_[kFetched], ready_[kColumns];
  bool large_;
};

}  // namespace ckreg::cuda
