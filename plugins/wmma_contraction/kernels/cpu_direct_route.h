// How the direct core moves a tile between a tensor and a buffer.
#pragma once

#include <forward_list>
#include <vector>

#include "ckreg/cpu/direct_routines.h"

namespace ckreg::cpu::direct {

// A mode of a tile, with its strides in elements. The buffer is dense, and its fastest comes first.
struct Loop {
  int64_t extent, memory, buffer;
};
using Box = std::vector<Loop>;

// Owns the tables that a plan points into.
template <class Entry>
class Tables {
 public:
  const Entry* keep(std::vector<Entry> table) {
    return tables_.emplace_front(std::move(table)).data();
  }

 private:
  std::forward_list<std::vector<Entry>> tables_;
};

// What one pass cannot both convert and transpose goes through a spare buffer, in memory's order.
class Move {
 public:
  Move(Box box, DType type, bool stores, const Routines& routines);
  Move(Move&&) = default;
  Move& operator=(Move&&) = default;

  static double cycles(Box box, DType type, bool stores, const Routines& routines);

  void run(Cursor memory, char* buffer, char* spare) const;

 private:
  bool stores_;
  Pass outer_{}, inner_{};  // the second, if any, is between the spare buffer and the buffer
  Tables<Place> starts_;
  Tables<int64_t> rows_;
};

}  // namespace ckreg::cpu::direct
