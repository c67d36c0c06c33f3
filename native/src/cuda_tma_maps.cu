#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "ckreg/cuda/columns.cuh"
#include "ckreg/cuda/runtime.h"
#include "ckreg/cuda/tma_maps.h"

namespace ckreg::cuda {
namespace {

constexpr int kMostRank = 5, kBox = 64;

// A tensor's dimensions on their way into a map.
class Layout {
 public:
  struct Mode {
    Axis axis = kK;
    int64_t extent = 1, stride = 0;
    int box = 1;
  };

  // `first` is contiguous, and a box spans the fastest modes of `first` and `second`.
  Layout(const Problem& problem, const Group& group, int tensor, Axis first, Axis second)
      : base_(group.base(tensor)), size_(size_of(problem.dtype(tensor))) {
    for (const Axis axis : {first, second, kBatch}) {
      const Modes modes = group.modes(tensor, axis);
      Mode* last = axis == kBatch ? nullptr : &modes_[axis == second];
      if (last) *last = {axis, modes.extent[0], modes.stride[0]};
      for (int i = last ? 1 : 0; i < modes.rank; ++i) {
        if (last && modes.stride[i] == last->stride * last->extent) {
          last->extent *= modes.extent[i];
        } else if (!Modes{modes.extent + i, modes.stride + i, modes.rank - i}.broadcast()) {
          *(last = &modes_[lesser(rank_++, kMostRank)]) = {axis, modes.extent[i], modes.stride[i]};
        }
      }
    }
    if (problem.flat) std::swap(modes_[2], modes_[4]), rank_ = kMostRank;
  }

  Mode& operator[](int place) { return modes_[place]; }

  // Whether a box of `box` along the mode at `place` never runs on into the axis's next mode.
  bool has_whole_boxes(int place, int box) const {
    for (int i = 2; i < lesser(rank_, kMostRank); ++i)
      if (modes_[i].axis == modes_[place].axis) return modes_[place].extent % box == 0;
    return true;
  }

  // Whether each batch is a matrix of contiguous lines.
  bool is_row_major() const {
    const auto is_batch = [](const Mode& mode) { return mode.axis == kBatch || mode.extent == 1; };
    return modes_[0].stride == 1 && std::all_of(modes_ + 2, modes_ + kMostRank, is_batch);
  }

  bool can_be_stored() const {
    if (rank_ > kMostRank || modes_[0].stride != 1) return false;
    int64_t bits = modes_[0].extent * size_ | uintptr_t(base_);
    for (int i = 1; i < rank_; ++i) {
      if (uint64_t(modes_[i].stride * size_) >> 36) return false;
      bits |= modes_[i].stride * size_;
    }
    return bits % 16 == 0;
  }

  void pair_columns(const Columns& columns) {
    const int64_t stride = modes_[1].stride;
    modes_[1] = {kN, 8, columns.spacing() * stride, 8};
    modes_[2] = {kN, 2, columns.up_distance() * stride, 2};
    modes_[3] = {kN, columns.n / 16, 8 * columns.spacing() * stride, kBox / 16};
  }

  void clip() {
    Mode& rows = modes_[1];
    if (rows.stride == 0) rows.stride = 16 / size_;  // there is one row
    base_ -= rows.box * rows.stride * size_;
    modes_[2] = {rows.axis, rows.extent + 1, rows.stride};
    rows.extent = rows.box;
  }

  CUtensorMap encode(Dimension (&dimensions)[kMostRank]) const {
    if (rank_ > kMostRank) throw std::invalid_argument("an operand has too many modes for TMA");
    MapMode modes[kMostRank];
    for (int i = 0; i < kMostRank; ++i) {
      const Mode& mode = modes_[i];
      modes[i] = {mode.extent, mode.stride, mode.box};
      dimensions[i] = {uint32_t(mode.extent), uint8_t(mode.axis), mode.stride != 0};
    }
    return encode_map(base_, size_, modes);
  }

 private:
  Mode modes_[kMostRank + 1];  // the last takes what does not fit
  int rank_ = 2;

  char* base_;
  int size_;
};

}  // namespace

CUtensorMap encode_map(const char* base, int size, const MapMode (&modes)[5]) {
  static const auto encode_tiled =
      decltype(&cuTensorMapEncodeTiled)(driver_function("cuTensorMapEncodeTiled"));
  cuuint64_t extents[kMostRank], strides[kMostRank];
  cuuint32_t box[kMostRank], steps[kMostRank];
  for (int i = 0; i < kMostRank; ++i) {
    const MapMode& mode = modes[i];
    extents[i] = mode.stride ? mode.extent : 1;
    strides[i] = mode.stride ? mode.stride * size : 16;
    box[i] = mode.box, steps[i] = 1;
  }
  const int line = box[0] * size;
  // Where lines are shorter than 256 bytes, fetching that much reads other tiles' parts of them.
  const auto promotion =
      strides[1] < 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  CUtensorMap map;
  const CUresult status = encode_tiled(
      &map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, kMostRank,
      const_cast<char*>(base), extents, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      line == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
      : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                   : CU_TENSOR_MAP_SWIZZLE_32B,
      promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  return map;
}

GroupMaps describe_group(const Problem& problem, int64_t index, int box_rows,
                         Dimensions& dimensions) {
  const Group group = problem.group(index);
  GroupMaps maps = {};
  for (const Axis axis : {kBatch, kM, kN, kK})
    if (group.extent(axis) == 0) return maps;  // nothing will be loaded

  const Columns columns(group);
  const bool ragged_k = problem.header->ragged_k;
  for (const Side side : {kA, kB}) {
    const int tensor = problem.operand(side);
    const Axis axis = side == kA ? kM : kN;
    const Modes rows = group.modes(tensor, axis), k = group.modes(tensor, kK);
    const bool transposed =
        ragged_k || (k.stride[0] != 1 && (k.extent[0] != 1 || rows.stride[0] == 1));
    Layout layout(problem, group, tensor, transposed ? axis : kK, transposed ? kK : axis);
    layout[transposed].box = problem.dtype(0) == DType::i8 ? 2 * kBox : kBox;  // 128 bytes of A
    if (const Format format = problem.format(side))
      layout[0].extent >>= format.is_packed(), layout[0].box = 2 * kBox >> format.is_packed();
    layout[!transposed].box = side == kA ? box_rows : kBox;
    if (ragged_k || (problem.flat && side == kA && !transposed)) layout.clip();
    if (side == kB && columns.gated()) layout.pair_columns(columns);
    maps.of[side] = layout.encode(dimensions.of[side]);
    maps.facts.transposed[side] = transposed;
  }
  maps.facts.batched = !group.modes(problem.operand(kB), kBatch).broadcast();

  Layout e(problem, group, problem.e(), kN, kM);
  int width = kBox;
  if (columns.gated()) width /= 2, e[0].extent /= 2;
  while (!e.has_whole_boxes(0, width)) width /= 2;
  const DType result = problem.dtype(problem.e());
  if (problem.header->k_batch > 1 ||
      (problem.format(kA) ? !is_half(result) : result != problem.dtype(0)) ||
      !folds_into_columns(problem, group))
    return maps;
  if (!e.can_be_stored() || width < 16 || !e.has_whole_boxes(1, box_rows)) {
    if (e.is_row_major() && !columns.gated()) maps.facts.store_width = GroupMaps::kUnaligned;
    return maps;
  }
  e[0].box = maps.facts.store_width = width;
  e[1].box = box_rows;
  if (problem.flat) e.clip();
  maps.of[kE] = e.encode(dimensions.of[kE]);
  return maps;
}

}  // namespace ckreg::cuda
