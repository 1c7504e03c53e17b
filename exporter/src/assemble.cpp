#include <algorithm>
#include <cmath>
#include <set>

#include "kiln/detail/tensor_access.h"
#include "model.h"

namespace kiln::exporter {
namespace {

using detail::concat;
using Names = std::vector<std::string>;

/// Whole numbers stay exact on the way.
Tensor tensor_of(const std::vector<Scalar>& numbers, const Shape& shape, DType dtype) {
  Tensor tensor = empty(shape, {dtype});
  with_dtype(dtype, [&]<class T>() {
    std::ranges::transform(numbers, tensor.data<T>(), [](Scalar number) { return number.as<T>(); });
  });
  return tensor;
}

class Assembler {
 public:
  Assembler(const Survey& survey, const PortNames& ports)
      : survey_(survey), nodes_(survey.graph().nodes), ports_(ports), is_needed_(nodes_.size()), names_(nodes_.size()) {
    taken_names_.insert(ports.inputs.begin(), ports.inputs.end());
    taken_names_.insert(ports.outputs.begin(), ports.outputs.end());
  }

  detail::OnnxModel run() && {
    find_sizes();
    for (const int output : survey_.graph().outputs) is_needed_[output] = true;
    for (size_t i = 0; i < survey_.dimensions().size(); ++i) {
      if (survey_.dimensions()[i].is_bounded && size_of_dimension(i)) mark_sizes(*size_of_dimension(i));
    }
    for (int node = static_cast<int>(nodes_.size()) - 1; node >= 0; --node) mark_sources(node);
    for (int node = 0; node < std::ssize(nodes_); ++node) names_[node] = add(node);
    add_outputs();
    return std::move(model_);
  }

 private:
  /// The sizes that vary, each where it first appears.
  void find_sizes() {
    for (int node = 0; node < std::ssize(nodes_); ++node) {
      for (int dim = 0; dim < nodes_[node].shape.rank(); ++dim) {
        Series size = survey_.size(node, dim);
        const auto is_it = [&](const Series& known) { return agree(known, size); };
        if (constant_value(size) || std::ranges::any_of(sizes_, is_it)) continue;
        sizes_.push_back(std::move(size));
        size_places_.emplace_back(node, dim);
      }
    }
  }

  /// None if its bounds leave it one size.
  std::optional<SizeFormula> size_of_dimension(size_t index) const {
    const Series wanted = survey_.dimension(index);
    const auto found = std::ranges::find_if(sizes_, [&](const Series& size) { return agree(size, wanted); });
    if (found == sizes_.end()) return {};
    return SizeFormula{wanted, static_cast<int>(found - sizes_.begin())};
  }

  void mark_sizes(const SizeFormula& formula) {
    if (formula.size >= 0) is_needed_[size_places_[formula.size].first] = true;
    for (const SizeFormula& operand : formula.operands) mark_sizes(operand);
  }

  /// As the `:` of `x[:, 0]` is.
  bool is_whole_slice(const Node& node) const {
    const auto is_always = [&](int input, double value) {
      return constant_value(survey_.number(node.inputs[input], 0)) == value;
    };
    return node.kind == Node::Kind::op && node.name == "Slice" && is_always(1, 0) && is_always(2, 0x1p63) &&
           is_always(4, 1);
  }

  /// A Reshape works one size out itself, if that is the only one that varies, or the only one without a formula.
  void mark_sources(int index) {
    if (!is_needed_[index]) return;
    const Node& node = nodes_[index];
    for (const int input : node.inputs) {
      if (input >= 0) is_needed_[input] = true;
      if (is_whole_slice(node)) return;
    }
    std::map<size_t, Series> varying;
    for (size_t i = 0; i < node.numbers.size(); ++i) {
      if (Series series = survey_.number(index, i); !constant_value(series)) varying[i] = std::move(series);
    }
    const auto is_zero = [](Scalar size) { return size.as<int64_t>() == 0; };
    bool may_leave_open = node.kind == Node::Kind::shape && std::ranges::none_of(node.numbers, is_zero);
    const auto earlier =
        std::span(sizes_).first(std::ranges::lower_bound(size_places_, std::pair{index, 0}) - size_places_.begin());
    for (const auto& [i, series] : varying) {
      std::optional<SizeFormula> formula;
      if (!may_leave_open || varying.size() > 1) formula = find_formula(series, earlier);
      if (!formula && !std::exchange(may_leave_open, false)) fail_without_formula(node, series);
      mark_sizes(formulas_[index][i] = formula.value_or(SizeFormula{{-1}}));
    }
  }

  [[noreturn]] void fail_without_formula(const Node& node, const Series& series) const {
    std::string seen;
    std::set<double> shown;
    for (size_t trace = 0; trace < series.size() && shown.size() < 4; ++trace) {
      if (!std::isnan(series[trace]) && shown.insert(series[trace]).second)
        seen += concat(seen.empty() ? "" : "; ", series[trace], " with ", survey_.describe_trace(trace));
    }
    fail("export_onnx: ", node.origin(),
         " gets a number that changes from trace to trace, and no usual formula of the ",
         "dynamic sizes gives it: ", seen, ". Compute it with ops from a tensor of the size, or keep the size fixed");
  }

  std::string unused_name(std::string name) {
    while (!taken_names_.insert(name).second) name += '_';
    return name;
  }

  /// Adds a node with one result, unless there is one just like it.
  std::string add_once(const std::string& type, const Names& inputs, const Attributes& attributes = {}) {
    std::vector<size_t>& alike = shared_nodes_[{type, inputs}];
    for (const size_t i : alike) {
      if (model_.nodes[i].attributes == attributes) return model_.nodes[i].outputs[0];
    }
    alike.push_back(model_.nodes.size());
    model_.nodes.push_back(
        {type, inputs, {unused_name(concat("/sizes/", type, '_', model_.nodes.size()))}, attributes});
    return model_.nodes.back().outputs[0];
  }

  std::string add_constant(const std::vector<Scalar>& numbers, const Shape& shape, DType dtype) {
    const Tensor tensor = tensor_of(numbers, shape, dtype);
    const std::string bytes(reinterpret_cast<const char*>(detail::address_of(tensor)), tensor.nbytes());
    std::string& name = shared_constants_[concat(dtype, shape, bytes)];
    if (name.empty()) {
      name = unused_name(concat("/constant_", model_.constants.size()));
      model_.constants.emplace_back(name, tensor);
    }
    return name;
  }

  /// Gives a vector of one element.
  std::string add_formula(const SizeFormula& formula, DType dtype) {
    if (formula.size >= 0) {
      const auto [node, dim] = size_places_[formula.size];
      const std::string size = add_once("Shape", {names_[node]}, {{"start", dim}, {"end", dim + 1}});
      return dtype == DType::i64 ? size : add_once("Cast", {size}, {{"to", dtype}});
    }
    if (formula.op.empty()) return add_constant({formula.values[0]}, {1}, dtype);
    Names operands;
    for (const SizeFormula& operand : formula.operands) operands.push_back(add_formula(operand, dtype));
    return add_once(formula.op, operands);
  }

  std::string add_numbers(const Node& node, const std::map<size_t, SizeFormula>& formulas) {
    std::vector<Scalar> numbers = node.numbers;
    bool varies = false;
    for (const auto& [i, formula] : formulas) {
      if (formula.size < 0 && formula.op.empty()) {
        numbers[i] = formula.values[0];
      } else {
        varies = true;
      }
    }
    if (!varies) return add_constant(numbers, node.shape, node.dtype);

    Names parts;
    for (size_t i = 0; i < numbers.size(); ++i) {
      const auto found = formulas.find(i);
      if (found == formulas.end()) {
        parts.push_back(add_constant({numbers[i]}, {1}, node.dtype));
        continue;
      }
      const DType dtype = found->second.is_real ? DType::f64 : DType::i64;
      const std::string part = add_formula(found->second, dtype);
      parts.push_back(dtype == node.dtype ? part : add_once("Cast", {part}, {{"to", node.dtype}}));
    }
    std::string list = parts.size() == 1 ? parts[0] : add_once("Concat", parts, {{"axis", 0}});
    if (node.shape.rank() == 1) return list;
    return add_once("Reshape",
                    {list, add_constant({node.shape.begin(), node.shape.end()}, {node.shape.rank()}, DType::i64)});
  }

  std::string add_weight(const Node& node) {
    const std::string place = node.module.empty() ? "" : node.module + '.';
    const std::string name = node.name.empty() ? concat(place, "constant_", model_.constants.size()) : node.name;
    model_.constants.emplace_back(unused_name(name), node.weight.to(Device::cpu()).to(node.dtype).contiguous());
    return model_.constants.back().first;
  }

  std::string add_op(const Node& node) {
    detail::OnnxNode op{node.name, {}, {}, node.attributes};
    for (const int input : node.inputs) op.inputs.push_back(input >= 0 ? names_[input] : "");
    const std::string name = concat(node.module, '/', node.name, '_', model_.nodes.size());
    for (int i = 0; i <= node.last_result; ++i) op.outputs.push_back(unused_name(i == 0 ? name : concat(name, ':', i)));
    results_[op.outputs[0]] = op.outputs;
    return model_.nodes.emplace_back(std::move(op)).outputs[0];
  }

  /// Gives the name of the node's value.
  std::string add(int index) {
    const Node& node = nodes_[index];
    if (node.kind == Node::Kind::input) return model_.inputs.emplace_back(port_of(index, ports_.inputs[index])).name;
    if (!is_needed_[index]) return {};
    if (is_whole_slice(node)) return names_[node.inputs[0]];
    if (node.has_numbers()) return add_numbers(node, formulas_[index]);
    if (node.kind == Node::Kind::result) return results_[names_[node.inputs[0]]][node.last_result];
    return node.kind == Node::Kind::weight ? add_weight(node) : add_op(node);
  }

  detail::OnnxPort port_of(int node, const std::string& name) const {
    detail::OnnxPort port{name, nodes_[node].dtype};
    for (int dim = 0; dim < nodes_[node].shape.rank(); ++dim) {
      const Series size = survey_.size(node, dim);
      auto& entry = port.sizes.emplace_back(nodes_[node].shape[dim]);
      if (constant_value(size)) continue;
      entry = concat(name, "_size_", dim);
      for (size_t i = 0; i < survey_.dimensions().size(); ++i) {
        if (agree(size, survey_.dimension(i))) entry = survey_.dimensions()[i].name;
      }
    }
    return port;
  }

  /// ONNX has no assertion, so a size outside its bounds is made an index outside a table. The value stays as it is.
  std::string with_check(const std::string& value, const Dimension& dimension, const SizeFormula& formula) {
    const auto integer = [&](int64_t number) { return add_constant({number}, {1}, DType::i64); };
    const std::string size = add_formula(formula, DType::i64);
    const std::string is_outside = add_once(
        "Or", {add_once("Less", {size, integer(dimension.least)}), add_once("Less", {integer(dimension.most), size})});
    const std::string index = add_once("Cast", {is_outside}, {{"to", DType::i64}});
    const std::string zero =
        unused_name(concat(dimension.name, " must be from ", dimension.least, " to ", dimension.most));
    model_.nodes.push_back({"Gather", {integer(0), index}, {zero}});
    return add_once("Reshape", {value, add_once("Add", {add_once("Shape", {value}), zero})}, {{"allowzero", 1}});
  }

  void add_outputs() {
    for (size_t output = 0; output < ports_.outputs.size(); ++output) {
      const int node = survey_.graph().outputs[output];
      std::string value = names_[node];
      for (size_t i = 0; i < survey_.dimensions().size(); ++i) {
        const Dimension& dimension = survey_.dimensions()[i];
        if (dimension.is_bounded && size_of_dimension(i)) value = with_check(value, dimension, *size_of_dimension(i));
      }
      model_.nodes.push_back({"Identity", {value}, {ports_.outputs[output]}});
      model_.outputs.push_back(port_of(node, ports_.outputs[output]));
    }
    for (const auto& [place, name] : ports_.output_sizes) {
      auto& size = model_.outputs[place.first].sizes[place.second];
      if (std::holds_alternative<std::string>(size)) size = name;
    }
  }

  const Survey& survey_;
  const std::vector<Node>& nodes_;
  const PortNames& ports_;
  std::vector<Series> sizes_;
  std::vector<std::pair<int, int>> size_places_;  // of each of those: a node, and its dimension
  std::vector<bool> is_needed_;
  std::map<int, std::map<size_t, SizeFormula>> formulas_;  // by node, then by number

  detail::OnnxModel model_;
  Names names_;  // of each node's value
  std::set<std::string> taken_names_;
  std::map<std::string, Names> results_;  // of an op, by the name of its first
  std::map<std::string, std::string> shared_constants_;
  std::map<std::pair<std::string, Names>, std::vector<size_t>> shared_nodes_;
};

}  // namespace

detail::OnnxModel assemble(const Survey& survey, const PortNames& names) { return Assembler(survey, names).run(); }

}  // namespace kiln::exporter
