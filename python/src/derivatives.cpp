#include "bindings.h"

namespace kiln::python {
namespace {

/// `function` takes and gives a list of tensors, and must outlive the result.
TensorListFunction with_gil(const py::object& function) {
  return [&function](const TensorList& inputs) { return call_with_gil<TensorList>(function, inputs); };
}

std::vector<TensorList> as_two_lists(OutputAndProduct<TensorList> both) {
  return {std::move(both.output), std::move(both.product)};
}

}  // namespace

void bind_derivatives(py::module_& module) {
  module.def("vjp", [](const py::object& function, const TensorList& inputs, const TensorList& v, bool records) {
    const ReleaseGil released;
    return as_two_lists(vjp(with_gil(function), inputs, v, {records}));
  });
  module.def("jvp", [](const py::object& function, const TensorList& inputs, const TensorList& v, bool records) {
    const ReleaseGil released;
    return as_two_lists(jvp(with_gil(function), inputs, v, {records}));
  });
  module.def("jacobian", [](const py::object& function, const TensorList& inputs, bool records, bool is_forward) {
    const ReleaseGil released;
    return jacobian(with_gil(function), inputs, {records, is_forward});
  });
  module.def("hessian", [](const py::object& function, const TensorList& inputs, bool records) {
    const ReleaseGil released;
    return hessian([&](const TensorList& at) { return with_gil(function)(at).at(0); }, inputs, {records});
  });
  module.def("batch_jacobian", [](const py::object& function, const Tensor& x, bool records, bool is_forward) {
    const ReleaseGil released;
    return batch_jacobian([&](const Tensor& at) { return with_gil(function)({at}).at(0); }, x, {records, is_forward});
  });
}

}  // namespace kiln::python
