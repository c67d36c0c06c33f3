// Host plumbing that the CUDA cores share. It is compiled once for each plugin.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "ckreg/problem.h"

namespace ckreg::cuda {

void check(cudaError_t status);

// Looked up and not linked, so that the module imports on a machine with no driver.
void* driver_function(const char* name);

// Stays in the caller's context if that is on the problem's device, since it may be a green one,
// with a default stream of its own. Otherwise, or if `primary`, it visits the primary context.
class DeviceScope {
 public:
  explicit DeviceScope(const Problem& problem, bool primary = false);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
};

int multiprocessors(const Problem& problem);

// In every context of the problem's device, since a kernel is prepared once for all its callers.
void set_attribute(const Problem& problem, const void* kernel, CUfunction_attribute attribute,
                   int value);

template <class... Arguments>
void allow_shared_memory(const Problem& problem, void (*kernel)(Arguments...), int bytes) {
  set_attribute(problem, reinterpret_cast<const void*>(kernel),
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
}

// Copies whole words in stream order. They travel as kernel parameters, so the host never waits,
// `source` may be freed at once, and a captured graph holds its own copy.
void upload(void* destination, const void* source, int64_t bytes, cudaStream_t stream);

// Lets a kernel start as soon as the one before it has called let_next_kernel_start.
inline cudaLaunchAttribute may_overlap(bool allowed) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = allowed;
  return attribute;
}

// A problem as a kernel parameter. One that does not fit lies in a table in the workspace.
struct ProblemParameter {
  static constexpr int kWords = 120;

  Header header;
  const int64_t* table;
  int64_t word_count;
  int64_t words[kWords];  // the problem's words, then its addresses

  ProblemParameter(const Problem& problem, int64_t address_count, const char* table);
  static int64_t table_bytes(const Problem& problem, int64_t address_count);
  static void bind(const Problem& problem, int64_t address_count, char* table, cudaStream_t stream);

  // Into shared memory, since reads of a parameter through a pointer queue behind the operands. A
  // warp reads different words one after another, so all of a block's warps share them.
  template <int kThreads>
  __device__ __forceinline__ void copy_words(int64_t* copy) const {
    static_assert(kThreads >= kWords);
    if (const int word = threadIdx.x / lesser(2, kThreads / kWords); word < kWords && !table)
      copy[word] = words[word];
  }

  // `copy` may be one that copy_words made.
  CKREG_INLINE Problem view(bool flat, const int64_t* copy = nullptr) const {
    const int64_t* first = table ? table : copy ? copy : words;
    return {&header, first, reinterpret_cast<const uint64_t*>(first + word_count), flat};
  }
};

}  // namespace ckreg::cuda
