#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "ckreg/cuda/runtime.h"

namespace ckreg::cuda {
namespace {

template <int kWords>
struct Words {
  int64_t at[kWords];
};

template <int kWords>
__global__ void copy_words(int64_t* destination, const __grid_constant__ Words<kWords> words,
                           int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) destination[i] = words.at[i];
}

template <int kWords>
void upload_words(int64_t* destination, const int64_t* source, int64_t count, cudaStream_t stream) {
  Words<kWords> words;
  for (int64_t done = 0; done < count; done += kWords) {
    const int part = int(lesser<int64_t>(kWords, count - done));
    std::memcpy(words.at, source + done, part * sizeof(int64_t));
    copy_words<<<ceil_div(part, 128), 128, 0, stream>>>(destination + done, words, part);
    check(cudaGetLastError());
  }
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return function;
}

DeviceScope::DeviceScope(const Problem& problem, bool primary) {
  static const auto get_device = decltype(&cuCtxGetDevice)(driver_function("cuCtxGetDevice"));
  static const auto get_current = decltype(&cuCtxGetCurrent)(driver_function("cuCtxGetCurrent"));
  CUdevice current;
  if (!primary && get_device(&current) == CUDA_SUCCESS && current == problem.header->device) return;
  get_current(&previous_);
  check(cudaSetDevice(int(problem.header->device)));
}

DeviceScope::~DeviceScope() {
  static const auto set_current = decltype(&cuCtxSetCurrent)(driver_function("cuCtxSetCurrent"));
  if (previous_) set_current(previous_);
}

int multiprocessors(const Problem& problem) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, problem.header->device));
  return count;
}

void set_attribute(const Problem& problem, const void* kernel, CUfunction_attribute attribute,
                   int value) {
  static const auto set = decltype(&cuKernelSetAttribute)(driver_function("cuKernelSetAttribute"));
  const DeviceScope scope(problem);
  cudaKernel_t handle;
  check(cudaGetKernel(&handle, kernel));
  check(cudaError_t(set(attribute, value, handle, CUdevice(problem.header->device))));
}

void upload(void* destination, const void* source, int64_t bytes, cudaStream_t stream) {
  // A launch takes time for all of its parameters, used or not.
  constexpr int kFew = 256, kMost = 4000;
  const int64_t count = bytes / sizeof(int64_t);
  (count <= kFew ? upload_words<kFew> : upload_words<kMost>)(static_cast<int64_t*>(destination),
                                                             static_cast<const int64_t*>(source),
                                                             count, stream);
}

ProblemParameter::ProblemParameter(const Problem& problem, int64_t address_count, const char* table)
    : header(*problem.header), table(nullptr), word_count(problem.word_count()) {
  if (table_bytes(problem, address_count)) {
    this->table = reinterpret_cast<const int64_t*>(table);
    return;
  }
  std::copy_n(problem.words, word_count, words);
  std::copy_n(problem.addresses, address_count, words + word_count);
}

int64_t ProblemParameter::table_bytes(const Problem& problem, int64_t address_count) {
  const int64_t count = problem.word_count() + address_count;
  return count > kWords ? count * sizeof(int64_t) : 0;
}

void ProblemParameter::bind(const Problem& problem, int64_t address_count, char* table,
                            cudaStream_t stream) {
  if (!table_bytes(problem, address_count)) return;
  const int64_t bytes = problem.word_count() * sizeof(int64_t);
  upload(table, problem.words, bytes, stream);
  upload(table + bytes, problem.addresses, address_count * sizeof(uint64_t), stream);
}

}  // namespace ckreg::cuda
