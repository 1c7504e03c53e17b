#pragma once

#include "kiln/nn/module.h"
#include "kiln/ops/pool.h"

namespace kiln::nn {

/// `max_pool2d` as a layer.
/// Python takes the options from `ceil_mode` on by keyword only.
class MaxPool2d : public Module {
 public:
  explicit MaxPool2d(Size2d kernel_size, const MaxPool2dOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  Size2d kernel_size_;
  MaxPool2dOptions options_;
};

/// `avg_pool2d` as a layer.
class AvgPool2d : public Module {
 public:
  explicit AvgPool2d(Size2d kernel_size, const AvgPool2dOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  Size2d kernel_size_;
  AvgPool2dOptions options_;
};

/// `adaptive_avg_pool2d` as a layer.
class AdaptiveAvgPool2d : public Module {
 public:
  explicit AdaptiveAvgPool2d(Size2d output_size) : output_size_(output_size) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  Size2d output_size_;
};

/// `max_pool1d` as a layer.
/// Python takes the options from `ceil_mode` on by keyword only.
class MaxPool1d : public Module {
 public:
  explicit MaxPool1d(AxisSizes kernel_size, MaxPool1dOptions options = {})
      : kernel_size_(std::move(kernel_size)), options_(std::move(options)) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  AxisSizes kernel_size_;
  MaxPool1dOptions options_;
};

/// `avg_pool1d` as a layer.
class AvgPool1d : public Module {
 public:
  explicit AvgPool1d(AxisSizes kernel_size, AvgPool1dOptions options = {})
      : kernel_size_(std::move(kernel_size)), options_(std::move(options)) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  AxisSizes kernel_size_;
  AvgPool1dOptions options_;
};

/// `adaptive_avg_pool1d` as a layer.
class AdaptiveAvgPool1d : public Module {
 public:
  explicit AdaptiveAvgPool1d(AxisSizes output_size) : output_size_(std::move(output_size)) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  AxisSizes output_size_;
};

}  // namespace kiln::nn
