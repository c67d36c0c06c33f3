// Fills an operand tile from any strides, in the fastest way that they allow.
#pragma once

#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

constexpr int kGatherThreads = 256;

// Copies `bytes` and fills the rest of `kSize` with zeros, without waiting.
template <int kSize>
CKREG_DEVICE void copy_async(void* destination, const void* source, int bytes) {
  const uint32_t address = shared_address(destination);
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(source), "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(source),
                 "r"(bytes), "n"(kSize));
  }
}

CKREG_DEVICE void copy_chunk_async(void* destination, const void* source) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(destination)),
      "l"(source));
}

CKREG_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
CKREG_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The low bits of this say how the strides keep an address aligned.
CKREG_INLINE int64_t stride_bits(const Modes& modes, int except = -1) {
  int64_t bits = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int i = 0; i < modes.rank; ++i) bits |= i == except ? 0 : modes.stride[i];
  return bits;
}

enum class Access {
  along_k,     // 16-byte copies
  along_rows,  // 16-byte copies into a transposed tile
  crossed,     // 16-byte copies along K's second mode, put in order once they have landed
  elements,
  converted,  // another dtype or several members
};

// It lives in shared memory. The block's threads call each function together.
template <class T, int kMostRows>
struct GatherLoader {
  static constexpr int kVector = kChunkBytes / sizeof(T), kStep = kLineBytes / sizeof(T);
  static constexpr int kLinesAtOnce = kGatherThreads / 8;

  Modes k_modes;
  int64_t known_group;  // the group that `best` and `rows_are_closer` describe
  Access best, access;
  bool rows_are_closer;  // in memory than successive k
  int rows;
  const T* row_start[kMostRows];

  CKREG_DEVICE void prepare(const Problem& problem, const Tile& tile, Side side,
                            const int32_t* listed = nullptr) {
    const Group group = problem.group(tile.group);
    const int tensor = problem.operand(side), count = side == kA ? tile.rows : tile.columns;
    const int64_t first = side == kA ? tile.m : tile.n;
    const Modes along = group.modes(tensor, side == kA ? kM : kN),
                batch = group.modes(tensor, kBatch);
    const T* base = reinterpret_cast<const T*>(group.base(tensor));
    if (threadIdx.x < count)
      row_start[threadIdx.x] = base + batch.offset(tile.batch) +
                               along.offset(listed ? listed[first + threadIdx.x]
                                                   : source(group, tile, side, threadIdx.x));
    if (threadIdx.x != kGatherThreads - 1 - 32 * side) return;

    if (tile.group != known_group) {
      const Modes k = k_modes = group.modes(tensor, kK);
      known_group = tile.group;
      const Columns columns(group);
      const bool whole_runs =
          side == kA ? !listed
                     : !columns.gated() ||
                           (columns.spacing() == 1 && columns.up_distance() % kVector == 0);
      rows_are_closer = along.stride[0] && magnitude(along.stride[0]) < magnitude(k.stride[0]);
      const bool aligned = (uintptr_t(base) / sizeof(T) | stride_bits(batch)) % kVector == 0;
      if (problem.members(side) > 1 || size_of(problem.dtype(tensor)) != sizeof(T)) {
        best = Access::converted;
      } else if (aligned && has_vectors(k, 0, along)) {
        best = Access::along_k;
      } else if (sizeof(T) == 2 && aligned && whole_runs && has_vectors(along, 0, k)) {
        best = Access::along_rows;
      } else if (sizeof(T) == 2 && aligned && k.rank > 1 && k.extent[0] == kVector &&
                 k.extent[1] % kVector == 0 && has_vectors(k, 1, along)) {
        best = Access::crossed;
      } else {
        best = Access::elements;
      }
    }
    rows = count;
    // A copy counts as a read of all 16 bytes, so no vector may straddle an edge.
    const int64_t edges = best == Access::along_rows ? first | count
                          : best == Access::along_k  ? tile.k_begin | tile.k_end
                                                     : 0;
    access = edges % kVector ? Access::elements : best;
  }

  CKREG_DEVICE bool copies_vectors() const { return access < Access::elements; }

  // Both ways to load start on one step of K. Past the end of K they give zeros. Rows past the
  // tile's last keep stale values, which reach only sums that are never stored.
  CKREG_DEVICE void load_slowly(const Problem& problem, const Tile& tile, Side side, int64_t k,
                                char* destination) const {
    const int k_left = int(lesser<int64_t>(kStep, tile.k_end - k));
    if (access == Access::elements) return load_elements(k, tile.k_end, destination);
    load_converted(problem, tile, side, k, k_left, destination);
  }

  // A warp needs the offsets of eight k in a step. So its lanes find four steps' at once, and keep
  // them in `offsets`.
  CKREG_DEVICE void load_vectors(int thread, Access how, int step, int64_t k, int64_t k_end,
                                 char* destination, int64_t& offsets) const {
    const int k_left = int(lesser<int64_t>(kStep, k_end - k)), count = rows;
    const int chunk = thread & 7, line = thread >> 3, first_lane = (step & 3) * 8;
    const int own = how == Access::along_k   ? chunk * kVector
                    : how == Access::crossed ? chunk
                                             : (line & -4) + chunk % 4 + chunk / 4 * kLinesAtOnce;
    if (first_lane == 0) {
      const int64_t ahead = k + (line & 3) * kStep + own;
      offsets = ahead < k_end ? k_modes.offset(ahead) : 0;
    }
    destination += chunk_offset(line, chunk);

    // A copy that may give zeros takes twice the instructions, so only the last step makes them.
    if (sizeof(T) == 2 && how == Access::along_rows) {
      const T* starts[(kMostRows + kBoxRows - 1) / kBoxRows];
#pragma unroll
      for (int row = 0; row < kMostRows; row += kBoxRows)
        starts[row / kBoxRows] = row_start[(row + chunk * kVector) % kMostRows];
      const auto copy_all = [&](auto copy) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int64_t offset =
              __shfl_sync(kWholeWarp, offsets, first_lane + 4 * half + (line & 3));
#pragma unroll
          for (int box = 0; box * kBoxRows < kMostRows; ++box)
            if (box * kBoxRows + chunk * kVector < count)
              copy(destination + box * kBoxBytes + half * kLinesAtOnce * kLineBytes,
                   starts[box] + offset, line + half * kLinesAtOnce < k_left);
        }
      };
      k_left == kStep ? copy_all(Whole()) : copy_all(OrZeros());
    } else {
      const int64_t offset = __shfl_sync(kWholeWarp, offsets, first_lane + chunk);
      const T* starts[kMostRows / kLinesAtOnce];
#pragma unroll
      for (int row = 0; row < kMostRows; row += kLinesAtOnce)
        starts[row / kLinesAtOnce] = row_start[line + row];
      const auto copy_all = [&](auto copy) {
#pragma unroll
        for (int row = 0; row < kMostRows; row += kLinesAtOnce)
          if (line + row < count)
            copy(destination + row * kLineBytes, starts[row / kLinesAtOnce] + offset, own < k_left);
      };
      k_left == kStep ? copy_all(Whole()) : copy_all(OrZeros());
    }
  }

  // A thread keeps one k, so that it finds one offset for each step.
  CKREG_DEVICE void load_elements(int64_t k, int64_t k_end, char* destination) const {
    constexpr int kRowsAtOnce = kGatherThreads / kStep, kInFlight = 8;
    const int own = rows_are_closer ? threadIdx.x / kRowsAtOnce : threadIdx.x % kStep;
    const int first = rows_are_closer ? threadIdx.x % kRowsAtOnce : threadIdx.x / kStep;
    const bool inside = k + own < k_end;
    const int64_t offset = inside ? k_modes.offset(k + own) : 0;
    if constexpr (sizeof(T) >= 4) {
#pragma unroll 4
      for (int row = first; row < rows; row += kRowsAtOnce)
        copy_async<sizeof(T)>(element(destination, row, own), row_start[row] + offset,
                              inside ? sizeof(T) : 0);
    } else {
#pragma unroll 1
      for (int row = first; row < rows; row += kRowsAtOnce * kInFlight) {
        T values[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          values[i] = inside ? row_start[lesser(row + i * kRowsAtOnce, rows - 1)][offset] : T();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          *element(destination, row + i * kRowsAtOnce, own) = values[i];
      }
    }
  }

  // Finishes a step whose copies by this thread have landed.
  CKREG_DEVICE void settle(int thread, Access how, char* destination) const {
    if (sizeof(T) != 2 || how != Access::crossed) return;
    // Each line is an 8 x 8 matrix to transpose, and the warp that copied a line owns all of it.
    const int lane = thread & 31;
    __syncwarp();
    constexpr int kRounds = lesser(4, kMostRows / kLinesAtOnce);
    for (int first = (thread >> 5) * 4; first < rows; first += kRounds * kLinesAtOnce) {
      uint32_t values[kRounds][4];
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        load_matrices<true>(values[round], destination + chunk_offset(first + lane / 8, lane % 8) +
                                               round * kLinesAtOnce * kLineBytes);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int round = 0; round < kRounds; ++round)
          reinterpret_cast<uint32_t*>(destination + chunk_offset(first + i, lane / 4) +
                                      round * kLinesAtOnce * kLineBytes)[lane % 4] =
              values[round][i];
    }
  }

 private:
  struct Whole {
    CKREG_DEVICE void operator()(char* to, const T* from, bool) const {
      copy_chunk_async(to, from);
    }
  };
  struct OrZeros {
    CKREG_DEVICE void operator()(char* to, const T* from, bool inside) const {
      copy_async<kChunkBytes>(to, from, inside ? kChunkBytes : 0);
    }
  };

  // The operand's row that a tile's row is.
  static CKREG_DEVICE int64_t source(const Group& group, const Tile& tile, Side side, int row) {
    return side == kA ? tile.m + row : Columns(group).source(tile.n + row);
  }

  // Whether `mode` is contiguous in whole vectors, and every other stride keeps them aligned.
  static CKREG_DEVICE bool has_vectors(const Modes& modes, int mode, const Modes& others) {
    const int64_t bits =
        (modes.rank > 1 ? modes.extent[mode] : 0) | stride_bits(modes, mode) | stride_bits(others);
    return modes.stride[mode] == 1 && bits % kVector == 0;
  }

  static CKREG_DEVICE T* element(char* destination, int row, int k) {
    return reinterpret_cast<T*>(destination + chunk_offset(row, k / kVector)) + k % kVector;
  }

  CKREG_DEVICE void load_converted(const Problem& problem, const Tile& tile, Side side, int64_t k,
                                   int k_left, char* destination) const {
    if constexpr (!std::is_integral_v<T>) {
      using Acc = Accumulator<T>;
      const Group group = problem.group(tile.group);
      const int length = group.modes(0, kK).rank == 1 ? kVector : 1, runs = kStep / length;
#pragma unroll 1
      for (int unit = threadIdx.x; unit < rows * runs; unit += kGatherThreads) {
        const int row = rows_are_closer ? unit % rows : unit / runs;
        const int first = (rows_are_closer ? unit / rows : unit % runs) * length;
        const int count = lesser(length, k_left - first);
        Acc x[kVector] = {}, member[kVector];
#pragma unroll 1
        for (int i = 0; i < (count > 0 ? problem.members(side) : 0); ++i) {
          const int tensor = problem.operand(side) + i;
          const Modes along_k = group.modes(tensor, kK);
          const int64_t offset =
              group.modes(tensor, kBatch).offset(tile.batch) + along_k.offset(k + first) +
              group.modes(tensor, side == kA ? kM : kN).offset(source(group, tile, side, row));
          const DType dtype = problem.dtype(tensor);
          if (k + first + 2 * kStep < tile.k_end && length > 1)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(
                group.base(tensor) + (offset + 2 * kStep * along_k.stride[0]) * size_of(dtype)));
          load_run(member, dtype, group.base(tensor), offset, along_k.stride[0], count);
          const Step step = i ? problem.combine(side)[i - 1] : Step{Op::add, 1, 1};
          const Acc alpha = step.alpha, beta = step.beta;  // both one for `add`
#pragma unroll
          for (int j = 0; j < kVector; ++j)
            x[j] = step.op == Op::multiply ? x[j] * member[j] : alpha * x[j] + beta * member[j];
        }
#pragma unroll
        for (int j = 0; j < kVector; ++j) x[j] = j < count ? x[j] : Acc(0);
        store_run(x, element(destination, row, first), 1, length);
      }
    }
  }
};

}  // namespace ckreg::cuda
