// The float32 scales of a stage whose operands are both fp8, and how a producer warp copies them.
//
// Each sector that a copy touches takes a turn at shared memory, which the tensor cores need. And a
// producer's own loads queue behind the consumers', so the copiers keep all they know in registers.
#pragma once

#include "ckreg/cuda/barrier.cuh"
#include "ckreg/cuda/block_scales.cuh"

namespace ckreg::cuda {

template <int kRows, int kColumns>
struct alignas(16) StepScales {
  // The rows' are by the ring's phase, so that they can be copied ahead. The padding puts the
  // stages in different banks.
  float rows[2][round_up(kRows, 64)], columns[kColumns], padding[4];

  // Each sixteen rows are in the order that puts a thread's four side by side.
  static CKREG_DEVICE int place(int row) { return (row & ~14) + (row & 6) * 2 + (row & 8) / 4; }
};

template <>
struct StepScales<0, 0> {};

CKREG_DEVICE void copy_scale(float* to, const float* from) {
  copy_if<sizeof(float)>(true, shared_address(to), uint64_t(from));
}

// Where a box's columns share a scale, it fills only the first's.
template <int kColumns>
class ColumnScaleCopier {
 public:
  CKREG_DEVICE explicit ColumnScaleCopier(const BlockScales<kColumns>& scales)
      : from_(scales.layout.floats_at(scales.k_begin)),
        step_(scales.layout.k),
        in_boxes_(scales.in_boxes) {
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i)
      offsets_[i] =
          scales.first[in_boxes_ ? threadIdx.x * 64 % kColumns : 32 * i + threadIdx.x % 32];
  }

  template <class Scales>
  CKREG_DEVICE void copy_step(Scales& to) {
    const int lane = threadIdx.x % 32;
    if (!in_boxes_) {
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i)
        copy_scale(to.columns + 32 * i + lane, from_ + offsets_[i]);
    } else if (lane < kColumns / 64) {
      copy_scale(to.columns + 64 * lane, from_ + offsets_[0]);
    }
    from_ += step_;
  }

 private:
  const float* from_;
  uint32_t step_, offsets_[kColumns / 32];
  bool in_boxes_;
};

// A row's scales are usually side by side, so it copies those of several steps at once.
template <int kRows>
class RowScaleCopier {
 public:
  CKREG_DEVICE RowScaleCopier(const BlockScales<kRows>& scales, int first_row, int rows, int steps)
      : from_(scales.layout.floats_at(scales.k_begin + ahead() * kScaleStep)),
        step_(scales.layout.k),
        stride_(scales.layout.row),
        shift_(scales.layout.row_shift),
        first_(first_row + line()),
        rows_(rows - line()),
        steps_(steps - ahead()) {}

  template <class Scales, int kStages>
  CKREG_DEVICE void copy_step(Scales* stages, PipelineState<kStages> at) {
    static_assert(kStages >= kSteps);
    if (done_ % kSteps == 0 && done_ < steps_) {
      at.skip(ahead());
      float* const to = stages[at.index].rows[at.phase] + Scales::place(line());
#pragma unroll
      for (int row = 0; row < kRows; row += 32 / kSteps)
        if (row < rows_)
          copy_scale(to + Scales::place(row), from_ + ((first_ + row) >> shift_) * stride_);
    }
    from_ += step_, ++done_;
  }

 private:
  static constexpr int kSteps = 4;
  static CKREG_DEVICE int ahead() { return threadIdx.x % kSteps; }
  static CKREG_DEVICE int line() { return threadIdx.x % 32 / kSteps; }

  const float* from_;
  uint32_t step_, stride_, shift_, first_;
  int rows_, steps_, done_ = 0;
};

// For other operands there is nothing to copy.
struct NoCopier {
  template <class... Unused>
  CKREG_DEVICE explicit NoCopier(const Unused&...) {}
};

}  // namespace ckreg::cuda
