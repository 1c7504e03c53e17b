#include "subject.h"

#include <cmath>

#include "kiln/autograd.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/unravel_index.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "precision.h"
#include "src/trials/effects.h"

namespace kiln::detail::gradients {
namespace {

int64_t total_size(const std::vector<Part>& parts) {
  return parts.empty() ? 0 : parts.back().offset + parts.back().size();
}

/// Gathers rows of results on the device, so that the host waits once for them all. What is not put is 0.
class Readback {
 public:
  Readback(size_t rows, const std::vector<Part>& parts)
      : table_(zeros({static_cast<int64_t>(rows), total_size(parts)},
                     {DType::f64, parts.empty() ? Device() : parts[0].options.device})) {}

  void put(size_t row, const Part& part, const Tensor& value) const {
    if (value.defined())
      table_[row].slice(0, part.offset, part.offset + part.size()).view(part.shape).copy_(value.detach());
  }
  void refuse(size_t row) const { table_[row].fill_(std::nan("")); }

  std::vector<Values> read() const {
    const Tensor on_host = table_.to(Device::cpu());
    std::vector<Values> rows(table_.size(0));
    for (size_t row = 0; row < rows.size(); ++row) rows[row] = on_host[row].to_vector<double>();
    return rows;
  }

 private:
  Tensor table_;
};

Tensor widened(const Tensor& tensor) { return checking::floats_as(tensor, DType::f64); }

/// A copy with the same strides, gaps and repeats, so that the rules meet what the caller gave.
Tensor copy_with_strides(const Tensor& tensor) {
  if (tensor.numel() == 0) return tensor.clone();
  Layout layout = impl_of(tensor);
  const auto span = static_cast<int64_t>(span_bytes(layout) / size_of(layout.dtype));
  const Tensor flat =
      make_tensor({{span}, {1}, layout.offset, layout.dtype, layout.device}, impl_of(tensor).storage).clone();
  layout.offset = 0;
  return make_tensor(layout, impl_of(flat).storage);
}

int64_t handle_count(const Tensor& tensor) { return TensorAccess::handle(tensor).use_count(); }

}  // namespace

Shape Part::index(int64_t flat) const { return unravel_index(flat, shape); }

TensorList pull(const TensorList& outputs, const TensorList& upstream, const TensorList& leaves, bool create_graph) {
  TensorList tracked;
  GradOptions options{.retain_graph = true, .create_graph = create_graph, .allow_unused = true};
  for (size_t i = 0; i < std::min(outputs.size(), upstream.size()); ++i) {
    if (!upstream[i].defined() || !checking::needs_gradient(outputs[i])) continue;
    tracked.push_back(outputs[i]);
    options.grad_outputs.push_back(upstream[i]);
  }
  try {
    return grad(tracked, leaves, options);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    throw BackwardError(error.what());
  }
}

Subject::Subject(const Problem& problem, bool in_f64) : problem_(problem), module_(problem.module) {
  TensorList given = problem.inputs;
  given.insert(given.end(), module_.tensors().begin(), module_.tensors().end());
  std::ranges::transform(given, std::back_inserter(is_tracked_), checking::needs_gradient);
  tensors_ = checking::mapped(given, [&](const Tensor& x) { return in_f64 ? widened(x.detach()) : x.detach(); });

  int number = 0;
  const auto add = [&](size_t place, const std::string& name) {
    const Tensor& tensor = tensors_[place];
    if (is_tracked_[place] && tensor.numel() > 0)
      variables_.push_back({place, number, name, tensor.shape(), tensor.options(), total_size(variables_)});
    ++number;
  };
  const size_t own_inputs = problem.inputs.size() - problem.upstream_names.size();
  for (size_t i = 0; i < own_inputs; ++i) add(i, checking::name_in(problem.input_names, "input", i));
  for (size_t i = 0; i < module_.parameters().size(); ++i) add(problem.inputs.size() + i, module_.parameters()[i].name);
  for (size_t i = 0; i < problem.upstream_names.size(); ++i) add(own_inputs + i, problem.upstream_names[i]);
  variable_values_ = variables_of({tensors_, {}, {}, {}, {}});

  first_ = run();
  // A gradient that is not tracked is a mistake, and so is a function with no tracked output at all.
  const bool may_be_constant = problem.order == 1 && std::ranges::any_of(first_.results, checking::needs_gradient);
  for (size_t i = 0; i < first_.results.size(); ++i) {
    const Tensor& result = first_.results[i];
    if (!checking::holds_floats(result) || result.numel() == 0) continue;
    const std::string name = checking::name_in(problem.output_names, "output", i);
    if (may_be_constant && !result.requires_grad()) {
      constant_outputs_.push_back(name);
    } else {
      outputs_.push_back({i, static_cast<int>(i), name, result.shape(), result.options(), total_size(outputs_)});
    }
  }
  output_values_ = values_of(first_);
}

DType Subject::dtype() const {
  DType coarsest = DType::f64;
  for (const auto* parts : {&variables_, &outputs_}) {
    for (const Part& part : *parts) coarsest = coarser(coarsest, *part.options.dtype);
  }
  return coarsest;
}

std::span<const Tensor> Subject::module_share(const TensorList& tensors) const {
  return std::span(tensors).subspan(problem_.inputs.size());
}

// Inputs are tracked for the differences too, as the function may itself take a gradient.
TensorList Subject::call(const GradcheckFunction& function, const TensorList& tensors) const {
  const TensorList inputs(tensors.begin(), tensors.begin() + std::ssize(problem_.inputs));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_tracked_[i]) inputs[i].requires_grad_();
  }
  set_random_state(random_);
  return function(inputs);
}

void Subject::check_results(const TensorList& results, bool must_be_f64) const {
  const char* const source = method_ == Report::Method::reference ? "the reference" : "another call";
  const size_t least = outputs_.empty() ? 0 : outputs_.back().place + 1;
  require_in(problem_.caller(), results.size() >= least && results.size() <= first_.results.size(),
             "the function gave ", first_.results.size(), " outputs, but ", source, " gave ", results.size());
  for (const Part& output : outputs_) {
    const Tensor& result = results[output.place];
    require_in(problem_.caller(), result.defined(), source, " left ", output.name, " undefined");
    require_in(problem_.caller(), result.shape() == output.shape, output.name, " is ", output.shape, ", but ", source,
               " gave ", result.shape());
    require_in(problem_.caller(), !must_be_f64 || result.dtype() == DType::f64, "from f64 inputs, ", source, " gave ",
               output.name, " in ", result.dtype());
  }
}

Subject::Point Subject::moved(const std::function<double(const Part&, size_t)>& move) const {
  Point point;
  for (const Part& variable : variables_) {
    Values& values = point.emplace_back(point.size(), variable.size()).second;
    for (int64_t j = 0; j < variable.size(); ++j) values[j] = move(variable, variable.offset + j);
  }
  return point;
}

Subject::Run Subject::run(const Point& point) const {
  Run run;
  run.point = point;
  run.tensors = checking::mapped(tensors_, copy_with_strides);
  for (const auto& [i, moved] : point) {
    Tensor& own = run.tensors[variables_[i].place];
    own = empty_like(own).copy_(tensor(moved, own.shape()));
  }
  const size_t inputs = problem_.inputs.size();
  for (const Part& variable : variables_)
    run.leaves.push_back(variable.place < inputs ? run.tensors[variable.place]
                                                 : module_.tensors()[variable.place - inputs]);
  // The tape holds a handle of each leaf that it leads to.
  std::vector<int64_t> handles;
  for (const Tensor& leaf : run.leaves) handles.push_back(handle_count(leaf));
  {
    const ModuleState::Substitute substitute(module_, module_share(run.tensors));
    run.results = call(problem_.function, run.tensors);
  }
  for (size_t i = 0; i < handles.size(); ++i) run.reaches.push_back(handle_count(run.leaves[i]) > handles[i]);
  return run;
}

Values Subject::values_of(const Run& run) const {
  const ModuleState::Substitute substitute(module_, module_share(run.tensors));
  check_results(run.results, false);
  const Readback values(1, outputs_);
  for (const Part& output : outputs_) values.put(0, output, run.results[output.place]);
  return values.read()[0];
}

Values Subject::variables_of(const Run& run) const {
  const Readback values(1, variables_);
  for (const Part& variable : variables_) values.put(0, variable, run.tensors[variable.place]);
  return values.read()[0];
}

std::vector<Values> Subject::pull_back(const Run& run, size_t count,
                                       const std::function<TensorList(size_t)>& upstream) const {
  if (!uses_tapes_once_) return pull_back_on(run, 0, count, upstream);
  std::vector<Values> gradients;
  gradients.reserve(count);
  for (size_t row = 0; row < count; ++row) gradients.push_back(pull_back_on(this->run(run.point), row, 1, upstream)[0]);
  return gradients;
}

std::vector<Values> Subject::pull_back_on(const Run& run, size_t first, size_t count,
                                          const std::function<TensorList(size_t)>& upstream) const {
  const ModuleState::Substitute substitute(module_, module_share(run.tensors));
  TensorList results;
  for (const Part& output : outputs_) results.push_back(run.results[output.place]);
  const Readback gradients(count, variables_);
  for (size_t row = 0; row < count; ++row) {
    const TensorList grads = pull(results, upstream(first + row), run.leaves, false);
    for (size_t i = 0; i < variables_.size(); ++i) gradients.put(row, variables_[i], grads[i]);
  }
  return gradients.read();
}

TensorList Subject::upstream_for(size_t output, const Values& values) const {
  TensorList upstream(outputs_.size());
  upstream[output] = tensor(values, outputs_[output].shape, outputs_[output].options);
  return upstream;
}

void Subject::use(Report::Method method) {
  method_ = method;
  const bool widens = method == Report::Method::widened || method == Report::Method::reference;
  centre_ = widens ? checking::mapped(tensors_, widened) : tensors_;
}

std::vector<Values> Subject::evaluate(size_t count, const std::function<Point(size_t)>& point, bool may_refuse) const {
  const GradcheckFunction& function = method_ == Report::Method::reference ? problem_.reference
                                      : problem_.unrecorded                ? problem_.unrecorded
                                                                           : problem_.function;
  const Readback values(count, outputs_);
  for (size_t row = 0; row < count; ++row) {
    TensorList tensors = centre_;
    for (const auto& [i, moved] : point(row)) tensors[variables_[i].place] = tensor(moved, variables_[i].shape);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].defined()) tensors[i] = empty_like(centre_[i]).copy_(tensors[i]);
    }
    const ModuleState::Substitute substitute(module_, module_share(tensors));
    try {
      const TensorList results = call(function, tensors);
      check_results(results, method_ != Report::Method::low_precision);
      for (const Part& output : outputs_) values.put(row, output, results[output.place]);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      if (!may_refuse) throw;
      refusal_ = error.what();
      values.refuse(row);
    }
  }
  return values.read();
}

}  // namespace kiln::detail::gradients
