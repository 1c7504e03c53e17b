#include "normalization/batch_norm.h"

#include "kiln/detail/draw_log.h"
#include "normalization/composed.h"

namespace kiln {
namespace normalization {
namespace {

/// How tensors of one value a channel meet x in other ops.
struct Channels {
  Shape broadcast;
  Dims others;
  int64_t count = 1;  // of a channel's values

  explicit Channels(const Shape& x) : broadcast(Shape::filled(x.rank(), 1)) {
    broadcast[1] = x[1];
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (dim == 1) continue;
      others.push_back(dim);
      count *= x[dim];
    }
  }

  Tensor operator()(const Tensor& vector) const {
    return vector.defined() ? widened(vector).reshape(broadcast) : vector;
  }
};

/// Checks x and the weight, and declares the outputs, which are alike for all the ops.
void infer_channels(Call& call, bool gives_images = true) {
  const Tensor& x = call.input(0);
  check_input(call.op().name(), x, call.attrs<BatchNormOptions>().eps);
  require(x.rank() >= 2, "input must be [N, C, ...] but is ", x.shape());
  check_parameter(call.op().name(), "the weight", optional_input(call.inputs(), 1), {x.size(1)}, x);
  const bool channels_last = detail::has_channels_last(x) && !x.is_contiguous();
  const Strides strides = channels_last ? detail::channels_last_strides(x.shape()) : strides_like(x.shape(), x);
  if (gives_images) call.add_output(x.shape(), x.dtype(), strides);
  for (int i = 0; i < 2; ++i) call.add_output({x.size(1)}, compute_dtype(x.dtype()));
}

void check_vector(const Call& call, const char* name, const Tensor& vector) {
  check_parameter(call.op().name(), name, vector, {call.input(0).size(1)}, call.input(0));
}

template <bool gives_images>
void infer_forward(Call& call) {
  require(gives_images || call.attrs<BatchNormOptions>().training, "finds statistics only in training");
  infer_channels(call, gives_images);
  check_vector(call, "the bias", optional_input(call.inputs(), 2));
  check_vector(call, "running_mean", optional_input(call.inputs(), 3));
  check_vector(call, "running_var", optional_input(call.inputs(), 4));
  require(call.has_input(3) == call.has_input(4), "needs both running_mean and running_var, or neither");
  const auto& options = call.attrs<BatchNormOptions>();
  if (!options.training) return require(call.has_input(3), "evaluation needs running_mean and running_var");

  const Shape& shape = call.input(0).shape();
  require(Channels(shape).count != 1, "training needs more than one value a channel, but the input is ", shape);
  require(options.momentum >= 0 && options.momentum <= 1, "momentum must lie between 0 and 1 but is ",
          options.momentum);
  if (!call.has_input(3)) return;
  call.will_write(3);
  call.will_write(4);
}

void infer_gradient(Call& call) {
  infer_channels(call);
  check_upstream(call.input(2), call.input(0));
  check_vector(call, "mean", call.input(3));
  check_vector(call, "rstd", call.input(4));
}

TensorList composed_forward(const TensorList& inputs, const Attrs& attrs) {
  const auto& [training, momentum, eps] = attrs.as<BatchNormOptions>();
  const Tensor &x = inputs[0], &running_mean = inputs[3], &running_var = inputs[4];
  const Channels channels(x.shape());
  const Tensor center = training ? average(x, channels.others) : channels(running_mean);
  const Tensor variance = training ? average((x - center) * (x - center), channels.others) : channels(running_var);
  if (training && running_mean.defined() && channels.count > 0) {
    const double unbiased = static_cast<double>(channels.count) / static_cast<double>(channels.count - 1);
    running_mean += momentum * (center.flatten() - running_mean);
    running_var += momentum * (unbiased * variance.flatten() - running_var);
  }
  const Tensor rstd = 1 / sqrt(variance + eps);
  return {shifted(scaled((x - center) * rstd, channels(inputs[1])), channels(inputs[2])), center.flatten(),
          rstd.flatten()};
}

TensorList composed_gradient(const TensorList& inputs, const Attrs& attrs) {
  const Channels channels(inputs[0].shape());
  const Tensor dy = widened(inputs[2]), rstd = channels(inputs[4]);
  const Tensor normal = (inputs[0] - channels(inputs[3])) * rstd, grad = scaled(dy, channels(inputs[1]));
  return {attrs.as<BatchNormOptions>().training ? gradient_through_statistics(grad, normal, rstd, channels.others, true)
                                                : grad * rstd,
          sum(dy * normal, channels.others), sum(dy, channels.others)};
}

/// Each layout, in sizes that move in packs and that do not, in training and in evaluation.
std::vector<Sample> forward_samples() {
  std::vector<Sample> all;
  const auto add = [&](const Shape& shape, bool channels_last, bool training, bool is_plain = false) {
    const TensorOptions f64{DType::f64};
    const Tensor x = randn(shape, f64) + 1;
    const auto vector = [&] { return is_plain ? Tensor() : rand({shape[1]}, f64) + 0.5; };
    all.push_back({{channels_last ? detail::to_channels_last(x) : x, vector(), vector(), vector(), vector()},
                   BatchNormOptions{.training = training, .momentum = 0.25, .eps = 0.01}});
  };
  add({6, 3}, false, true);
  add({2, 3, 8}, false, true, true);
  add({2, 2, 3}, false, false);
  add({2, 8, 1, 3}, true, true);
  add({2, 3, 2, 2}, true, false);
  add({3, 9, 7, 7}, true, true);
  return all;
}

std::vector<Sample> gradient_samples() {
  std::vector<Sample> all = forward_samples();
  for (auto& [inputs, attrs] : all) {
    const TensorList outputs = composed_forward(inputs, attrs);
    inputs = {inputs[0], inputs[1], outputs[0].copy_(randn(inputs[0].shape())), outputs[1], outputs[2]};
  }
  return all;
}

const Op& gradient_op = define_op({
    .name = "batch_norm_grad",
    .infer = infer_gradient,
    .samples = gradient_samples,
    .reference = composed_gradient,
});

/// What x gets from the gradients of the saved statistics, which a second derivative sends them.
Tensor gradient_from_statistics(const Backward& b) {
  const Channels channels(b.input_shape(0));
  const Tensor rstd = channels(b.output(2));
  const Tensor by_rstd = channels(b.grad(2)) * rstd * rstd * rstd * (b.input(0) - channels(b.output(1)));
  return (channels(b.grad(1)) - by_rstd) / channels.count;
}

TensorList backward(const Backward& b) {
  const bool training = b.attrs<BatchNormOptions>().training;
  const Tensor x = b.input(0);
  const Tensor dy = detail::has_channels_last(x) && !x.is_contiguous() ? detail::to_channels_last(b.grad()) : b.grad();
  const auto saved = [&](size_t i) { return training ? b.output(i) : b.output(i).detach(); };
  const TensorList inputs = {x, b.input(1), dy, saved(1), saved(2)};
  TensorList grads =
      is_grad_enabled() ? composed_gradient(inputs, b.raw_attrs()) : gradient_op.call(inputs, b.raw_attrs());
  const bool from_mean = b.has_grad(1), from_rstd = b.has_grad(2);
  if (training && (from_mean || from_rstd)) grads[0] = grads[0] + gradient_from_statistics(b);
  grads.resize(b.has_input(2) ? 3 : b.has_input(1) ? 2 : 1);
  return grads;
}

const Op& forward_op = define_op({
    .name = "batch_norm",
    .infer = infer_forward<true>,
    .keeps = {keep_input(0), keep_input(1), keep_output(1), keep_output(2)},
    .backward = backward,
    .constant_inputs = {3, 4},
    .samples = forward_samples,
    .reference = composed_forward,
});

// Only `compile` calls it, after the tape has done its work, so it needs no backward rule.
const Op& statistics_op = define_op({
    .name = "batch_statistics",
    .infer = infer_forward<false>,
    .samples =
        [] {
          std::vector<Sample> all = forward_samples();
          std::erase_if(all, [](const Sample& sample) { return !sample.attrs.as<BatchNormOptions>().training; });
          return all;
        },
    .reference =
        [](const TensorList& inputs, const Attrs& attrs) {
          const TensorList outputs = composed_forward(inputs, attrs);
          return TensorList{outputs[1], outputs[2]};
        },
});

}  // namespace
}  // namespace normalization

Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, const BatchNormOptions& options) {
  for (const Tensor* running : {&running_mean, &running_var}) {
    require_in("batch_norm", !is_grad_enabled() || !running->defined() || !running->requires_grad(),
               "the running statistics have no gradient, but one of them requires one: detach it");
  }
  if (options.training && detail::is_recomputing())  // the first run has moved the running statistics
    return normalization::forward_op.call({input, weight, bias, {}, {}}, options)[0];
  return normalization::forward_op.call({input, weight, bias, running_mean, running_var}, options)[0];
}

}  // namespace kiln
