// The checks of a Python function, and their reports.
#include "kiln/gradcheck.h"

#include <exception>

#include "bindings.h"
#include "kiln/check_function.h"
#include "kiln/detail/foreign_function.h"
#include "kiln/nn/module.h"
#include "options.h"
#include "reports.h"

namespace kiln::python {
namespace {

using Names = std::vector<std::string>;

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
    const ReleaseGil released;
    return check();
  } catch (const std::nested_exception& raised) {
    raised.rethrow_nested();
  }
}

py::tuple gradcheck_fields(const GradcheckReport::Entry& e) {
  return py::make_tuple(e.input, e.input_name, e.input_index, e.output, e.output_name, e.output_index, e.analytic,
                        e.numeric);
}

py::tuple gradcheck_fields(const GradcheckReport& r) {
  const auto mismatch = [](const GradcheckReport::Mismatch& m) {
    return gradcheck_fields(m) +
           py::make_tuple(to_string(m.fault), to_string(m.diagnosis), m.factor, m.wrong_entries, m.message);
  };
  const auto kink = [](const GradcheckReport::Kink& k) {
    return gradcheck_fields(k) + py::make_tuple(k.left, k.right);
  };
  const auto culprit = [](const GradcheckReport::Culprit& c) { return py::make_tuple(c.op, c.module, c.message); };
  return py::make_tuple(list_of(r.mismatches, mismatch), list_of(r.kinks, kink), r.ok(), r.text(), r.kink_count,
                        r.checked_entries, r.unresolved_entries, r.order, r.fast_mode, to_string(r.method), r.dtype,
                        r.eps, r.atol, r.rtol, r.notes, list_of(r.culprits, culprit));
}

py::tuple run_gradcheck(int order, py::handle function, const TensorList& inputs, py::handle reference,
                        const nn::Module& module, const py::dict& given) {
  const Options o(order == 1 ? "gradcheck" : "gradgradcheck", given);
  const bool is_foreign = o.get<bool>("is_foreign");
  const GradcheckOptions options{.eps = o.maybe<double>("eps"),
                                 .atol = o.maybe<double>("atol"),
                                 .rtol = o.maybe<double>("rtol"),
                                 .fast_mode = o.get<bool>("fast_mode"),
                                 .nondet_tol = o.maybe<double>("nondet_tol"),
                                 .reference = from_callable(reference, is_foreign),
                                 .module = &module,
                                 .precision = o.maybe<DType>("precision"),
                                 .seed = o.get<uint64_t>("seed"),
                                 .input_names = o.get<Names>("input_names"),
                                 .output_names = o.get<Names>("output_names")};
  const GradcheckFunction checked = from_callable(function, is_foreign);
  return gradcheck_fields(run_released(
      [&] { return order == 1 ? gradcheck(checked, inputs, options) : gradgradcheck(checked, inputs, options); }));
}

py::tuple run_check_function(py::handle function, const TensorList& inputs, py::handle reference,
                             const nn::Module& module, const py::dict& given) {
  const Options o("check_function", given);
  const CheckFunctionOptions options{.reference = from_callable(reference, true),
                                     .input_names = o.get<Names>("input_names"),
                                     .output_names = o.get<Names>("output_names"),
                                     .mutates_args = o.get<std::vector<int>>("mutates_args"),
                                     .module = &module,
                                     .harder_samples = o.get<bool>("harder_samples"),
                                     .fixed_sizes = o.get<std::vector<int64_t>>("fixed_sizes"),
                                     .huge_sample = o.get<bool>("huge_sample"),
                                     .gradient_order = o.get<int>("gradient_order"),
                                     .tolerance_scale = o.get<double>("tolerance_scale"),
                                     .deterministic = o.get<bool>("deterministic"),
                                     .has_foreign_draws = o.get<bool>("has_foreign_draws"),
                                     .seed = o.get<uint64_t>("seed")};
  const GradcheckFunction checked = from_callable(function, true);
  return fields_of(run_released([&] { return check_function(checked, inputs, options); }));
}

TensorList record_foreign_call(const std::string& name, const TensorList& inputs, const TensorList& outputs,
                               py::object rule) {
  return detail::record_foreign_call(
      name, inputs, outputs,
      [shared = share(std::move(rule))](const TensorList& upstream) { return call_python(*shared, upstream, true); });
}

}  // namespace

py::tuple fields_of(const CheckOpReport& report) {
  const auto finding = [](const CheckOpReport::Finding& f) {
    return py::make_tuple(to_string(f.fault), f.kernel, f.device, f.dtype, f.sample, f.message, f.cases, f.operand);
  };
  const auto kernel = [](const CheckOpReport::CheckedKernel& k) {
    return py::make_tuple(k.name, k.device, k.dtypes, k.cases, k.verified_cases, k.replays, k.reference);
  };
  const auto skipped = [](const CheckOpReport::Skipped& s) {
    return py::make_tuple(static_cast<int>(s.what), s.reason);
  };
  const auto timing = [](const CheckOpReport::Timing& t) {
    return py::make_tuple(t.kernel, t.device, t.sample, t.inputs, t.microseconds, t.floor_microseconds);
  };
  const CheckOpReport& r = report;
  return py::make_tuple(list_of(r.findings, finding), list_of(r.kernels, kernel), list_of(r.skipped, skipped),
                        list_of(r.timings, timing), r.ok(), r.text(), r.op, r.samples, r.empty_samples, r.view_cases,
                        r.gradient_entries, r.second_gradient_entries, r.gradient_cases, r.harder_samples, r.cases,
                        r.notes);
}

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
