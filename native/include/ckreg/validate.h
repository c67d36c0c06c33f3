// The checks of a problem's codes, made once for a kernel so that its loops need none.
#pragma once

#include <stdexcept>
#include <string>

#include "ckreg/problem.h"

namespace ckreg {

template <class Enum>
void require(bool holds, const char* refusal, Enum code) {
  if (!holds) throw std::invalid_argument(refusal + std::to_string(int64_t(code)));
}

// For every kernel: a later ckreg may have codes that this plugin was built without.
inline void validate_codes(const Problem& problem) {
  for (int tensor = 0; tensor < problem.tensors(); ++tensor)
    require(is_named(problem.dtype(tensor)), "this plugin has no dtype of code ",
            problem.dtype(tensor));
  for (const Step* step = problem.combine(kA); step < problem.epilogue() + problem.step_count();
       ++step)
    require(is_named(step->op), "this plugin has no step of code ", step->op);
  require(is_named(problem.header->gate), "this plugin has no gate of code ", problem.header->gate);
}

// What the tile cores have code for. The switches make the compiler ask about a new enumerator.

inline bool cores_load(DType dtype, bool integer_sums) {
  switch (dtype) {
    case DType::f16:
    case DType::bf16:
    case DType::f32:
    case DType::f64:
      return !integer_sums;
    case DType::i8:
    case DType::i32:
      return true;
    case DType::i64:
    case DType::c64:
    case DType::c128:
      break;
  }
  return false;
}

inline bool cores_store(DType dtype, bool integer_sums) {
  return cores_load(dtype, false) && (is_floating(dtype) || (integer_sums && dtype == DType::i32));
}

inline bool cores_apply(Op op, bool combines, bool integer_result) {
  switch (op) {
    case Op::add:
    case Op::multiply:
    case Op::bilinear:
      return true;
    case Op::scale:
    case Op::relu:
      return !combines;
    case Op::silu:
    case Op::gelu:
    case Op::fast_gelu:
      return !combines && !integer_result;
    case Op::int8:
    case Op::fp8:
    case Op::mxfp4:
    case Op::int4:
    case Op::zeros:
      return combines;
  }
  return false;
}

inline bool cores_pair(Gate gate) {
  switch (gate) {
    case Gate::none:
    case Gate::halves:
    case Gate::interleaved:
      return true;
  }
  return false;
}

inline void validate_for_cores(const Problem& problem) {
  const DType a = problem.multiplied_as(), e = problem.dtype(problem.e());
  const bool integer_sums = a == DType::i8;
  require(is_floating(a) || integer_sums, "the tile cores take no A of dtype code ", a);
  for (int tensor = 0; tensor < problem.e(); ++tensor)
    require(cores_load(problem.dtype(tensor), integer_sums),
            "with this A the tile cores take no input of dtype code ", problem.dtype(tensor));
  require(cores_store(e, integer_sums), "with this A the tile cores give no result of dtype code ",
          e);
  for (const Step* step = problem.combine(kA); step < problem.epilogue() + problem.step_count();
       ++step)
    require(cores_apply(step->op, step < problem.epilogue(), e == DType::i32),
            "in this place the tile cores take no step of code ", step->op);
  require(cores_pair(problem.header->gate), "the tile cores take no gate of code ",
          problem.header->gate);
}

}  // namespace ckreg
