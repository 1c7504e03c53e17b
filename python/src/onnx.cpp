#include "options.h"

namespace kiln::python {
namespace {

/// Carries a KeyboardInterrupt past the exporter, which takes any `std::exception` to say that a size does not suit.
struct Interruption {
  py::error_already_set error;
};

/// `function` takes a list of tensors and gives one.
void export_function(py::handle function, const TensorList& inputs, const std::string& path, const nn::Module& module,
                     const py::dict& given) {
  auto options = options_from<OnnxOptions>("export_onnx", given);
  options.module = &module;
  const auto call = [function](const TensorList& stand_ins) {
    const AcquireGil gil;
    try {
      return function(stand_ins).cast<TensorList>();
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception)) throw;
      throw Interruption{error};  // NOLINT(bugprone-std-exception-baseclass)
    }
  };
  try {
    const ReleaseGil released;
    detail::export_onnx(call, inputs, path, options);
  } catch (const Interruption& interruption) {
    throw interruption.error;
  }
}

}  // namespace

void bind_onnx(py::module_& module) {
  module.def("export_onnx", export_function);
  module.def("note_replaced", detail::note_replaced);
}

}  // namespace kiln::python
