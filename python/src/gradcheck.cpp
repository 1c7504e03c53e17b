// The checks of a Python function.

#include "bindings.h"
#include "kiln/detail/foreign_function.h"
#include "options.h"
#include "raising.h"

namespace kiln::python {
namespace {

GradcheckFunction from_callable(py::handle function, bool may_raise_any) {
  if (function.is_none()) return {};
  return [=](const TensorList& inputs) { return call_python(function, inputs, may_raise_any); };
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
