// The module, its errors, and what is not generated of the modes, seeds and devices.

#include <new>
#include <string>

#include "bindings.h"

namespace kiln::python {
namespace {

void bind_errors(py::module_& module) {
  const py::object error = py::register_exception<Error>(module, "Error", PyExc_RuntimeError);
  error.doc() = "What kiln raises for a failure. The message names the op or file, what it expected and what it got.";
  error.attr("__module__") = py::str("kiln");
  const py::object out_of_memory = py::register_exception<OutOfMemory>(module, "OutOfMemory", error);
  out_of_memory.doc() = "An allocation failed, even after the cache was released. The device stays usable.";
  out_of_memory.attr("__module__") = py::str("kiln");
  py::register_exception<IndexingError>(module, "IndexingError", py::make_tuple(error, py::handle(PyExc_IndexError)))
      .doc() = "A key, or the number of a dimension, does not fit the tensor.";

  // A message may quote a path or a file's text, which need not be UTF-8. The next translator sets the type.
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const OutOfMemory&) {
      throw;
    } catch (const IndexingError&) {
      throw;
    } catch (const Error& failure) {
      throw Error(py::bytes(failure.what()).attr("decode")("utf-8", "backslashreplace").cast<std::string>());
    }
  });
}

// Opens a scope and never closes it: a Python context manager puts the previous value back in the same way.
template <class Scope, class Value>
void set_mode(Value value) {
  alignas(Scope) std::byte place[sizeof(Scope)];
  new (place) Scope(value);
}

void bind_state(py::module_& module) {
  module.def("set_grad_enabled", set_mode<GradMode, bool>);
  module.def("set_autocast_dtype", set_mode<Autocast, std::optional<DType>>);
  module.def("set_random_state", [](uint64_t seed, uint64_t draw) { set_random_state({seed, draw}); });
  module.def("size_of", size_of);
  module.def("broadcast_shapes", broadcast_shapes);
  module.def("device_name", [](Device device) { return to_string(device); });
  module.def("hardware_name", [](Device device) { return device.hardware_name(); });
  module.def("compute_capability", [](Device device) { return device.compute_capability(); });
}

}  // namespace
}  // namespace kiln::python

PYBIND11_MODULE(_kiln, module) {
  using namespace kiln::python;
  module.doc() = "The compiled part of kiln. Use it through the package.";
  module.def("set_python_types", [](py::handle tensor, py::handle dtypes, py::handle parse_dtype, py::handle device) {
    python_types = {tensor.inc_ref(), dtypes.inc_ref(), parse_dtype.inc_ref(), device.inc_ref()};
  });
  wait_for_calls_at_exit();

  bind_errors(module);
  bind_state(module);
  bind_tensor(module);
  bind_generated(module);  // which has the bases of some later classes
  bind_nn(module);
  bind_optim(module);
  bind_data(module);
  bind_derivatives(module);
  bind_custom(module);
  bind_compile(module);
  bind_onnx(module);
  bind_gradcheck(module);
  bind_registry(module);
  bind_io(module);
  bind_watching(module);
  bind_dlpack(module);
}
