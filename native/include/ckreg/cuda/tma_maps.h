// What the host works out for the TMA core: how the copy engine sees a group's A, B and E.
//
// When every axis has one mode, the maps' dimensions are:
//
//                    A                B                          E
//   along K          k, clip, row     k, column, -, -, batch     column, clip, row, -, batch
//   transposed       row, k           column, k, -, -, batch
//   ragged K         row, clip, k     column, clip, k
//   gated                             k, 8 pairs, gate or up, pair / 8, batch
//
// `clip` lets a box end at any row, which only the device may know. It has the rows' stride and
// the box's height h as its extent, and the map starts h rows before the tensor. A box at clip
// h - r and row m + r then covers the r rows from m, and the rest of it is out of bounds.
//
// Otherwise the dimensions are each tensor's own merged modes.
#pragma once

#include <cuda.h>

#include "ckreg/problem.h"

namespace ckreg::cuda {

constexpr int kE = 2;  // E's place after kA and kB

struct MapMode {
  int64_t extent = 1, stride = 0;  // in elements. With a stride of zero, the map's extent is one
  int box = 1;
};

// Of elements of `size` bytes. A box's lines, along the first mode, are swizzled.
CUtensorMap encode_map(const char* base, int size, const MapMode (&modes)[5]);

struct GroupMaps {
  static constexpr int kUnaligned = 1;

  CUtensorMap of[3];
  struct alignas(4) Facts {
    bool transposed[2];  // whether the operand's rows (M or N) are contiguous, and not K
    bool batched;        // whether B moves with the batch
    // Zero unless the epilogue is hot: E is activation(sum * scale + bias), with a scale and a bias
    // for each column. It is then the columns in a box of E, or kUnaligned if TMA cannot store E.
    uint8_t store_width;
  } facts;
};

// A dimension of a map of merged modes takes the next `extent` of an axis's index.
struct Dimension {
  uint32_t extent;
  uint8_t axis;
  bool moves;  // not if the tensor is broadcast along it
};

struct Dimensions {
  Dimension of[3][5];
};

// `dimensions` is written unless the problem is flat.
GroupMaps describe_group(const Problem& problem, int64_t group, int box_rows,
                         Dimensions& dimensions);

}  // namespace ckreg::cuda
