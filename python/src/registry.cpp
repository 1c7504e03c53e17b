// Loading ops, and calling and checking them by name.
#include <string>
#include <utility>

#include "bindings.h"
#include "kiln/kernel/elementwise.h"
#include "kiln/kernel/named_attrs.h"
#include "kiln/library.h"
#include "options.h"

namespace kiln::python {
namespace {

using Arguments = std::pair<std::vector<std::optional<Operand>>, AttrValues>;

/// An elementwise op takes numbers among its operands, and they are its attributes.
Sample sample_of(const Op& op, const Arguments& arguments) {
  const auto& [operands, values] = arguments;
  const bool is_elementwise = detail::functor_of(op) != nullptr;
  Sample sample{{}, make_attrs(op, values)};
  Numbers numbers;
  for (const std::optional<Operand>& operand : operands) {
    const size_t i = sample.inputs.size();
    if (is_elementwise) {
      require_in(op.name(), operand.has_value(), "operand ", i, " is None");
      if (i < detail::max_operands) numbers.values[i] = operand->number();
    } else {
      require_in(op.name(), !operand || operand->is_tensor(), "input ", i,
                 " is a number, but must be a tensor or None. Give attributes by keyword");
    }
    sample.inputs.push_back(operand ? operand->tensor() : Tensor());
  }
  if (is_elementwise) sample.attrs = numbers;
  return sample;
}

TensorList call_op(const std::string& name, const Arguments& arguments) {
  const Op& op = find_op(name);
  Sample sample = sample_of(op, arguments);
  return op.call(std::move(sample.inputs), sample.attrs);
}

using Samples = std::optional<std::vector<Arguments>>;

std::function<std::vector<Sample>()> samples_of(const Op& op, const Samples& samples) {
  if (!samples) return {};
  std::vector<Sample> list;
  for (const Arguments& arguments : *samples) list.push_back(sample_of(op, arguments));
  return [list] { return list; };
}

CheckOpReport run_check_op(const std::string& name, const Samples& samples, const Samples& timed_samples,
                           const py::dict& given) {
  const Op& op = find_op(name);
  auto options = options_from<CheckOpOptions>("check_op", given);
  options.samples = samples_of(op, samples);
  options.timed_samples = samples_of(op, timed_samples);
  const ReleaseGil released;
  return check_op(op, options);
}

py::list names_of(const std::vector<const Op*>& ops) {
  return list_of(ops, [](const Op* op) { return op->name(); });
}

}  // namespace

void bind_registry(py::module_& module) {
  module.def("check_op", run_check_op);
  module.def("call_op", call_op, WithoutGil());
  module.def("find_op", [](const std::string& name) { return find_op(name).name(); });
  module.def("all_ops", [] { return names_of(all_ops()); });
  module.def("load_library", [](const std::string& path) { return names_of(load_library(path)); });
}

}  // namespace kiln::python
