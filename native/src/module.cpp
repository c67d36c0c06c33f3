// The Python face of every native plugin. Only bytes and integers cross it, and its one class is
// local to the module, so plugins built with different versions of pybind11 live side by side.
#include <pybind11/pybind11.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ckreg/kernel.h"
#include "ckreg/validate.h"

namespace py = pybind11;

namespace ckreg {
namespace {

constexpr size_t kHeaderWords = sizeof(Header) / sizeof(int64_t);
constexpr uint64_t kWorkspaceAlignment = 256;

class Prepared {
 public:
  Prepared(size_t index, const py::bytes& encoded, size_t address_count)
      : address_count_(address_count) {
    const std::string_view bytes = encoded;
    words_.resize(bytes.size() / sizeof(int64_t));
    std::memcpy(words_.data(), bytes.data(), words_.size() * sizeof(int64_t));
    if (words_.size() < kHeaderWords || words_[0] != kAbiVersion)
      throw std::invalid_argument("this plugin was built for another version of ckreg; rebuild it");
    const int64_t size = words_.size();
    words_.push_back(0);  // the length of the trailer, if there is none
    const Problem problem = Problem::starting_at(words_.data());
    const int64_t rest = size - kHeaderWords - problem.word_count();
    if (rest < 0 || (rest && problem.end()[0] != rest - 1) ||
        address_count < size_t(problem.header->groups * problem.tensors()))
      throw std::invalid_argument("the encoded problem does not match its header");
    validate_codes(problem);
    for (size_t i = 0; i <= index; ++i)
      if (!kCompiled[i].row) throw std::out_of_range("no such instance was compiled");
    kernel_.reset(kCompiled[index].make(problem));
  }

  int64_t workspace_bytes() const {
    const int64_t bytes = kernel_->workspace_bytes();
    return bytes ? bytes + kWorkspaceAlignment : 0;
  }

  template <bool kBind, bool kLaunch>
  void call(const py::list& addresses, uint64_t workspace, uint64_t stream) const {
    if (addresses.size() != address_count_)
      throw std::invalid_argument("wrong number of addresses");
    std::vector<uint64_t> values(address_count_);
    for (size_t i = 0; i < address_count_; ++i) values[i] = addresses[i].cast<uint64_t>();
    const Buffers buffers{values.data(),
                          reinterpret_cast<char*>(round_up(workspace, kWorkspaceAlignment)),
                          reinterpret_cast<void*>(stream)};
    const py::gil_scoped_release released;
    if (kBind) kernel_->bind(buffers);
    if (kLaunch) kernel_->launch(buffers);
  }

 private:
  size_t address_count_;
  std::vector<int64_t> words_;
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace
}  // namespace ckreg

PYBIND11_MODULE(_kernels, module) {
  using ckreg::Prepared;
  py::list rows;
  for (const ckreg::Compiled* entry = ckreg::kCompiled; entry->row; ++entry)
    rows.append(entry->row);
  module.attr("ABI_VERSION") = ckreg::kAbiVersion;
  module.attr("ROWS") = rows;
  module.attr("LEFT_OUT") = static_cast<const char*>(ckreg::kLeftOut);
#ifdef CKREG_CUDA_VERSION
  module.attr("CUDA_VERSION") = CKREG_CUDA_VERSION;
#endif
  py::class_<Prepared>(module, "Kernel", py::module_local())
      .def(py::init<size_t, const py::bytes&, size_t>())
      .def_property_readonly("workspace_bytes", &Prepared::workspace_bytes)
      .def("bind", &Prepared::call<true, false>)
      .def("launch", &Prepared::call<false, true>)
      .def("bind_and_launch", &Prepared::call<true, true>);
}
