#include "normalization/group_norm.h"

#include "kiln/detail/draw_log.h"
#include "normalization/composed.h"

namespace kiln {
namespace normalization {
namespace {

using detail::GroupNormAttrs;

bool lies_channels_last(const Tensor& x) { return detail::has_channels_last(x) && !x.is_contiguous(); }

void check_groups(std::string_view function, const Tensor& x, const GroupNormAttrs& attrs) {
  check_input(function, x, attrs.eps);
  require_in(function, x.rank() >= 2, "input must be [N, C, ...] but is ", x.shape());
  require_in(function, attrs.groups >= 1 && x.size(1) % attrs.groups == 0, "the ", x.size(1), " channels of the input ",
             x.shape(), " do not divide into ", attrs.groups, " groups");
}

void infer_group_statistics(Call& call) {
  const Tensor& x = call.input(0);
  check_groups(call.op().name(), x, call.attrs<GroupNormAttrs>());
  for (int i = 0; i < 2; ++i)
    call.add_output({x.size(0), call.attrs<GroupNormAttrs>().groups}, compute_dtype(x.dtype()));
}

/// Checks what group_norm and its gradient share, and declares y or dx.
void infer_like_groups(Call& call) {
  const Tensor& x = call.input(0);
  const std::string& name = call.op().name();
  check_groups(name, x, call.attrs<GroupNormAttrs>());
  check_parameter(name, "the weight", optional_input(call.inputs(), 1), {x.size(1)}, x);
  check_parameter(name, "mean", call.input(3), {x.size(0), call.attrs<GroupNormAttrs>().groups}, x);
  check_parameter(name, "rstd", call.input(4), call.input(3).shape(), x);
  call.add_output(x.shape(), x.dtype(),
                  lies_channels_last(x) ? detail::channels_last_strides(x.shape()) : contiguous_strides(x.shape()));
}

/// The same maths in other ops, on [samples, groups, channels of a group, pixels].
struct Grouped {
  Shape shape;
  Tensor x, mean, rstd;

  /// Without statistics, it finds them from x.
  Grouped(const Tensor& input, const GroupNormAttrs& attrs, const Tensor& given_mean, const Tensor& given_rstd)
      : shape{input.size(0), attrs.groups, input.size(1) / attrs.groups, around_dim(input.shape(), 1).inner},
        x(widened(input).reshape(shape)) {
    const Shape of_groups{shape[0], shape[1], 1, 1};
    mean = given_mean.defined() ? given_mean.reshape(of_groups) : average(x, {2, 3});
    rstd = given_rstd.defined() ? given_rstd.reshape(of_groups)
                                : 1 / sqrt(average((x - mean) * (x - mean), {2, 3}) + attrs.eps);
  }

  Tensor normal() const { return (x - mean) * rstd; }
  Tensor of_channels(const Tensor& vector) const {
    return vector.defined() ? widened(vector).reshape({shape[1], shape[2], 1}) : vector;
  }
};

TensorList composed_group_gradient(const TensorList& inputs, const GroupNormAttrs& attrs) {
  const Grouped grouped(inputs[0], attrs, inputs[3], inputs[4]);
  const Tensor dy = widened(inputs[2]).reshape(grouped.shape), normal = grouped.normal();
  const Tensor grad = scaled(dy, grouped.of_channels(inputs[1]));
  const Tensor dx = attrs.has_own_statistics ? gradient_through_statistics(grad, normal, grouped.rstd, {2, 3}, true)
                                             : grad * grouped.rstd;
  return {dx.reshape(inputs[0].shape()), sum(dy * normal, {0, 3}).flatten(), sum(dy, {0, 3}).flatten()};
}

/// Each layout, in sizes that move in packs and that do not, and in one slice and in several.
std::vector<Sample> group_samples(GroupOp op) {
  std::vector<Sample> all;
  const auto add = [&](const Shape& shape, int64_t groups, bool channels_last, bool is_affine) {
    const auto random = [&] {
      const Tensor values = randn(shape, {DType::f64}) + 1;
      return channels_last ? detail::to_channels_last(values) : values;
    };
    const auto positive = [](const Shape& sizes) { return rand(sizes, {DType::f64}) + 0.5; };
    const auto vector = [&] { return is_affine ? positive({shape[1]}) : Tensor(); };
    TensorList inputs = {random(), vector(), op == GroupOp::gradient ? random() : vector(),
                         positive({shape[0], groups}), positive({shape[0], groups})};
    if (op == GroupOp::statistics) inputs.resize(1);
    all.push_back({inputs, GroupNormAttrs{groups, 0.01, op != GroupOp::norm}});
  };
  add({3, 4}, 2, false, true);
  add({2, 3, 8}, 3, false, false);
  add({2, 8, 1, 3}, 2, true, true);
  add({2, 6, 1101}, 1, false, true);
  add({2, 6, 12, 11}, 2, true, true);
  return all;
}

const Op& group_statistics_op = define_op({
    .name = "group_statistics",
    .infer = infer_group_statistics,
    .samples = [] { return group_samples(GroupOp::statistics); },
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      const Grouped grouped(inputs[0], attrs.as<GroupNormAttrs>(), {}, {});
      return {grouped.mean.flatten(1), grouped.rstd.flatten(1)};
    },
});

const Op& group_gradient_op = define_op({
    .name = "group_norm_grad",
    .infer =
        [](Call& call) {
          infer_like_groups(call);
          const Tensor& x = call.input(0);
          check_upstream(call.input(2), x);
          for (int i = 0; i < 2; ++i) call.add_output({x.size(1)}, compute_dtype(x.dtype()));
        },
    .samples = [] { return group_samples(GroupOp::gradient); },
    .reference = [](const TensorList& inputs,
                    const Attrs& attrs) { return composed_group_gradient(inputs, attrs.as<GroupNormAttrs>()); },
});

TensorList group_norm_backward(const Backward& b) {
  const auto& attrs = b.attrs<GroupNormAttrs>();
  const Tensor x = b.input(0), dy = lies_channels_last(x) ? detail::to_channels_last(b.grad()) : b.grad();
  TensorList inputs = {x, b.input(1), dy, b.input(3), b.input(4)};
  // For a second derivative the statistics are found again, this time on the tape.
  if (attrs.has_own_statistics && is_grad_enabled()) inputs[3] = inputs[4] = Tensor();
  TensorList grads = attrs.has_own_statistics && !is_grad_enabled() ? group_gradient_op.call(inputs, attrs)
                                                                    : composed_group_gradient(inputs, attrs);
  grads.resize(b.has_input(2) ? 3 : b.has_input(1) ? 2 : 1);
  return grads;
}

const Op& group_norm_op = define_op({
    .name = "group_norm",
    .infer =
        [](Call& call) {
          infer_like_groups(call);
          check_parameter("group_norm", "the bias", call.inputs()[2], {call.input(0).size(1)}, call.input(0));
        },
    .keeps = {keep_input(0), keep_input(1), keep_input(3), keep_input(4)},
    .backward = group_norm_backward,
    .constant_inputs = {3, 4},
    .samples = [] { return group_samples(GroupOp::norm); },
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      const Grouped grouped(inputs[0], attrs.as<GroupNormAttrs>(), inputs[3], inputs[4]);
      const Tensor y = scaled(grouped.normal(), grouped.of_channels(inputs[1]));
      return {shifted(y, grouped.of_channels(inputs[2])).reshape(inputs[0].shape())};
    },
});

}  // namespace
}  // namespace normalization

Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  const detail::GroupNormAttrs attrs{num_groups, options.eps};
  normalization::check_groups("group_norm", input, attrs);
  const Tensor x = input.stride(1) == 1 ? detail::to_channels_last(input) : input.contiguous();
  const TensorList statistics = normalization::group_statistics_op.call({x.detach()}, attrs);
  return normalization::group_norm_op({x, weight, bias, statistics[0], statistics[1]}, attrs);
}

Tensor instance_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                     const Tensor& bias, const InstanceNormOptions& options) {
  constexpr std::string_view name = "instance_norm";
  normalization::check_groups(name, input, {1, options.eps});
  const auto [samples, channels, pixels] = around_dim(input.shape(), 1);
  for (const auto& [role, vector] : {std::pair{"running_mean", running_mean},
                                     {"running_var", running_var},
                                     {"the weight", weight},
                                     {"the bias", bias}})
    normalization::check_parameter(name, role, vector, {channels}, input);
  require_in(name, running_mean.defined() == running_var.defined(),
             "needs both running_mean and running_var, or neither");
  if (!options.use_input_stats) {
    require_in(name, running_mean.defined(), "needs running_mean and running_var, or else use_input_stats");
    return batch_norm(input, running_mean, running_var, weight, bias, {.eps = options.eps});
  }

  require_in(name, pixels != 1, "needs more than one value a channel in each sample, but the input is ", input.shape());
  require_in(name, options.momentum >= 0 && options.momentum <= 1, "momentum must lie between 0 and 1 but is ",
             options.momentum);
  Tensor y = group_norm(input, std::max<int64_t>(channels, 1), weight, bias, {.eps = options.eps});
  if (!running_mean.defined() || input.numel() == 0 || detail::is_recomputing()) return y;
  const NoGrad no_grad;
  const Tensor x = widened(input).reshape({samples, channels, pixels});
  running_mean += options.momentum * (mean(x, {0, 2}) - running_mean);
  running_var += options.momentum * (mean(var(x, 2), 0) - running_var);
  return y;
}

}  // namespace kiln
