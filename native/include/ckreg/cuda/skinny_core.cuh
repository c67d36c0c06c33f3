// For groups of a few rows, which take as long as reading B does. It needs no alignment.
//
// A run of an operand is copied as the aligned chunks of 16 bytes that it touches, and is shifted
// into place on its way to the registers. float32 is multiplied and summed in float64.
#pragma once

#include <stdexcept>

#include "ckreg/cuda/gather_loader.cuh"
#include "ckreg/cuda/mma.cuh"
#include "ckreg/cuda/tiled_kernel.cuh"
#include "ckreg/cuda/unaligned.cuh"

namespace ckreg::cuda::skinny {

// Each warp has all the rows, 16 columns and half of a step of K, of which a lane has 32 bytes.
constexpr int kRows = 32, kColumns = 64, kBand = 8, kThreads = 256, kBlocks = 2;
constexpr int kLines = kRows + kColumns;
constexpr int kStepBytes = 256, kLaneBytes = 32, kShares = kStepBytes / kLaneBytes;
constexpr int kPitch = kStepBytes + kChunkBytes, kSumsPitch = kColumns + 1;

template <class T>
using Sum = std::conditional_t<sizeof(T) == 2, float, double>;

// Chunk `index` of a run of `bytes`. What lies past the run's end becomes zero.
CKREG_DEVICE void copy_chunk(char* line, const char* run, int bytes, int index) {
  const int lead = uintptr_t(run) % kChunkBytes, offset = index * kChunkBytes;
  const int left = bytes ? lesser(greater(lead + bytes - offset, 0), kChunkBytes) : 0;
  copy_async<kChunkBytes>(line + offset, run - lead + (left ? offset : 0), left);
}

// A lane's share of a step, for one row or column. The order of K is free while A and B agree.
template <class T>
struct Fragment {
  static constexpr int kCount = kLaneBytes / sizeof(T);
  T at[kCount];

  CKREG_DEVICE void read(const char* place, int lead) {
    const Chunk* const from = reinterpret_cast<const Chunk*>(place);
    const Chunk low = from[0], middle = from[1], high = from[2];
    const Chunk both[] = {shifted(low, middle, lead & -sizeof(T)),
                          shifted(middle, high, lead & -sizeof(T))};
    memcpy(at, both, sizeof at);
  }

  CKREG_DEVICE uint32_t word(int i) const {
    uint32_t bits;
    memcpy(&bits, at + 2 * i, sizeof bits);
    return bits;
  }
};

template <class T>
struct Stage {
  static constexpr int kStep = kStepBytes / sizeof(T);
  // If B is contiguous along N, a line of it has the tile's columns at one k.
  static constexpr int kAcrossPitch = kColumns * sizeof(T) + kChunkBytes;
  static constexpr int kBBytes = greater(kColumns * kPitch, kStep* kAcrossPitch);

  alignas(kChunkBytes) char lines[kRows * kPitch + kBBytes];  // A's, and then B's

  // The lines that neighbouring lanes read together are neighbours, and so spread over the banks.
  static CKREG_DEVICE int across_line(uint32_t k) {
    return (k % Fragment<T>::kCount * kShares + k / Fragment<T>::kCount) * kAcrossPitch;
  }
};

template <class Params, class T>
struct Memory {
  union {
    Stage<T> stages[Params::stages];
    struct {
      Sum<T> halves[kRows * kSumsPitch];
      Accumulator<T> sums[kRows * kSumsPitch];
    };
  };
  const char* starts[kLines];  // of the tile's rows and then its columns, at its first k
  int64_t words[ProblemParameter::kWords];
};

// A thread's part in the product of one tile.
template <class T>
class Product {
 public:
  Sum<T> sums[kRows / 2] = {};

  // `across` is the bytes from one k of B to the next, if B is contiguous along N.
  CKREG_DEVICE Product(const Tile& tile, const char* const* starts, bool is_across, int64_t across)
      : starts_(starts),
        across_(across),
        is_across_(is_across),
        rows_(tile.rows),
        columns_(tile.columns) {
    const auto lead = [&](int i) { return int(uintptr_t(starts[i]) % kChunkBytes); };
#pragma unroll
    for (int band = 0; band < kRows / kBand; ++band) a_leads_[band] = lead(band * kBand + line());
#pragma unroll
    for (int half = 0; half < 2; ++half)
      b_leads_[half] = lead(kRows + (is_across ? 0 : first_column() + 8 * half + line()));
#pragma unroll
    for (int i = 0; i <= kRounds; ++i) {
      const int own = lesser(own_line(i), kLines - 1);
      const bool exists = own < kRows ? own < rows_ : !is_across && own - kRows < columns_;
      wanted_ |= (exists && (i < kRounds || (own == own_line(i) && lead(own)))) << i;
      next_[i] = starts[own] - lead(own) + own_chunk(i) * kChunkBytes;
    }
  }

  static CKREG_DEVICE int first_column() { return threadIdx.x / 32 % 4 * 16; }
  static CKREG_DEVICE bool has_second_half() { return threadIdx.x >= kThreads / 2; }

  // Steps come in order. `left` is what remains of K.
  CKREG_DEVICE void load(Stage<T>& stage, int64_t k, int64_t left) {
    const int depth = lesser<int64_t>(left, Stage<T>::kStep);
    if (is_across_) load_across(stage.lines + kRows * kPitch, k, depth);
    if (left >= kPitch / sizeof(T)) {
      // The kernel has few instructions to spare, and whole chunks take the fewest.
#pragma unroll
      for (int i = 0; i <= kRounds; ++i) {
        if (wanted_ >> i & 1)
          copy_chunk_async(stage.lines + own_line(i) * kPitch + own_chunk(i) * kChunkBytes,
                           next_[i]);
        next_[i] += kStepBytes;
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i <= kRounds; ++i)
      if (wanted_ >> i & 1)
        copy_chunk(stage.lines + own_line(i) * kPitch, starts_[own_line(i)] + k * sizeof(T),
                   depth * sizeof(T), own_chunk(i));
  }

  // Rows and columns past the tile's last hold stale values, which reach no sum that is stored.
  CKREG_DEVICE void multiply(const Stage<T>& stage) {
    constexpr int kCount = Fragment<T>::kCount;
    const int share = has_second_half() * 4 + threadIdx.x % 4;
    const char* const of_b = stage.lines + kRows * kPitch;
    Fragment<T> b[2], a;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = first_column() + 8 * half + line();
      if (!is_across_) {
        b[half].read(of_b + column * kPitch + share * kLaneBytes, b_leads_[half]);
        continue;
      }
      const char* const own = of_b + Stage<T>::across_line(share * kCount) + column * sizeof(T);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        b[half].at[i] = *reinterpret_cast<const T*>(
            own + Stage<T>::across_line(i) + (b_leads_[0] + i * uint32_t(across_)) % kChunkBytes);
    }
#pragma unroll
    for (int band = 0; band < kRows / kBand; ++band) {
      if (band * kBand >= rows_) break;
      a.read(stage.lines + (band * kBand + line()) * kPitch + share * kLaneBytes, a_leads_[band]);
      if constexpr (sizeof(T) == 2) {
#pragma unroll
        for (int i = 0; i < kCount / 2; i += 2)
          mma<T>(sums + 4 * band, {b[0].word(i), b[1].word(i), b[0].word(i + 1), b[1].word(i + 1)},
                 a.word(i), a.word(i + 1));
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) mma(sums + 4 * band, b[0].at[i], b[1].at[i], a.at[i]);
      }
    }
  }

 private:
  static CKREG_DEVICE int line() { return threadIdx.x % 32 / 4; }

  // Sixteen lanes share a line. In one more round, a thread takes the chunk that a shift adds.
  static constexpr int kLanes = kStepBytes / kChunkBytes, kRounds = kLines * kLanes / kThreads;
  static CKREG_DEVICE int own_line(int round) {
    return round < kRounds ? round * (kThreads / kLanes) + threadIdx.x / kLanes : threadIdx.x;
  }
  static CKREG_DEVICE int own_chunk(int round) {
    return round < kRounds ? threadIdx.x % kLanes : kLanes;
  }

  CKREG_DEVICE void load_across(char* lines, int64_t k, int depth) const {
    constexpr uint32_t kChunks = Stage<T>::kAcrossPitch / kChunkBytes;
    const char* const first = starts_[kRows] + k * across_;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < Stage<T>::kStep * kChunks; i += kThreads) {
      const int own = i / kChunks;
      copy_chunk(lines + Stage<T>::across_line(own), first + lesser(own, depth - 1) * across_,
                 own < depth ? columns_ * sizeof(T) : 0, i % kChunks);
    }
  }

  const char* next_[kRounds + 1];
  uint32_t wanted_ = 0;  // a bit for each round
  const char* const* starts_;
  int64_t across_;
  bool is_across_;
  int rows_, columns_, a_leads_[kRows / kBand], b_leads_[2];
};

template <class Params, class T, class Scheduler>
static __global__ void __launch_bounds__(kThreads, kBlocks)
    skinny_kernel(const __grid_constant__ Launch<Scheduler> launch) {
  constexpr int kStep = Stage<T>::kStep, kStages = Params::stages;
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<Memory<Params, T>*>(bytes);
  launch.scheduler.prefetch();
  let_next_kernel_start();
  launch.problem.template copy_words<kThreads>(memory.words);
  __syncthreads();
  const Problem problem = launch.problem.view(true, memory.words);
  Scheduler scheduler = launch.scheduler;
  Tile tile;
  for (int64_t index = blockIdx.x;
       locate_work<kStep>(scheduler, problem, {kRows, kColumns, kBand}, index, tile);
       index += gridDim.x) {
    const Group group = problem.group(tile.group);
    if (const int own = threadIdx.x; own < kLines) {
      const Side side = own < kRows ? kA : kB;
      int64_t line = side == kA
                         ? tile.m + lesser(own, tile.rows - 1)
                         : Columns(group).source(tile.n + lesser(own - kRows, tile.columns - 1));
      if (const int32_t* listed = listed_rows(scheduler); listed && side == kA) line = listed[line];
      const int64_t offset = group.modes(side, kBatch).offset(tile.batch) +
                             group.modes(side, side == kA ? kM : kN).offset(line) +
                             group.modes(side, kK).offset(tile.k_begin);
      memory.starts[own] = group.base(side) + offset * sizeof(T);
    }
    __syncthreads();

    const int64_t depth = tile.k_end - tile.k_begin, k_stride = group.modes(kB, kK).stride[0];
    const int steps = int((depth + kStep - 1) / kStep);
    Product<T> product(tile, memory.starts, k_stride != 1 && group.extent(kK) > 1,
                       k_stride * sizeof(T));
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) wait_for_copies<kStages - 2>(), __syncthreads();
      if (const int next = step + kStages - 1; next < steps) {
        const int64_t k = int64_t(next) * kStep;
        product.load(memory.stages[uint32_t(next) % kStages], k, depth - k);
      }
      commit_copies();
      if (step >= 0) product.multiply(memory.stages[uint32_t(step) % kStages]);
    }

    const auto each_sum = [&](auto visit) {
      for_each_sum<0, kRows>(product.sums, [&](int row, int column, int, Sum<T> sum) {
        visit(row * kSumsPitch + product.first_column() + column, sum);
      });
    };
    __syncthreads();
    if (product.has_second_half()) each_sum([&](int at, Sum<T> sum) { memory.halves[at] = sum; });
    __syncthreads();
    if (!product.has_second_half())
      each_sum([&](int at, Sum<T> sum) { memory.sums[at] = sum + memory.halves[at]; });
    __syncthreads();
    finish_tile<kThreads>(problem, tile, launch.partial, memory.sums, kSumsPitch);
  }
}

template <class Params, class T, class Scheduler>
class Core {
 public:
  using Acc = Accumulator<T>;
  static constexpr bool kOnHopper = true;
  static_assert(Scheduler::kFlat);

  static CKREG_INLINE TileShape shape(const Problem&) { return {kRows, kColumns, kBand}; }

  Core(const Problem& problem, int64_t work)
      : blocks_(int(lesser<int64_t>(work, kBlocks * multiprocessors(problem)))) {
    if (problem.first_d() != 2 || problem.dtype(kA) != problem.dtype(kB) ||
        problem.header->ragged_k)
      throw std::invalid_argument("the skinny core takes an A and a B of one dtype, and whole K");
    allow_shared_memory(problem, skinny_kernel<Params, T, Scheduler>, kBytes);
  }

  int64_t table_bytes() const { return 0; }

  void bind(const Problem&, char*, cudaStream_t) const {}

  void launch(const Problem&, const Launch<Scheduler>& launch, const char*,
              cudaStream_t stream) const {
    skinny_kernel<Params, T><<<blocks_, kThreads, kBytes, stream>>>(launch);
  }

 private:
  static constexpr int kBytes = sizeof(Memory<Params, T>);
  static_assert(kBytes + 1024 <= 228 * 1024 / kBlocks, "too many stages for shared memory");
  int blocks_;
};

}  // namespace ckreg::cuda::skinny
