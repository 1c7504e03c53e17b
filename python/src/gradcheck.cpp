// A report crosses as nested tuples, in the order of its Python class's fields.
#include "kiln/gradcheck.h"

#include <exception>

#include "bindings.h"
#include "kiln/nn/module.h"
#include "options.h"

namespace kiln::python {
namespace {

/// A kiln.Error that a Python function raised. gradcheck treats it as one from C++, such as an op's refusal of f64.
template <class Base>
struct Raised : Base, std::nested_exception {
  using Base::Base;
};

GradcheckFunction from_callable(py::handle function) {
  if (function.is_none()) return {};
  return [function](const TensorList& inputs) {
    const AcquireGil gil;
    try {
      return function(inputs).cast<TensorList>();
    } catch (const py::error_already_set& error) {
      const py::module_ extension = py::module_::import("kiln._kiln");
      if (error.matches(extension.attr("OutOfMemory"))) throw Raised<OutOfMemory>(py::str(error.value()));
      if (error.matches(extension.attr("Error"))) throw Raised<Error>(py::str(error.value()));
      throw;
    }
  };
}

py::tuple fields_of(const GradcheckReport::Entry& e) {
  return py::make_tuple(e.input, e.input_name, e.input_index, e.output, e.output_name, e.output_index, e.analytic,
                        e.numeric);
}

py::tuple fields_of(const GradcheckReport& r) {
  const auto mismatch = [](const GradcheckReport::Mismatch& m) {
    return fields_of(m) +
           py::make_tuple(to_string(m.fault), to_string(m.diagnosis), m.factor, m.wrong_entries, m.message);
  };
  const auto kink = [](const GradcheckReport::Kink& k) { return fields_of(k) + py::make_tuple(k.left, k.right); };
  return py::make_tuple(list_of(r.mismatches, mismatch), list_of(r.kinks, kink), r.ok(), r.text(), r.kink_count,
                        r.checked_entries, r.unresolved_entries, r.order, r.fast_mode, to_string(r.method), r.dtype,
                        r.eps, r.atol, r.rtol, r.notes);
}

py::tuple run_gradcheck(int order, py::handle function, const TensorList& inputs, py::handle reference,
                        const nn::Module& module, const py::dict& given) {
  const Options o(order == 1 ? "gradcheck" : "gradgradcheck", given);
  const GradcheckOptions options{o.maybe<double>("eps"),
                                 o.maybe<double>("atol"),
                                 o.maybe<double>("rtol"),
                                 o.get<bool>("fast_mode"),
                                 o.get<double>("nondet_tol"),
                                 from_callable(reference),
                                 &module,
                                 o.maybe<DType>("precision"),
                                 o.get<uint64_t>("seed")};
  const GradcheckFunction checked = from_callable(function);
  GradcheckReport report;
  try {
    const ReleaseGil released;
    report = order == 1 ? gradcheck(checked, inputs, options) : gradgradcheck(checked, inputs, options);
  } catch (const std::nested_exception& raised) {
    raised.rethrow_nested();  // with its traceback
  }
  return fields_of(report);
}

}  // namespace

void bind_gradcheck(py::module_& module) { module.def("gradcheck", run_gradcheck); }

}  // namespace kiln::python
