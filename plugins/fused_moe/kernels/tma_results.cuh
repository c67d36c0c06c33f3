// How a consumer of tma_layer.cuh turns its sums into the activation, or into the experts' results.
#pragma once

#include "tma_work.cuh"

namespace fused_moe {

template <class Shape>
struct LayerEpilogue {
  using T = typename Shape::Element;
  using Sums = typename Mainloop<Shape>::Sums;
  static_assert(Shape::kBlocks == 2 && !(Shape::kFp8 && Shape::kPingpong));
  // Rows are finished a piece at a time, and change order in shared memory a lot at a time.
  static constexpr int kPiece = 16, kLot = 32;
  static constexpr int kBlockBytes = kLot * kLineBytes, kStagingBytes = 2 * kBlockBytes;

  char* staging;
  int consumer, first_box;

  CKREG_DEVICE int first_column(const Product& product) const {
    return product.tile_width(first_box * kBoxRows);
  }

  CKREG_DEVICE void store(const Sums& sums, const LayerParameter& layer, const Work& work,
                          const Affines<Shape>& affines) const {
    const Activation<float>& f = layer.activation;
    if (work.product && layer.products[1].splits == 1) {
      store_as<Form::terms>(sums, layer, work, affines);
    } else if (!work.product && f.is_swiglu) {
      store_as<Form::swiglu>(sums, layer, work, affines);
    } else {
      store_as<Form::any>(sums, layer, work, affines);
    }
  }

 private:
  // The tensor cores wait for the epilogue, so the two usual forms have unrolled code of their own.
  enum class Form { terms, swiglu, any };

  template <Form kForm>
  CKREG_DEVICE void store_as(const Sums& sums, const LayerParameter& layer, const Work& work,
                             const Affines<Shape>& affines) const {
    const int which = kForm == Form::any ? work.product : kForm == Form::terms;
    const Product& product = layer.products[which];
    const Activation<float>& f = layer.activation;
    const bool gated = kForm == Form::swiglu || (!which && f.gated);
    const bool neighbours = !Shape::kScaled && gated && product.pairing == Pairing::neighbours;
    const int thread = threadIdx.x % kWarpgroup, warp = thread / 32, lane = thread % 32;
    const int rows = work.rows, half = lane / 8 % 2;

    const int own = first_box * kBoxRows + warp * 16 + lane / 4;
    float scale[4], bias[4];
    const auto read_affines = [&] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = own + i / 2 * kBoxRows + i % 2 * 8;
        scale[i] = affines.scale[column], bias[i] = affines.bias[column];
      }
    };
    if (kForm != Form::any) read_affines();
    const uint32_t staged = remembered(
        chunk_offset(lane / 16 * 8 + lane % 8, neighbours ? 4 * half + warp : 2 * warp + half));
    // On the way out a thread takes the same chunk of every 16th row.
    const int line = remembered(thread / 8), column = first_column(product) + thread % 8 * 8;
    const uint32_t leaving = remembered(chunk_offset(line, thread % 8));
    const bool inside[2] = {column < work.columns, !gated && column + kBoxRows < work.columns};
    char* to = product.e + (work.m + line) * product.e_pitch + int64_t(work.n + column) * sizeof(T);

#pragma unroll(kForm == Form::any ? 1 : Shape::kTileM / kPiece)
    for (int row = 0; row < Shape::kTileM; row += kPiece) {
      float x[2][8];
      visit_constant<0, Shape::kTileM / kPiece>(row / kPiece, [&](auto piece) {
#pragma unroll
        for (int i = 0; i < 16; ++i) x[i / 8][i % 8] = sums[i / 8][piece * 8 + i % 8];
      });
      if (kForm == Form::any) read_affines();  // no register is free to keep them
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int place = i / 8 * 2 + i / 2 % 2;
        x[i / 8][i % 8] = fmaf(x[i / 8][i % 8], scale[place], bias[place]);
      }
      if (kForm == Form::any && which) {
        store_partial(x, layer, work, row);
        if (row + kPiece >= rows) break;
        continue;
      }
      if (neighbours) separate(x);
      if (kForm == Form::swiglu) f.apply_swiglu(x[0], x[1]);
      if (kForm == Form::any) activate(x, f);

      const bool rounds = Shape::kFp8 && !which;
      if (row % kLot == 0 && !rounds) sync_warpgroup(consumer);  // the last lot has left
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        if (block && gated) break;
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(x[block][2 * i], x[block][2 * i + 1]);
        store_matrices_transposed(
            shared_address(staging) + staged + block * kBlockBytes + row % kLot * kLineBytes,
            pairs);
      }
      if ((row + kPiece) % kLot) continue;
      if (rounds) {
        round_lot(layer.products[1].rounded, work, row + kPiece - kLot, gated);
        if (row + kPiece >= rows) break;
        continue;
      }

      sync_warpgroup(consumer);
#pragma unroll
      for (int down = 0; down < kLot; down += 16, to += 16 * product.e_pitch) {
        const char* const from = staging + leaving + down * kLineBytes;
        const uint4 chunks[2] = {
            *reinterpret_cast<const uint4*>(from),
            gated ? uint4{} : *reinterpret_cast<const uint4*>(from + kBlockBytes)};
#pragma unroll
        for (int block = 0; block < 2; ++block)
          if (inside[block] && row + kPiece - kLot + down + line < rows)
            __stwb(reinterpret_cast<uint4*>(to + block * kLineBytes), chunks[block]);
      }
      if (row + kPiece >= rows) break;
    }
  }

  // Under a gate a block of 128 columns is half in each consumer's buffer, so they share the work.
  CKREG_DEVICE void round_lot(const Fp8Rows& to, const Work& work, int first_row,
                              bool gated) const {
    const auto sync_consumers = [] { asm volatile("bar.sync 3, 256;" ::: "memory"); };
    const int thread = threadIdx.x - kWarpgroup, line = thread / 16, chunk = thread % 16;
    const char* const from = staging - consumer * kStagingBytes + chunk_offset(line, chunk % 8) +
                             chunk / 8 * (gated ? kStagingBytes : kBlockBytes);
    sync_consumers();
#pragma unroll 1
    for (int block = 0; block < (gated ? 1 : 2); ++block) {
      const int column = block * kScaleStep + chunk * 8;
#pragma unroll
      for (int down = 0; down < kLot; down += 16) {
        const int row = first_row + down + line;
        to.store<T>(
            *reinterpret_cast<const uint4*>(from + block * kStagingBytes + down * kLineBytes),
            work.m + row, work.n + column, row < work.rows && column < work.columns);
      }
    }
    sync_consumers();
  }

  static CKREG_DEVICE void activate(float (&x)[2][8], const Activation<float>& f) {
    // Without a gate both blocks take their turn, in one copy of the code.
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      f.apply<true>(x[0], x[1]);
      if (f.gated) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float done = x[0][i];
        x[0][i] = x[1][i], x[1][i] = done;
      }
    }
  }

  // A warp's 16 columns of a block are eight gates, each followed by its up. Afterwards x[0] has
  // the gates and x[1] the ups, with the two blocks where the two eights of columns were.
  static CKREG_DEVICE void separate(float (&x)[2][8]) {
    const int lane = threadIdx.x % 32, late = lane / 16;
    const int source = (lane / 4 * 2 % 8 + late) * 4 + lane % 4;
    const bool odd = lane / 4 % 2;
#pragma unroll
    for (const int i : {0, 1, 4, 5}) {
      float gates[2], ups[2];
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const float low = x[block][i], high = x[block][i + 2];
        const float one = __shfl_sync(kWholeWarp, odd ? high : low, source);
        const float other = __shfl_sync(kWholeWarp, odd ? low : high, source ^ 4);
        gates[block] = late ? other : one, ups[block] = late ? one : other;
      }
      x[0][i] = gates[0], x[0][i + 2] = gates[1], x[1][i] = ups[0], x[1][i + 2] = ups[1];
    }
  }

  // In float32, straight from the registers. Each eight lanes fill a sector.
  CKREG_DEVICE void store_partial(const float (&x)[2][8], const LayerParameter& layer,
                                  const Work& work, int first_row) const {
    const Product& product = layer.products[1];
    const int lane = threadIdx.x % 32, row = first_row + lane % 4 * 2;
    const int column = first_box * kBoxRows + threadIdx.x / 32 % 4 * 16 + lane / 4;
    char* const corner =
        product.e + int64_t(work.n + column) * sizeof(float) +
        (int64_t(work.split) * layer.routing.choices + work.m + row) * product.e_pitch;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int down = i / 4 % 2 * 8 + i % 2, across = i / 8 * kBoxRows + i / 2 % 2 * 8;
      if (row + down < work.rows && column + across < work.columns)
        __stwb(reinterpret_cast<float*>(corner + down * product.e_pitch) + across, x[i / 8][i % 8]);
    }
  }
};

}  // namespace fused_moe
