#pragma once

#include <optional>

#include "kiln/nn/module.h"

/// A normalisation's weight starts at 1 and its bias at 0. One that the options leave out is undefined.
namespace kiln::nn {

/// Options of `LayerNorm`.
struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;  ///< Whether there is a weight, and may be a bias.
  bool bias = true;
};

/// `layer_norm` as a layer.
class LayerNorm : public Module {
 public:
  explicit LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options = {});
  /// Over the last dimension.
  explicit LayerNorm(int64_t size, const LayerNormOptions& options = {}) : LayerNorm(Shape{size}, options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< Of `normalized_shape`, as is the bias.
  Tensor& bias;

 private:
  Shape normalized_shape_;
  LayerNormOptions options_;
};

/// Options of `RMSNorm`.
struct RMSNormOptions {
  std::optional<double> eps = {};  ///< By default that of `rms_norm`.
  bool elementwise_affine = true;  ///< Whether there is a weight.
};

/// `rms_norm` as a layer.
class RMSNorm : public Module {
 public:
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options = {});
  /// Over the last dimension.
  explicit RMSNorm(int64_t size, const RMSNormOptions& options = {}) : RMSNorm(Shape{size}, options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< Of `normalized_shape`.

 private:
  Shape normalized_shape_;
  RMSNormOptions options_;
};

/// Options of `BatchNorm1d` and `BatchNorm2d`.
struct BatchNormOptions {
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;  ///< With none, the running statistics are the mean over all batches.
  bool affine = true;                    ///< Whether there are a weight and a bias.
  bool track_running_stats = true;       ///< Without them, evaluation too uses the batch's own statistics.
};

/// `batch_norm` as a layer: by the batch's statistics in training mode, and by the running ones outside it.
class BatchNorm : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_features], as are the bias and the running statistics.
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;  ///< i64, of rank 0.

 protected:
  /// For inputs with one or two dimensions after the channels.
  BatchNorm(int dimensions, int64_t num_features, const BatchNormOptions& options);

 private:
  Tensor normalize_and_average(const Tensor& x) const;

  int dimensions_;
  int64_t num_features_;
  BatchNormOptions options_;
};

/// For inputs [N, C] or [N, C, L].
class BatchNorm1d : public BatchNorm {
 public:
  explicit BatchNorm1d(int64_t num_features, const BatchNormOptions& options = {})
      : BatchNorm(1, num_features, options) {}
};

/// For inputs [N, C, H, W].
class BatchNorm2d : public BatchNorm {
 public:
  explicit BatchNorm2d(int64_t num_features, const BatchNormOptions& options = {})
      : BatchNorm(2, num_features, options) {}
};

/// Options of `InstanceNorm1d` and `InstanceNorm2d`.
struct InstanceNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = false;               ///< Whether there are a weight and a bias.
  bool track_running_stats = false;  ///< With them, evaluation uses those, and not each sample's own.
};

/// `instance_norm` as a layer.
class InstanceNorm : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_features], as are the bias and the running statistics.
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;

 protected:
  /// For inputs with one or two dimensions after the channels.
  InstanceNorm(int dimensions, int64_t num_features, const InstanceNormOptions& options);

 private:
  int dimensions_;
  int64_t num_features_;
  InstanceNormOptions options_;
};

/// For inputs [N, C, L] or [C, L].
class InstanceNorm1d : public InstanceNorm {
 public:
  explicit InstanceNorm1d(int64_t num_features, const InstanceNormOptions& options = {})
      : InstanceNorm(1, num_features, options) {}
};

/// For inputs [N, C, H, W] or [C, H, W].
class InstanceNorm2d : public InstanceNorm {
 public:
  explicit InstanceNorm2d(int64_t num_features, const InstanceNormOptions& options = {})
      : InstanceNorm(2, num_features, options) {}
};

/// Options of `GroupNorm`.
struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;  ///< Whether there are a weight and a bias.
};

/// `group_norm` as a layer.
class GroupNorm : public Module {
 public:
  GroupNorm(int64_t num_groups, int64_t num_channels, const GroupNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_channels], as is the bias.
  Tensor& bias;

 private:
  int64_t num_groups_, num_channels_;
  GroupNormOptions options_;
};

}  // namespace kiln::nn
