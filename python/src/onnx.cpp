#include "kiln/onnx.h"

#include "bindings.h"

namespace kiln::python {
namespace {

/// Carries a KeyboardInterrupt past the exporter, which takes any `std::exception` to say that a size does not suit.
struct Interruption {
  py::error_already_set error;
};

/// `function` takes a list of tensors and gives one.
void export_function(py::handle function, const TensorList& inputs, const std::string& path,
                     const OnnxOptions& options) {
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
  py::class_<OnnxOptions>(module, "OnnxOptions")
      .def(py::init<>())
      .def_readwrite("input_names", &OnnxOptions::input_names)
      .def_readwrite("output_names", &OnnxOptions::output_names)
      .def_readwrite("dynamic_axes", &OnnxOptions::dynamic_axes)
      .def_readwrite("dynamic_batch", &OnnxOptions::dynamic_batch)
      .def_readwrite("ranges", &OnnxOptions::ranges)
      .def_readwrite("module", &OnnxOptions::module);
  module.def("export_onnx", export_function);
  module.def("has_onnx", has_onnx);
  module.def("note_replaced", detail::note_replaced);
}

}  // namespace kiln::python
