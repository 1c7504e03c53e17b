#pragma once

#include "kiln/nn/module.h"
#include "kiln/ops/conv.h"

/// The parameters of a convolution start uniform within 1 / sqrt(the elements of `weight[0]`).
namespace kiln::nn {

/// Options of `Conv1d`.
struct Conv1dOptions {
  int64_t stride = 1;
  Padding padding = 0;  ///< One number, or `Padding::same`.
  int64_t dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

/// `conv1d` as a layer.
class Conv1d : public Module {
 public:
  Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Conv1dOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_channels, in_channels / groups, kernel_size]
  Tensor& bias;    ///< [out_channels], or undefined

 private:
  kiln::Conv1dOptions options_;
};

/// Options of `Conv2d`.
struct Conv2dOptions {
  Size2d stride = 1;
  Padding padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

/// `conv2d` as a layer.
class Conv2d : public Module {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_channels, in_channels / groups, height, width]
  Tensor& bias;    ///< [out_channels], or undefined

 private:
  kiln::Conv2dOptions options_;
};

/// Options of `Conv3d`.
struct Conv3dOptions {
  AxisSizes stride = 1;
  Padding3d padding = 0;  ///< One number or three, or `Padding::same`.
  AxisSizes dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

/// `conv3d` as a layer.
class Conv3d : public Module {
 public:
  Conv3d(int64_t in_channels, int64_t out_channels, const AxisSizes& kernel_size, const Conv3dOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_channels, in_channels / groups, depth, height, width]
  Tensor& bias;    ///< [out_channels], or undefined

 private:
  kiln::Conv3dOptions options_;
};

/// Options of `ConvTranspose1d`.
struct ConvTranspose1dOptions {
  AxisSizes stride = 1;
  AxisSizes padding = 0;
  AxisSizes output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  AxisSizes dilation = 1;
};

/// `conv_transpose1d` as a layer.
class ConvTranspose1d : public Module {
 public:
  ConvTranspose1d(int64_t in_channels, int64_t out_channels, const AxisSizes& kernel_size,
                  const ConvTranspose1dOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [in_channels, out_channels / groups, kernel_size]
  Tensor& bias;    ///< [out_channels], or undefined

 private:
  kiln::ConvTranspose1dOptions options_;
};

/// Options of `ConvTranspose2d`.
struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Size2d dilation = 1;
};

/// `conv_transpose2d` as a layer.
class ConvTranspose2d : public Module {
 public:
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size,
                  const ConvTranspose2dOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [in_channels, out_channels / groups, height, width]
  Tensor& bias;    ///< [out_channels], or undefined

 private:
  kiln::ConvTranspose2dOptions options_;
};

}  // namespace kiln::nn
