#include "options.h"
#include "raising.h"

namespace kiln::python {
namespace {

/// `function` takes a list of tensors and gives one.
void export_function(py::handle function, const TensorList& inputs, const std::string& path, const nn::Module& module,
                     const py::dict& given) {
  auto options = options_from<OnnxOptions>("export_onnx", given);
  options.module = &module;
  const auto call = [function](const TensorList& stand_ins) { return call_python(function, stand_ins, false); };
  run_released([&] { detail::export_onnx(call, inputs, path, options); });
}

}  // namespace

void bind_onnx(py::module_& module) {
  module.def("export_onnx", export_function);
  module.def("note_replaced", detail::note_replaced);
}

}  // namespace kiln::python
