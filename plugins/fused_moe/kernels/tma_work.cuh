// The tiles of both products, in the one order in which the blocks of tma_layer.cuh claim them.
#pragma once

#include "ckreg/cuda/tma_scaled_mainloop.cuh"
#include "cuda_nonlinearity.cuh"
#include "cuda_passes.h"
#include "cuda_rounding.cuh"
#include "cuda_walk.cuh"

namespace fused_moe {

using namespace ckreg;
using namespace ckreg::cuda;

constexpr int kFewChoices = 32;  // which one warp puts in order as it goes

// A consumer has two boxes of weights. Under a gate they hold 64 gates and their ups, which then
// meet in one thread. Interleaved weights that are contiguous along N cannot be loaded so.
enum class Pairing { none, boxes, neighbours };

// A scale or a bias for each column of each expert.
struct PerColumn {
  const char* data;  // or null
  DType type;
  int64_t expert, column;  // strides
};

struct Product {
  CUtensorMap weights;
  PerColumn scale, bias;
  ScaleLayout blocks;  // of quantized weights
  Fp8Rows rounded;     // A, if it is fp8
  const char* a;
  char* e;
  uint32_t a_pitch;  // in bytes
  int64_t e_pitch;
  int n, k;           // n counts the result's columns
  int splits, depth;  // of K, and the most that one of them has
  Pairing pairing;
  bool transposed;       // whether the weights are contiguous along N
  int gate_step, to_up;  // among the weights' columns

  CKREG_INLINE int tile_width(int tile_n) const { return tile_n >> (pairing != Pairing::none); }

  // The weights' column at a place in the boxes of the tile that starts at `first`.
  CKREG_DEVICE int source(int first, int place) const {
    if (pairing == Pairing::none) return lesser(first + place, n - 1);
    const bool boxes = pairing == Pairing::boxes;
    const int result = boxes ? place / 128 * 64 + place % 64 : place / 2;
    return lesser(first + result, n - 1) * gate_step + (boxes ? place / 64 : place) % 2 * to_up;
  }
};

struct LayerParameter {
  Product products[2];
  CUtensorMap hidden;  // the second product's A
  Routing routing;
  Activation<float> activation;
  // The tiles claimed. Then, for each share and each split of the second product's K, the finished
  // tiles of the first product that it reads.
  uint32_t* counters;
};

struct Work {
  int steps;  // negative once the tiles have run out
  int product, expert;
  int m, rows, n, columns;
  int split, k_begin, k_end;
  bool alone;                   // whether its rows are all of the expert's
  uint32_t *finished, awaited;  // a counter, and what it must reach before the second product
};

// A whole warp calls these.
template <class Shape>
class LayerScheduler {
 public:
  // With few choices no kernel has sorted them. Each block does the same in its registers, and
  // lists the tokens in its own `few_tokens`.
  CKREG_DEVICE LayerScheduler(const LayerParameter& layer, int32_t* few_tokens) : layer_(layer) {
    const Routing& routing = layer.routing;
    if (routing.choices > kFewChoices) return;
    const int lane = threadIdx.x % 32;
    const int expert = lane < routing.choices ? routing.expert_of(lane) : -1;
    const unsigned alike = __match_any_sync(kWholeWarp, expert);
    const int leader = __ffs(alike) - 1, count = expert >= 0 && lane == leader ? __popc(alike) : 0;
    const int end = int(running_sum(count));
    own_ = {expert, end - count, end};
    const int row =
        __shfl_sync(kWholeWarp, own_.begin, leader) + __popc(alike & ((1u << lane) - 1));
    if (expert >= 0) few_tokens[row] = lane / routing.top_k;
    if (blockIdx.x == 0 && lane < routing.choices) routing.rows[lane] = expert < 0 ? -1 : row;
  }

  // Indices never decrease.
  CKREG_DEVICE Work locate(int64_t index) {
    const Routing& routing = layer_.routing;
    const bool few = routing.choices <= kFewChoices;
    const auto share_at = [&](int expert) {
      return few ? own_ : sorted_share(routing.starts, routing.experts, expert);
    };
#pragma unroll 1
    for (; product_ < 2; ++product_, walk_.first_share = 0) {
      const Product& product = layer_.products[product_];
      const TileShape shape{Shape::kTileM, product.tile_width(Shape::kTileN), kLeastWidth};
      const int64_t across = quotient(product.n + shape.n - 1, shape.n);
      const auto down = [](int rows) { return TileShape::across(rows, Shape::kTileM); };
      Share share;
      const int number = walk_.find(index, share, few ? 32 : routing.experts, share_at,
                                    [&](int rows) { return down(rows) * across * product.splits; });
      if (number < 0) continue;

      const int tall = int(down(share.end - share.begin));
      Tile tile;
      tile.cut(share.begin, share.end, product.n, shape, take_coordinate(index, tall * across));
      const int split = int(index), k_begin = split * product.depth;
      const int k_end = lesser(k_begin + product.depth, product.k);
      const Product& second = layer_.products[1];
      const int width = layer_.products[0].tile_width(Shape::kTileN);
      const int fed = product_ ? split : quotient(int(tile.n), second.depth);
      return {.steps = (k_end - k_begin + Shape::kStep - 1) / Shape::kStep,
              .product = product_,
              .expert = share.expert,
              .m = int(tile.m),
              .rows = tile.rows,
              .n = int(tile.n),
              .columns = tile.columns,
              .split = split,
              .k_begin = k_begin,
              .k_end = k_end,
              .alone = tall == 1,
              .finished = layer_.counters + 1 + int64_t(number) * second.splits + fed,
              .awaited = uint32_t(tall * quotient(k_end - k_begin + width - 1, width))};
    }
    return {.steps = -1};
  }

 private:
  const LayerParameter& layer_;
  Share own_;
  Walk walk_;
  int product_ = 0;
};

// For each column of a tile's boxes. It lives in shared memory.
template <class Shape>
struct Affines {
  float scale[Shape::kTileN], bias[Shape::kTileN];

  // A whole warp calls this.
  CKREG_DEVICE void read(const Product& product, const Work& work) {
    constexpr int kEach = Shape::kTileN / 32;
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int is_bias = 0; is_bias < 2; ++is_bias) {
      const PerColumn& from = is_bias ? product.bias : product.scale;
      float values[kEach];
#pragma unroll
      for (float& value : values) value = is_bias ? -0.f : 1;
      if (from.data && !(is_bias && work.split))
        visit_dtype<true>(from.type, [&]<class D>(D) {
          const D* const first = reinterpret_cast<const D*>(from.data) + work.expert * from.expert;
#pragma unroll
          for (int i = 0; i < kEach; ++i)
            if constexpr (!std::is_integral_v<D>)
              values[i] =
                  convert<float>(first[product.source(work.n, lane + 32 * i) * from.column]);
        });
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        (is_bias ? bias : scale)[lane + 32 * i] = values[i] * (is_bias ? 1 : Shape::kWeightScale);
    }
  }
};

}  // namespace fused_moe
