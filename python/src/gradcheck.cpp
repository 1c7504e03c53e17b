// The checks of a Python function.

#include <exception>

#include "bindings.h"
#include "kiln/detail/foreign_function.h"
#include "options.h"

namespace kiln::python {
namespace {

/// An exception that a Python function raised. The checks treat it as one from C++, such as an op's refusal of f64.
template <class Base>
struct Raised : Base, std::nested_exception {
  using Base::Base;
};

/// One such as KeyboardInterrupt, which no check may take for a finding.
struct Interrupted : std::nested_exception {};

/// With `may_raise_any`, every Exception counts as a kiln.Error does.
TensorList call_python(py::handle function, const TensorList& inputs, bool may_raise_any) {
  const AcquireGil gil;
  try {
    return function(inputs).cast<TensorList>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw Interrupted();
    const py::module_ extension = py::module_::import("kiln._kiln");
    if (error.matches(extension.attr("OutOfMemory"))) throw Raised<OutOfMemory>(py::str(error.value()));
    if (error.matches(extension.attr("Error"))) throw Raised<Error>(py::str(error.value()));
    if (may_raise_any) throw Raised<Error>(py::str("{}: {}").format(error.type().attr("__name__"), error.value()));
    throw;
  }
}

GradcheckFunction from_callable(py::handle function, bool may_raise_any) {
  if (function.is_none()) return {};
  return [=](const TensorList& inputs) { return call_python(function, inputs, may_raise_any); };
}

/// Runs a check without the GIL. What a Python function raised comes out as itself, with its traceback.
template <class Check>
auto run_released(const Check& check) {
  try {
    return without_gil(check);
  } catch (const std::nested_exception& raised) {
    raised.rethrow_nested();
  }
}

GradcheckReport run_gradcheck(int order, py::handle function, const TensorList& inputs, py::handle reference,
                              const nn::Module& module, bool is_foreign, const py::dict& given) {
  auto options = options_from<GradcheckOptions>(order == 1 ? "gradcheck" : "gradgradcheck", given);
  options.reference = from_callable(reference, is_foreign);
  options.module = &module;
  const GradcheckFunction checked = from_callable(function, is_foreign);
  return run_released(
      [&] { return order == 1 ? gradcheck(checked, inputs, options) : gradgradcheck(checked, inputs, options); });
}

CheckFunctionReport run_check_function(py::handle function, const TensorList& inputs, py::handle reference,
                                       const nn::Module& module, const py::dict& given) {
  auto options = options_from<CheckFunctionOptions>("check_function", given);
  options.reference = from_callable(reference, true);
  options.module = &module;
  return run_released([&] { return check_function(from_callable(function, true), inputs, options); });
}

TensorList record_foreign_call(const std::string& name, const TensorList& inputs, const TensorList& outputs,
                               py::object rule) {
  return detail::record_foreign_call(
      name, inputs, outputs,
      [shared = share(std::move(rule))](const TensorList& upstream) { return call_python(*shared, upstream, true); });
}

}  // namespace

void bind_gradcheck(py::module_& module) {
  module.def("gradcheck", run_gradcheck);
  module.def("check_function", run_check_function);
  module.def("record_foreign_call", record_foreign_call);
  module.def("place_in_storage", [](const Tensor& tensor) {
    const detail::Layout layout = detail::layout_of(tensor);
    return py::make_tuple(detail::whole_storage(tensor), layout.shape, layout.strides, layout.offset);
  });
  module.def("is_memory_guarded", detail::is_memory_guarded);
  module.def("guarded_buffer", detail::guarded_buffer);
}

}  // namespace kiln::python
