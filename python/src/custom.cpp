// Gradients and CUDA kernels that are written in a Python program.
#include <array>
#include <string>
#include <utility>

#include "bindings.h"
#include "kiln/cuda_kernel.h"
#include "kiln/detail/write_count.h"
#include "kiln/kernel/custom_gradient.h"

namespace kiln::python {
namespace {

/// Puts a call that has run on the tape. `rule` gets the gradients of the first `visible` outputs, what was kept, and
/// which gradients are needed. The other outputs are there only to be kept.
TensorList record_function(const std::string& name, const TensorList& inputs, const TensorList& outputs,
                           const std::vector<std::pair<bool, int>>& kept, size_t visible, bool fills_gradients,
                           py::object rule) {
  CustomGradient function{.name = name, .forward = [&](const TensorList& /*inputs*/) { return outputs; }};
  for (const auto& [is_output, index] : kept)
    function.keeps.push_back(is_output ? keep_output(index) : keep_input(index));
  function.backward = [=, count = inputs.size(), shared = share(std::move(rule))](const Backward& b) {
    TensorList grads, saved;
    std::vector<bool> needs(count);
    for (size_t i = 0; i < visible; ++i) grads.push_back(b.has_grad(i) || fills_gradients ? b.grad(i) : Tensor());
    for (const auto& [is_output, index] : kept) saved.push_back(is_output ? b.output(index) : b.input(index));
    for (size_t i = 0; i < count; ++i) needs[i] = b.needs(i);
    return call_with_gil<TensorList>(*shared, grads, saved, needs);
  };
  TensorList recorded = function.call(inputs);
  recorded.resize(visible);
  return recorded;
}

void launch_kernel(const CudaKernel& kernel, const std::array<int64_t, 3>& grid, const std::array<int64_t, 3>& block,
                   int64_t shared_bytes, const std::vector<std::optional<Operand>>& given) {
  std::vector<Operand> arguments;
  arguments.reserve(given.size());
  for (const std::optional<Operand>& argument : given) arguments.push_back(argument.value_or(Tensor()));
  kernel({{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes}, arguments);
}

}  // namespace

void bind_custom(py::module_& module) {
  module.def("record_function", record_function);
  module.def("write_count", &detail::write_count);

  py::class_<CudaKernel>(module, "SourceKernel")
      .def(py::init([](const std::string& source, const std::string& name, const std::vector<std::string>& options) {
        return without_gil([&] { return CudaKernel(source, name, options); });
      }))
      .def("launch", launch_kernel, WithoutGil())
      .def("signature", &CudaKernel::signature);
  module.def("compile_kernel_file", CudaKernel::from_file, WithoutGil());
}

}  // namespace kiln::python
