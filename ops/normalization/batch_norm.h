#pragma once

#include <algorithm>

#include "copy/channels_last.h"
#include "kiln/ops/normalization.h"
#include "normalization/parameter.h"

/// Batch normalisation is three ops, whose attributes are the `BatchNormOptions`:
///
///   op                inputs                                       outputs
///   batch_norm        x, weight, bias, running_mean, running_var   y, mean, rstd
///   batch_statistics  the same, in training                        mean, rstd
///   batch_norm_grad   x, weight, dy, mean, rstd                    dx, dweight, dbias
///
/// `compile` calls the second, and leaves the rest of the work to generated code.
///
/// mean and rstd = 1 / sqrt(variance + eps) are what the call normalised by. The outputs for each channel have the
/// compute dtype. This file holds what is done once for a channel, on either device.
namespace kiln::normalization {

/// x in memory as [outer, channels, inner]. For channels-last, inner is 1.
inline AroundDim channel_extent(const Call& call) {
  const Tensor& x = call.input(0);
  const AroundDim extent = around_dim(x.shape(), 1);
  return x.is_contiguous() ? extent : AroundDim{extent.outer * extent.inner, extent.size, 1};
}

inline bool gives_y(const Call& call) { return call.outputs().size() == 3; }

/// Gives y from x.
template <class C>
struct ChannelMap {
  C mean, scale, shift;

  KILN_HOST_DEVICE C operator()(C x) const { return (x - mean) * scale + shift; }
};

template <class T>
struct ChannelForward {
  using C = Compute<T>;

  Parameter<T> weight, bias, running_mean, running_var;
  C *mean, *rstd;
  int64_t count;  ///< Of a channel's values.
  C momentum, eps;
  bool training;

  explicit ChannelForward(const Call& call)
      : weight(call, 1),
        bias(call, 2),
        running_mean(call, 3),
        running_var(call, 4),
        mean(call.out<C>(call.outputs().size() - 2)),
        rstd(call.out<C>(call.outputs().size() - 1)),
        count(call.input(0).numel() / call.input(0).size(1)),
        momentum(static_cast<C>(call.attrs<BatchNormOptions>().momentum)),
        eps(static_cast<C>(call.attrs<BatchNormOptions>().eps)),
        training(call.attrs<BatchNormOptions>().training) {}

  /// In training: saves the batch's statistics and moves the running ones. `spread` is the sum of squared deviations.
  KILN_HOST_DEVICE void record(int64_t channel, C batch_mean, C spread) const {
    mean[channel] = batch_mean;
    rstd[channel] = inverse_deviation(count > 0 ? spread / static_cast<C>(count) : 0, eps);
    if (!running_mean.is_given() || count == 0) return;
    running_mean.set(channel, (1 - momentum) * running_mean.get(channel) + momentum * batch_mean);
    running_var.set(channel, (1 - momentum) * running_var.get(channel) + momentum * spread / static_cast<C>(count - 1));
  }

  /// In training it must follow `record`. In evaluation, the one caller that `saves` writes the statistics out.
  KILN_HOST_DEVICE ChannelMap<C> map(int64_t channel, bool saves) const {
    const C center = training ? mean[channel] : running_mean.get(channel);
    const C scale = training ? rstd[channel] : inverse_deviation(running_var.get(channel), eps);
    if (!training && saves) {
      mean[channel] = center;
      rstd[channel] = scale;
    }
    return {center, scale * weight.get(channel, 1), bias.get(channel)};
  }
};

/// Gives dx from x and dy. With fixed statistics dx does not depend on x, even an infinite one.
template <class T>
struct ChannelGradientMap {
  using C = Compute<T>;

  C mean, scale, level, slope;

  KILN_HOST_DEVICE C operator()(C x, C dy) const { return (dy - level - (slope == 0 ? 0 : x - mean) * slope) * scale; }
};

template <class T>
struct ChannelGradient {
  using C = Compute<T>;

  Parameter<T> weight, mean, rstd;
  C *dweight, *dbias;
  C share = 0;  ///< Of one value in the statistics: 0 if they are fixed.

  explicit ChannelGradient(const Call& call)
      : weight(call, 1), mean(call, 3), rstd(call, 4), dweight(call.out<C>(1)), dbias(call.out<C>(2)) {
    const Tensor& x = call.input(0);
    if (call.attrs<BatchNormOptions>().training && x.numel() > 0)
      share = static_cast<C>(static_cast<double>(x.size(1)) / static_cast<double>(x.numel()));
  }

  /// From the sums of dy and of dy * (x - mean).
  KILN_HOST_DEVICE void record(int64_t channel, C plain, C weighted) const {
    dweight[channel] = weighted * rstd.get(channel);
    dbias[channel] = plain;
  }

  /// It must follow `record`.
  KILN_HOST_DEVICE ChannelGradientMap<T> map(int64_t channel, bool /*saves*/) const {
    const C scale = rstd.get(channel);
    const C level = share == 0 ? 0 : dbias[channel] * share, slope = share == 0 ? 0 : dweight[channel] * share * scale;
    return {mean.get(channel), scale * weight.get(channel, 1), level, slope};
  }
};

/// Adds a kernel that follows `channel_extent` to these ops, once for each layout.
/// `images` are the inputs like x.
inline bool add_channel_kernels(std::initializer_list<const char*> ops, const std::vector<size_t>& images,
                                Kernel kernel) {
  const auto add = [&] {
    for (const char* op : ops) add_kernel(op, kernel);
  };
  kernel.name = "contiguous";
  add();
  kernel.name = "channels_last";
  kernel.priority = 1;
  kernel.strided = true;
  kernel.accepts = [images](const Call& call) {
    return !call.input(0).is_contiguous() &&
           std::ranges::all_of(images, [&](size_t i) { return detail::has_channels_last(call.input(i)); });
  };
  add();
  return true;
}

}  // namespace kiln::normalization
