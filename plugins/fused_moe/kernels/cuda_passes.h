// The launches before, between and after the two products, which every CUDA instance shares.
#pragma once

#include "ckreg/cuda/runtime.h"
#include "layer.h"

namespace fused_moe {

// The choices of real experts become rows, sorted by expert. Their order within an expert varies,
// and changes no result.
struct Routing {
  const char* ids;
  Layout layout;  // of the ids
  int choices, top_k, experts;
  int32_t* starts;  // each expert's first row, and then the number of rows
  int32_t* tokens;  // of each row
  int32_t* rows;    // of each choice, or -1

  template <class Id>
  __device__ __forceinline__ Id id_as(int choice) const {
    int64_t place = choice * layout.column;
    if (layout.row != top_k * layout.column)
      place = choice / top_k * layout.row + choice % top_k * layout.column;
    return __ldg(reinterpret_cast<const Id*>(ids) + place);
  }
  // These two give -1 for an id that names none.
  __device__ __forceinline__ int expert_named(int64_t id) const {
    return uint64_t(id) < uint64_t(experts) ? int(id) : -1;
  }
  __device__ __forceinline__ int expert_of(int choice) const {
    return expert_named(layout.type == ckreg::DType::i64 ? id_as<int64_t>(choice)
                                                         : id_as<int32_t>(choice));
  }
};

// The experts' results. With splits of K, each is a whole matrix and they are yet to be added.
struct Terms {
  char* data;
  ckreg::DType type;
  int splits;
  int64_t pitch;  // in elements, and a multiple of eight
};

// Hands out the places of a workspace.
class Arena {
 public:
  int64_t reserve(int64_t rows, int64_t row_bytes);
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

class Passes {
 public:
  Passes(const ckreg::Problem& down, const Layer& layer, Arena& arena);

  Routing routing(const uint64_t* addresses, char* workspace) const;

  // Both also clear `count` counters.
  void sort(const Routing& routing, uint32_t* counters, int64_t count, cudaStream_t stream) const;
  void clear(uint32_t* counters, int count, cudaStream_t stream) const;

  // From `wide` to `hidden`.
  void activate(const Routing& routing, const char* wide, char* hidden, cudaStream_t stream) const;

  // With `overlaps`, it starts before the kernel that writes the terms has ended.
  void add_terms(const Routing& routing, const Terms& terms, const uint64_t* addresses,
                 bool overlaps, cudaStream_t stream) const;

 private:
  const Layer& layer_;
  int64_t experts_, choices_, hidden_, intermediate_;
  int64_t starts_, tokens_, rows_;
};

}  // namespace fused_moe
