// The layer on Hopper's TMA core. One persistent kernel computes both products, so the weights keep
// streaming where one ends and the other begins: a tile of the second waits only for its own rows.
//
//   scheduler warp -> work -> producers -> stages -> two consumers (wgmma) -> scheduler warp
#pragma once

#include <cmath>

#include "ckreg/kernel.h"
#include "tma_loaders.cuh"
#include "tma_results.cuh"

namespace fused_moe {

struct RaggedMatrices {
  static constexpr bool kFlat = true, kRagged = true;
};

template <class Params, class T>
using LayerShape = TmaShape<Params, T, RaggedMatrices>;

template <class Shape>
struct LayerMemory {
  static constexpr int kWorks =
      Shape::kScaled && !Shape::kPingpong ? 3 : 4;  // room is short for scales

  Stage<Shape> stages[Shape::kStages];
  char staging[2][LayerEpilogue<Shape>::kStagingBytes];
  typename Shape::Scales scales[Shape::kStages];
  int32_t few_tokens[kFewChoices];
  Work works[kWorks];
  typename Shape::ColumnScales b_scales[kWorks];
  Affines<Shape> affines[kWorks];
  Barrier full[Shape::kStages], empty[Shape::kStages];
  Barrier placed[kWorks], affines_read[kWorks], stored[kWorks], done[kWorks];
  Barrier wanted, turn[2];
};

template <class Params, class T>
static __global__ void __launch_bounds__(kTmaThreads, 1)
    layer_kernel(const __grid_constant__ LayerParameter layer) {
  using Shape = LayerShape<Params, T>;
  static_assert(Shape::kCluster == 1 && Params::blocks == 1);
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<LayerMemory<Shape>*>(bytes);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Mainloop<Shape> ring{memory.stages, memory.full, memory.empty, memory.scales};
  PipelineState<memory.kWorks> at;
  const auto for_each_work = [&](auto visit) CKREG_INLINED {
#pragma unroll 1
    for (;; at.next()) {
      memory.placed[at.index].wait(at.phase);
      const Work& work = memory.works[at.index];
      if (work.steps < 0) break;
      visit(work, layer.products[work.product]);
    }
  };
  const auto arrive = [&](Barrier& barrier) {
    __syncwarp();
    if (lane == 0) barrier.arrive();
  };

  let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : memory.full) barrier.init(kArrivals<Shape>);
    for (Barrier& barrier : memory.empty) barrier.init(Shape::kPingpong ? 4 : 8);
    for (Barrier& barrier : memory.placed) barrier.init(1);
    for (Barrier& barrier : memory.affines_read) barrier.init(1);
    for (Barrier& barrier : memory.stored) barrier.init(8);
    for (Barrier& barrier : memory.done) barrier.init(3);
    for (Barrier& barrier : memory.turn) barrier.init(4);
    memory.wanted.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();

  if (warp >= 4) {
    // Consumers.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kConsumerRegisters));
    const int consumer = warp / 4 - 1, first_box = Shape::kPingpong ? 0 : consumer * Shape::kBlocks;
    const LayerEpilogue<Shape> epilogue{memory.staging[consumer], consumer, first_box};
    uint32_t turn_phase = consumer ^ 1;  // the first consumer starts
    const auto pass_turn = [&] {
      if (Shape::kPingpong && lane == 0) memory.turn[consumer ^ 1].arrive();
    };
    if constexpr (Shape::kFp8) Fp8Mainloop<Shape>{ring, first_box}.begin_turns();
    for_each_work([&](const Work& work, const Product& product) CKREG_INLINED {
      if (Shape::kPingpong && at.index % 2 != consumer) {
        ring.at.skip(work.steps);
      } else {
        // Past the last column it only passes the stages on, as cheaply as it can.
        const bool idle = epilogue.first_column(product) >= work.columns;
        const int rows = idle ? 1 : work.rows;
        typename Mainloop<Shape>::Sums sums = {};
        pin(sums);
        if (Shape::kPingpong) memory.turn[consumer].wait(turn_phase), turn_phase ^= 1;
        if constexpr (Shape::kScaled) {
          ScaledMainloop<Shape>{ring}.multiply(sums, rows, work.steps, first_box,
                                               memory.b_scales[at.index], work.alone);
          pass_turn();
        } else if (product.transposed) {
          ring.template multiply_in<false, true>(sums, rows, work.steps, first_box, pass_turn);
        } else {
          ring.template multiply_in<false, false>(sums, rows, work.steps, first_box, pass_turn);
        }
        pin(sums);
        memory.affines_read[at.index].wait(at.phase);
        if (!idle || Shape::kFp8) epilogue.store(sums, layer, work, memory.affines[at.index]);
      }
      arrive(memory.stored[at.index]);
    });
    if constexpr (Shape::kFp8) Fp8Mainloop<Shape>{ring, first_box}.end_turns();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kProducerRegisters));
    if (warp == 0) {
      // The scheduler. Even a block's first tile is claimed, so that none is ever left to a block
      // that cannot start until those that wait for it have ended.
      LayerScheduler<Shape> scheduler(layer, memory.few_tokens);
      // While it waits it tells the other blocks of finished tiles, so that the consumers need not
      // wait for their stores to land.
      PipelineState<memory.kWorks> oldest;
      int unreported = 0;
      const auto report_until = [&](auto ready) {
        do {
          if (!unreported || !memory.stored[oldest.index].wait_briefly(oldest.phase, 0)) continue;
          if (const Work& work = memory.works[oldest.index]; work.product == 0 && lane == 0)
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(work.finished) : "memory");
          oldest.next(), --unreported;
        } while (!ready());
      };
      wait_for_previous_kernel();
#pragma unroll 1
      for (uint32_t phase = 0;; phase ^= 1, at.next()) {
        const uint32_t claim = lane == 0 ? atomicAdd(layer.counters, 1) : 0;
        const Work work = scheduler.locate(__shfl_sync(kWholeWarp, claim, 0));
        if (unreported == memory.kWorks) report_until([&] { return unreported < memory.kWorks; });
        memory.done[at.index].wait(at.phase ^ 1);
        if (lane == 0) memory.works[at.index] = work;
        const Product& product = layer.products[work.product];
        if constexpr (Shape::kScaled)
          memory.b_scales[at.index].place(product.blocks, work.expert, work.k_begin, work.k_end,
                                          [&](int place) { return product.source(work.n, place); });
        arrive(memory.placed[at.index]);
        if (work.steps < 0) break;
        if constexpr (Shape::kScaled) memory.b_scales[at.index].prefetch();
        memory.affines[at.index].read(product, work);
        arrive(memory.affines_read[at.index]);
        ++unreported;
        report_until([&] { return memory.wanted.wait_briefly(phase, 300); });
      }
      report_until([&] { return !unreported || memory.works[oldest.index].product; });
    } else if (warp == 1) {
      if (elect_one())
        for (const Product& product : layer.products) prefetch_map(&product.weights);
      for_each_work([&](const Work& work, const Product& product) {
        load_weights(ring, product, work, memory.b_scales[at.index],
                     [&] { arrive(memory.wanted); });
        arrive(memory.done[at.index]);
      });
    } else {
      const bool few = layer.routing.choices <= kFewChoices;
      for_each_work([&](const Work& work, const Product&) {
        load_rows(ring, layer, work, few ? memory.few_tokens : layer.routing.tokens);
        arrive(memory.done[at.index]);
      });
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

template <class Params, class T>
class TmaLayer final : public Kernel {
  using Shape = LayerShape<Params, T>;

 public:
  TmaLayer(const Problem& up, const Trailer& rest)
      : layer_(rest.layer), problems_{up, rest.down}, passes_(rest.down, layer_, arena_) {
    for (const Problem& problem : problems_) Shape::validate(problem, true);
    require(!Shape::kFp8 || layer_.activations == Op::fp8,
            "this instance rounds the tokens to fp8, and the code of what is asked is ",
            layer_.activations);
    const Group down = rest.down.group(0);
    const int64_t experts = down.extent(kBatch), choices = down.extent(kM);
    const int64_t hidden = down.extent(kN), intermediate = down.extent(kK);
    const int width = Shape::kTileN >> (layer_.nonlinearity.gate != Gate::none);
    // A split is whole steps, and whole tiles of the first product.
    depth_ = int(
        round_up(ceil_div(intermediate, rest.down.header->k_batch), greater(width, Shape::kStep)));
    splits_ = int(ceil_div(intermediate, depth_));
    term_type_ = splits_ > 1 ? DType::f32 : up.dtype(0);
    hidden_pitch_ = round_up(intermediate * Shape::kASize, kLineBytes),
    term_pitch_ = round_up(hidden, kTmaStep);
    counter_count_ = 1 + (choices <= kFewChoices ? choices : experts) * splits_;
    counters_ = arena_.reserve(counter_count_, sizeof(uint32_t));
    hidden_ = arena_.reserve(choices, hidden_pitch_);
    if (Shape::kFp8) {
      x_pitch_ = round_up(hidden, kLineBytes);
      x_ = arena_.reserve(layer_.tokens, x_pitch_);
      x_scales_ = arena_.reserve(layer_.tokens, x_pitch_ / kScaleStep * sizeof(float));
      hidden_scales_ = arena_.reserve(choices, hidden_pitch_ / kScaleStep * sizeof(float));
    }
    terms_ = arena_.reserve(choices * splits_, term_pitch_ * size_of(term_type_));

    const int64_t down_tiles = lesser(choices, ceil_div(choices, Shape::kTileM) + experts);
    const int64_t across =
        ceil_div(intermediate, width) + ceil_div(hidden, Shape::kTileN) * splits_;
    blocks_ = int(lesser<int64_t>(down_tiles * across, multiprocessors(up)));
    allow_shared_memory(up, kKernel, kBytes);
  }

  int64_t workspace_bytes() const override { return arena_.bytes(); }

  void launch(const Buffers& buffers) const override {
    const DeviceScope scope(problems_[0]);
    const auto stream = static_cast<cudaStream_t>(buffers.stream);
    const uint64_t* const given = buffers.addresses;
    char* const space = buffers.workspace;
    LayerParameter parameter{
        {describe(problems_[0], given + kUp, given[kUpZeros], layer_.nonlinearity.gate),
         describe(problems_[1], given + kDown, given[kDownZeros], Gate::none)},
        {},
        passes_.routing(given, space),
        Activation<float>(layer_.nonlinearity),
        reinterpret_cast<uint32_t*>(space + counters_)};
    auto& [up, down] = parameter.products;
    up.a = reinterpret_cast<const char*>(given[kX]),
    up.a_pitch = uint32_t(layer_.x.row * sizeof(T));
    down.a = up.e = space + hidden_;
    up.e_pitch = down.a_pitch = uint32_t(hidden_pitch_);
    down.e = space + terms_, down.e_pitch = term_pitch_ * size_of(term_type_);
    down.splits = splits_, down.depth = depth_;
    if (Shape::kTileM > 32)
      parameter.hidden =
          encode_map(down.a, Shape::kASize,
                     {{down.k, 1, kLineBytes / Shape::kASize},
                      {parameter.routing.choices, hidden_pitch_ / Shape::kASize, kBoxRows}});

    if (parameter.routing.choices <= kFewChoices) {
      passes_.clear(parameter.counters, int(counter_count_), stream);
    } else {
      passes_.sort(parameter.routing, parameter.counters, counter_count_, stream);
    }
    if constexpr (Shape::kFp8) {
      const auto floats = [&](int64_t place) { return reinterpret_cast<float*>(space + place); };
      up.rounded = {space + x_, floats(x_scales_), x_pitch_, layer_.tokens};
      down.rounded = {space + hidden_, floats(hidden_scales_), hidden_pitch_,
                      parameter.routing.choices};
      launch_rounding(reinterpret_cast<const T*>(up.a), layer_.x.row, up.k, up.rounded, stream);
      up.a = up.rounded.values, up.a_pitch = uint32_t(x_pitch_);
    }
    cudaLaunchAttribute overlap = may_overlap(true);
    const cudaLaunchConfig_t config = {dim3(blocks_), dim3(kTmaThreads), kBytes,
                                       stream,        &overlap,          1};
    check(cudaLaunchKernelEx(&config, kKernel, parameter));
    const Terms terms{down.e, term_type_, splits_, term_pitch_};
    passes_.add_terms(parameter.routing, terms, given, true, stream);
  }

 private:
  static constexpr auto kKernel = layer_kernel<Params, T>;
  static constexpr size_t kBytes = sizeof(LayerMemory<Shape>);
  static_assert(kBytes + 1024 <= 228 * 1024, "too many stages for Hopper's shared memory");

  // From the addresses of the weights, their scale and their bias.
  static Product describe(const Problem& problem, const uint64_t* addresses, uint64_t zeros,
                          Gate gate) {
    const Group group = problem.group(0);
    const auto stride = [&](int tensor, Axis axis) { return group.modes(tensor, axis).stride[0]; };
    const auto per_column = [&](bool present, int tensor, uint64_t address) {
      if (!present) return PerColumn{};
      return PerColumn{reinterpret_cast<const char*>(address), problem.dtype(tensor),
                       stride(tensor, kBatch), stride(tensor, kN)};
    };
    Product product = {};
    product.scale = per_column(!Shape::kScaled && problem.members(kB) > 1, kB + 1, addresses[1]);
    const uint64_t scales_and_zeros[] = {addresses[1], zeros};
    if (Shape::kScaled) product.blocks = ScaleLayout::of(problem, group, kB, scales_and_zeros);
    product.bias = per_column(problem.header->d_count, problem.first_d(), addresses[2]);
    product.n = int(group.extent(kN) >> (gate != Gate::none));
    product.depth = product.k = int(group.extent(kK)), product.splits = 1;
    product.transposed = stride(kB, kK) != 1;
    const bool interleaved = gate == Gate::interleaved;
    product.pairing = gate == Gate::none                  ? Pairing::none
                      : interleaved && product.transposed ? Pairing::neighbours
                                                          : Pairing::boxes;
    product.gate_step = 1 + interleaved, product.to_up = interleaved ? 1 : product.n;

    const int packed = problem.format(kB).is_packed();
    MapMode modes[5], &columns = modes[!product.transposed];
    modes[product.transposed] = {product.k >> packed, stride(kB, kK), Shape::kStep >> packed};
    columns = {group.extent(kN), stride(kB, kN), kBoxRows};
    if (product.pairing == Pairing::boxes) {
      modes[2] = {2, product.to_up * columns.stride};
      columns = {product.n, product.gate_step * columns.stride, kBoxRows};
    }
    modes[4] = {group.extent(kBatch), stride(kB, kBatch)};
    product.weights =
        encode_map(reinterpret_cast<const char*>(addresses[0]), size_of(problem.dtype(kB)), modes);
    return product;
  }

  const Layer& layer_;
  Problem problems_[2];
  Arena arena_;
  Passes passes_;
  DType term_type_;
  int splits_, depth_, blocks_;
  int64_t hidden_pitch_, term_pitch_, counter_count_;
  int64_t counters_, hidden_, terms_;
  int64_t x_pitch_, x_, x_scales_, hidden_scales_;  // for fp8
};

}  // namespace fused_moe
