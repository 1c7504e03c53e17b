// All of these are backward passes. A backward pass is linear in its upstream gradient u, and gives u times the
// Jacobian. So the gradient of that by u, with v upstream, is the Jacobian times v, which is the forward mode.
#include "kiln/derivatives.h"

#include "kiln/autograd.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln {
namespace {

/// The gradient of the sum of `upstream` times `outputs`, for each of `inputs`; zeros where there is none.
TensorList pull_back(const TensorList& outputs, const TensorList& inputs, const TensorList& upstream, bool records) {
  TensorList tracked;
  GradOptions options{.retain_graph = true, .create_graph = records, .allow_unused = true};
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    tracked.push_back(outputs[i]);
    options.grad_outputs.push_back(upstream[i]);
  }
  TensorList gradients = tracked.empty() ? TensorList(inputs.size()) : grad(tracked, inputs, options);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(inputs[i]);
    if (!records) gradients[i] = gradients[i].detach();  // it may be `upstream` itself
  }
  return gradients;
}

/// One recorded call of a function, on inputs of its own, so that no other path to the caller's counts.
class Linearization {
 public:
  Linearization(const char* name, const TensorListFunction& function, const TensorList& given, bool records)
      : name_(name), records_(records) {
    require_in(name, !given.empty(), "got no inputs");
    for (size_t i = 0; i < given.size(); ++i) {
      require_floating("input", i, given[i]);
      inputs.push_back(records && given[i].requires_grad() ? given[i].clone() : given[i].detach().requires_grad_());
    }
    outputs = function(inputs);
    for (size_t i = 0; i < outputs.size(); ++i) require_floating("output", i, outputs[i]);
  }

  /// `v`, which has a tensor like each of `like`, or ones where it is left out.
  TensorList checked(TensorList v, const TensorList& like, const char* what) const {
    require_in(name_, v.empty() || v.size() == like.size(), "got ", v.size(), " tensors in v for ", like.size(), ' ',
               what, 's');
    v.resize(like.size());
    for (size_t i = 0; i < like.size(); ++i) {
      require_in(name_, v[i].defined() || like[i].numel() == 1, "needs a v for ", what, ' ', i, " of shape ",
                 like[i].shape(), ", which is not one number");
      if (!v[i].defined()) v[i] = ones_like(like[i]);
      require_in(name_, v[i].shape() == like[i].shape() && v[i].device() == like[i].device(), what, ' ', i, " is ",
                 like[i].shape(), " on ", like[i].device(), " but its v is ", v[i].shape(), " on ", v[i].device());
    }
    return v;
  }

  TensorList results() const {
    TensorList list = outputs;
    for (Tensor& output : list) output = records_ ? output : output.detach();
    return list;
  }

  /// The function whose Jacobian is this one's transpose: from upstream gradients to those of the inputs.
  Linearization transposed() const {
    TensorList upstream;
    upstream.reserve(outputs.size());
    for (const Tensor& output : outputs) upstream.push_back(ones_like(output));
    return {name_, [&](const TensorList& u) { return pull_back(outputs, inputs, u, true); }, upstream, records_};
  }

  /// For each input, the Jacobian of one output. The first `batch` dimensions, 0 or 1, pair their rows.
  TensorList jacobians_of(const Tensor& output, int batch) const {
    const Shape row = output.shape().slice(batch, output.rank());
    const Tensor places = arange(row.numel(), {.device = output.device()}).view(row);
    std::vector<TensorList> parts(inputs.size());
    for (int64_t place = 0; place < row.numel(); ++place) {
      const Tensor unit = (places == place).to(output.dtype()).expand(output.shape());
      const TensorList gradients = pull_back({output}, inputs, {unit}, records_);
      for (size_t i = 0; i < inputs.size(); ++i) parts[i].push_back(gradients[i]);
    }
    TensorList jacobians;
    for (size_t i = 0; i < inputs.size(); ++i) {
      require_in(name_, output.rank() + inputs[i].rank() - batch <= max_rank, "the Jacobian of ", output.shape(),
                 " by ", inputs[i].shape(), " has too many dimensions: flatten them");
      Shape shape = output.shape();
      for (int dim = batch; dim < inputs[i].rank(); ++dim) shape.push_back(inputs[i].size(dim));
      jacobians.push_back(parts[i].empty() ? zeros(shape, inputs[i].options()) : stack(parts[i], batch).reshape(shape));
    }
    return jacobians;
  }

  /// By output, and then by input.
  std::vector<TensorList> jacobians(int batch, bool is_forward) const {
    std::vector<TensorList> table(outputs.size());
    if (!is_forward || outputs.empty()) {
      for (size_t i = 0; i < outputs.size(); ++i) table[i] = jacobians_of(outputs[i], batch);
      return table;
    }
    const Linearization transpose = transposed();
    for (const Tensor& gradient : transpose.outputs) {
      const TensorList column = transpose.jacobians_of(gradient, batch);
      for (size_t i = 0; i < outputs.size(); ++i) {
        Shape order = Shape::filled(batch, 0);  // the input's dimensions go behind the output's
        for (int dim = gradient.rank(); dim < column[i].rank(); ++dim) order.push_back(dim);
        for (int dim = batch; dim < gradient.rank(); ++dim) order.push_back(dim);
        table[i].push_back(column[i].permute(order));
      }
    }
    return table;
  }

  TensorList inputs, outputs;

 private:
  void require_floating(const char* what, size_t i, const Tensor& tensor) const {
    require_in(name_, tensor.defined(), what, ' ', i, " is undefined");
    require_in(name_, is_floating(tensor.dtype()), what, ' ', i, " must be floating but is ", tensor.dtype());
  }

  const char* name_;
  bool records_;
};

TensorListFunction on_lists(const TensorFunction& function) {
  return [&function](const TensorList& inputs) { return TensorList{function(inputs[0])}; };
}

}  // namespace

OutputAndProduct<TensorList> vjp(const TensorListFunction& function, const TensorList& inputs, const TensorList& v,
                                 const DerivativeOptions& options) {
  const GradMode recording(true);
  const Linearization call("vjp", function, inputs, options.create_graph);
  return {call.results(),
          pull_back(call.outputs, call.inputs, call.checked(v, call.outputs, "output"), options.create_graph)};
}

OutputAndProduct<TensorList> jvp(const TensorListFunction& function, const TensorList& inputs, const TensorList& v,
                                 const DerivativeOptions& options) {
  const GradMode recording(true);
  const Linearization call("jvp", function, inputs, options.create_graph);
  const TensorList tangents = call.checked(v, call.inputs, "input");
  if (call.outputs.empty()) return {};
  const Linearization transpose = call.transposed();
  return {call.results(), pull_back(transpose.outputs, transpose.inputs, tangents, options.create_graph)};
}

std::vector<TensorList> jacobian(const TensorListFunction& function, const TensorList& inputs,
                                 const JacobianOptions& options) {
  const GradMode recording(true);
  return Linearization("jacobian", function, inputs, options.create_graph).jacobians(0, options.forward_mode);
}

Tensor batch_jacobian(const TensorFunction& function, const Tensor& x, const JacobianOptions& options) {
  const GradMode recording(true);
  const Linearization call("batch_jacobian", on_lists(function), {x}, options.create_graph);
  const Tensor& y = call.outputs[0];
  require_in("batch_jacobian", x.rank() > 0 && y.rank() > 0 && x.size(0) == y.size(0),
             "needs a row of the output for each row of the input, but they are ", y.shape(), " and ", x.shape());
  return call.jacobians(1, options.forward_mode)[0][0];
}

std::vector<TensorList> hessian(const std::function<Tensor(const TensorList&)>& function, const TensorList& inputs,
                                const DerivativeOptions& options) {
  const auto gradients = [&](const TensorList& at) {
    const Tensor y = function(at);
    require_in("hessian", y.defined(), "the function gave an undefined tensor");
    require_in("hessian", y.numel() == 1 && is_floating(y.dtype()),
               "the function must give one floating number, but gave ", y.dtype(), ' ', y.shape());
    return pull_back({y}, at, {ones_like(y)}, true);
  };
  const GradMode recording(true);
  return Linearization("hessian", gradients, inputs, options.create_graph).jacobians(0, false);
}

OutputAndProduct<Tensor> vjp(const TensorFunction& function, const Tensor& x, const Tensor& v,
                             const DerivativeOptions& options) {
  const auto [outputs, products] = vjp(on_lists(function), TensorList{x}, TensorList{v}, options);
  return {outputs[0], products[0]};
}

OutputAndProduct<Tensor> jvp(const TensorFunction& function, const Tensor& x, const Tensor& v,
                             const DerivativeOptions& options) {
  const auto [outputs, products] = jvp(on_lists(function), TensorList{x}, TensorList{v}, options);
  return {outputs[0], products[0]};
}

Tensor jacobian(const TensorFunction& function, const Tensor& x, const JacobianOptions& options) {
  return jacobian(on_lists(function), TensorList{x}, options)[0][0];
}

Tensor hessian(const TensorFunction& function, const Tensor& x, const DerivativeOptions& options) {
  return hessian([&](const TensorList& inputs) { return function(inputs[0]); }, TensorList{x}, options)[0][0];
}

}  // namespace kiln
