#include "kiln/nn/normalization.h"

#include <cmath>

#include "kiln/nn/checkpointing.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/normalization.h"
#include "layers/layer_tools.h"

namespace kiln::nn {
namespace {

using detail::concat;
using detail::option;

Tensor full_if(bool wanted, const Shape& shape, Scalar value) { return wanted ? full(shape, value) : Tensor(); }

/// Every layer makes its weight first, so this is where its arguments are checked.
Tensor checked_weight(const char* layer, const Shape& shape, double eps, bool wanted) {
  require_in(layer, shape.rank() > 0, "needs at least one dimension to normalise");
  for (const int64_t size : shape) require_in(layer, size >= 0, "sizes must not be negative, but got ", shape);
  require_in(layer, std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, but is ", eps);
  return full_if(wanted, shape, 1.0);
}

const char* batch_norm_name(int dimensions) { return dimensions == 1 ? "BatchNorm1d" : "BatchNorm2d"; }

const char* instance_norm_name(int dimensions) { return dimensions == 1 ? "InstanceNorm1d" : "InstanceNorm2d"; }

void require_channels(const char* layer, const Tensor& x, int64_t channels) {
  require_in(layer, x.rank() >= 2 && x.size(1) == channels, "the input is ", x.shape(), " but must have ", channels,
             " channels in dimension 1");
}

}  // namespace

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options)
    : weight(add_parameter("weight",
                           checked_weight("LayerNorm", normalized_shape, options.eps, options.elementwise_affine))),
      bias(add_parameter("bias", full_if(options.elementwise_affine && options.bias, normalized_shape, 0.0))),
      normalized_shape_(normalized_shape),
      options_(options) {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return layer_norm(x, normalized_shape_, weight, bias, {.eps = options_.eps});
}

std::string LayerNorm::extra_repr() const {
  return concat(normalized_shape_, option("eps", options_.eps, LayerNormOptions().eps),
                option("elementwise_affine", options_.elementwise_affine, true), option("bias", options_.bias, true));
}

RMSNorm::RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options)
    : weight(add_parameter(
          "weight", checked_weight("RMSNorm", normalized_shape, options.eps.value_or(0), options.elementwise_affine))),
      normalized_shape_(normalized_shape),
      options_(options) {}

Tensor RMSNorm::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return rms_norm(x, normalized_shape_, weight, {.eps = options_.eps});
}

std::string RMSNorm::extra_repr() const {
  return concat(normalized_shape_, options_.eps ? concat(", eps=", *options_.eps) : "",
                option("elementwise_affine", options_.elementwise_affine, true));
}

BatchNorm::BatchNorm(int dimensions, int64_t num_features, const BatchNormOptions& options)
    : weight(add_parameter("weight",
                           checked_weight(batch_norm_name(dimensions), {num_features}, options.eps, options.affine))),
      bias(add_parameter("bias", full_if(options.affine, {num_features}, 0.0))),
      running_mean(add_buffer("running_mean", full_if(options.track_running_stats, {num_features}, 0.0))),
      running_var(add_buffer("running_var", full_if(options.track_running_stats, {num_features}, 1.0))),
      num_batches_tracked(add_buffer("num_batches_tracked", full_if(options.track_running_stats, {}, 0))),
      dimensions_(dimensions),
      num_features_(num_features),
      options_(options) {
  const double momentum = options.momentum.value_or(0);
  require_in(batch_norm_name(dimensions), momentum >= 0 && momentum <= 1, "momentum must be in [0, 1] but is ",
             momentum);
}

Tensor BatchNorm::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  const char* name = batch_norm_name(dimensions_);
  require_in(name, dimensions_ == 1 ? x.rank() == 2 || x.rank() == 3 : x.rank() == 4, "the input is ", x.shape(),
             " but must be ", dimensions_ == 1 ? "[N, C] or [N, C, L]" : "[N, C, H, W]");
  require_channels(name, x, num_features_);
  if (!options_.track_running_stats || !is_training()) {
    return batch_norm(x, running_mean, running_var, weight, bias,
                      {.training = !options_.track_running_stats, .eps = options_.eps});
  }
  Tensor y = options_.momentum ? batch_norm(x, running_mean, running_var, weight, bias,
                                            {.training = true, .momentum = *options_.momentum, .eps = options_.eps})
                               : normalize_and_average(x);
  if (!is_recomputing()) num_batches_tracked += 1;
  return y;
}

/// The momentum is 1 / the count of batches. The count stays on the device, so that a compiled step sees it grow.
Tensor BatchNorm::normalize_and_average(const Tensor& x) const {
  const Tensor batch_mean = running_mean.clone(), batch_var = running_var.clone();
  Tensor y = batch_norm(x, batch_mean, batch_var, weight, bias, {.training = true, .momentum = 1, .eps = options_.eps});
  if (is_recomputing()) return y;
  const Tensor count = num_batches_tracked + 1;
  // Both are found before either is added, so that running out of memory changes neither.
  const Tensor mean_change = (batch_mean - running_mean) / count, var_change = (batch_var - running_var) / count;
  running_mean += mean_change;
  running_var += var_change;
  return y;
}

std::string BatchNorm::extra_repr() const {
  const BatchNormOptions defaults;
  return concat(num_features_, option("eps", options_.eps, defaults.eps),
                options_.momentum ? option("momentum", *options_.momentum, *defaults.momentum) : ", momentum=none",
                option("affine", options_.affine, true),
                option("track_running_stats", options_.track_running_stats, true));
}

InstanceNorm::InstanceNorm(int dimensions, int64_t num_features, const InstanceNormOptions& options)
    : weight(add_parameter(
          "weight", checked_weight(instance_norm_name(dimensions), {num_features}, options.eps, options.affine))),
      bias(add_parameter("bias", full_if(options.affine, {num_features}, 0.0))),
      running_mean(add_buffer("running_mean", full_if(options.track_running_stats, {num_features}, 0.0))),
      running_var(add_buffer("running_var", full_if(options.track_running_stats, {num_features}, 1.0))),
      dimensions_(dimensions),
      num_features_(num_features),
      options_(options) {
  add_buffer("num_batches_tracked",
             full_if(options.track_running_stats, {}, 0));  // PyTorch saves one, and never counts
}

Tensor InstanceNorm::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  if (x.rank() == dimensions_ + 1) return (*this)(x.unsqueeze(0)).squeeze(0);
  const char* name = instance_norm_name(dimensions_);
  require_in(name, x.rank() == dimensions_ + 2, "the input is ", x.shape(), " but must be ",
             dimensions_ == 1 ? "[N, C, L] or [C, L]" : "[N, C, H, W] or [C, H, W]");
  require_channels(name, x, num_features_);
  return instance_norm(x, running_mean, running_var, weight, bias,
                       {.use_input_stats = !options_.track_running_stats || is_training(),
                        .momentum = options_.momentum,
                        .eps = options_.eps});
}

std::string InstanceNorm::extra_repr() const {
  const InstanceNormOptions defaults;
  return concat(num_features_, option("eps", options_.eps, defaults.eps),
                option("momentum", options_.momentum, defaults.momentum), option("affine", options_.affine, false),
                option("track_running_stats", options_.track_running_stats, false));
}

GroupNorm::GroupNorm(int64_t num_groups, int64_t num_channels, const GroupNormOptions& options)
    : weight(add_parameter("weight", checked_weight("GroupNorm", {num_channels}, options.eps, options.affine))),
      bias(add_parameter("bias", full_if(options.affine, {num_channels}, 0.0))),
      num_groups_(num_groups),
      num_channels_(num_channels),
      options_(options) {
  require_in("GroupNorm", num_groups > 0 && num_channels % num_groups == 0, num_channels,
             " channels do not split into ", num_groups, " groups");
}

Tensor GroupNorm::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  require_channels("GroupNorm", x, num_channels_);
  return group_norm(x, num_groups_, weight, bias, {.eps = options_.eps});
}

std::string GroupNorm::extra_repr() const {
  return concat(num_groups_, ", ", num_channels_, option("eps", options_.eps, GroupNormOptions().eps),
                option("affine", options_.affine, true));
}

}  // namespace kiln::nn
