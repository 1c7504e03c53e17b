#pragma once

#include <algorithm>
#include <utility>

#include "copy/channels_last.h"
#include "kiln/detail/group_norm.h"
#include "normalization/parameter.h"

/// What the kernels of group normalisation do alike on each device. They work in up to three stages:
///
///   1. One pass over x takes two sums for each slice, which is a short run of pixels of one channel of one sample.
///   2. Those are added up in f64, for each group and, in the gradient, for each channel.
///   3. One pass writes y or dx.
///
/// group_statistics is the first two, group_norm the last, and group_norm_grad all three.
namespace kiln::normalization {

enum class GroupOp : uint8_t { statistics, norm, gradient };

/// With d = x - origin, the sums of w and of w * d. For the statistics w is d, and for the gradient it is dy. The
/// origin is the slice's first value, so that a large mean costs no digits.
template <class C>
struct SliceSums {
  C origin, plain, weighted;
};

struct GroupSums {
  double plain, weighted;

  KILN_HOST_DEVICE GroupSums operator+(const GroupSums& other) const {
    return {plain + other.plain, weighted + other.weighted};
  }
};

/// Gives y or dx for one channel of one sample.
template <class C>
struct GroupMap {
  C mean, slope, shift, scale;

  KILN_HOST_DEVICE C operator()(C x) const { return (x - mean) * slope + shift; }
  KILN_HOST_DEVICE C operator()(C x, C dy) const { return (*this)(x) + dy * scale; }
};

/// x lies in memory as [samples, channels, pixels] if it is planar, and else as [samples, pixels, channels].
struct GroupExtent {
  int64_t samples, channels, pixels, groups, per_group;
  bool is_planar;
  int64_t slice = 1, slices = 0;  ///< The pixels in a slice, and the slices in a channel.

  explicit GroupExtent(const Call& call)
      : samples(call.input(0).size(0)),
        channels(call.input(0).size(1)),
        pixels(around_dim(call.input(0).shape(), 1).inner),
        groups(call.attrs<detail::GroupNormAttrs>().groups),
        per_group(channels / groups),
        is_planar(call.input(0).is_contiguous() && pixels > 1) {
    // The statistics take x alone. To them, a planar group is one long channel.
    if (!is_planar || call.inputs().size() > 1) return;
    pixels *= std::exchange(per_group, 1);
    channels = groups;
  }

  void cut(int64_t pixels_in_slice) {
    slice = pixels_in_slice;
    slices = ceil_div(pixels, slice);
  }

  KILN_HOST_DEVICE int64_t pixels_in(int64_t part) const { return math::min(slice, pixels - part * slice); }

  /// Room for a GroupSums for each group, and then for the sums of the slices.
  size_t scratch_bytes(const Call& call, GroupOp op) const {
    const size_t of_slices = samples * channels * slices * 3 * size_of(compute_dtype(call.input(0).dtype()));
    return op == GroupOp::norm ? 0 : samples * groups * sizeof(GroupSums) + of_slices;
  }
};

/// The operands of a call of any of the three ops. Pass it to a kernel by value.
template <class T>
struct GroupCall : GroupExtent {
  using C = Compute<T>;

  GroupOp op;
  const T *x, *dy;
  T* out;
  Parameter<T> weight, bias, mean, rstd;
  C* results[2] = {};  ///< mean and rstd, or dweight and dbias.
  GroupSums* of_group;
  SliceSums<C>* of_slice = nullptr;  ///< [samples, channels, slices]
  double eps;

  GroupCall(const Call& call, GroupOp kind, const GroupExtent& extent)
      : GroupExtent(extent),
        op(kind),
        x(call.in<T>(0)),
        dy(op == GroupOp::gradient ? call.in<T>(2) : nullptr),
        out(op == GroupOp::statistics ? nullptr : call.out<T>()),
        weight(call, 1),
        bias(call, 2),
        mean(call, 3),
        rstd(call, 4),
        of_group(call.scratch<GroupSums>()),
        eps(call.attrs<detail::GroupNormAttrs>().eps) {
    if (op == GroupOp::norm) return;
    for (size_t i = 0; i < 2; ++i) results[i] = call.out<C>(call.outputs().size() - 2 + i);
    of_slice = reinterpret_cast<SliceSums<C>*>(of_group + samples * groups);
  }

  /// Stage 2 has a task for each group of each sample and then, in the gradient, one for each channel.
  KILN_HOST_DEVICE int64_t tasks() const { return samples * groups + (op == GroupOp::gradient ? channels : 0); }

  /// A task's sums over its slices number `first`, `first + step` and so on.
  KILN_HOST_DEVICE GroupSums add_up(int64_t task, int64_t first, int64_t step) const {
    const int64_t channel = task - samples * groups;
    const int64_t count = (channel < 0 ? per_group : samples) * slices;
    GroupSums total{};
    for (int64_t i = first; i < count; i += step) {
      if (op == GroupOp::statistics) {
        total = total + moments_of(task * count, i);
      } else if (channel < 0) {
        const double factor = weight.get(task % groups * per_group + i / slices, 1);
        const GroupSums sums = gradient_sums_of(task, task * count + i);
        total = total + GroupSums{factor * sums.plain, factor * sums.weighted};
      } else {
        const int64_t sample = i / slices;
        total = total + gradient_sums_of(sample * groups + channel / per_group,
                                         (sample * channels + channel) * slices + i % slices);
      }
    }
    return total;
  }

  /// Ends a task, given its sums over all slices.
  KILN_HOST_DEVICE void record(int64_t task, const GroupSums& total) const {
    const int64_t channel = task - samples * groups, size = per_group * pixels;
    const double share = size > 0 ? 1 / static_cast<double>(size) : 0;
    if (op == GroupOp::statistics) {
      const double origin = size > 0 ? of_slice[task * per_group * slices].origin : 0, gap = total.plain * share;
      results[0][task] = static_cast<C>(origin + gap);
      results[1][task] = static_cast<C>(inverse_deviation(math::max(total.weighted * share - gap * gap, 0.0), eps));
    } else if (channel < 0) {
      of_group[task] = {total.plain * share, total.weighted * share};
    } else {
      results[0][channel] = static_cast<C>(total.weighted);
      results[1][channel] = static_cast<C>(total.plain);
    }
  }

  KILN_HOST_DEVICE GroupMap<C> map(int64_t sample, int64_t channel) const {
    const int64_t group = sample * groups + channel / per_group;
    const C inverse = rstd.get(group), scale = inverse * weight.get(channel, 1);
    if (op == GroupOp::norm) return {mean.get(group), scale, bias.get(channel), 0};
    const auto level = static_cast<C>(of_group[group].plain), slope = static_cast<C>(of_group[group].weighted);
    return {mean.get(group), -slope * inverse * inverse, -level * inverse, scale};
  }

 private:
  /// The sums of slice `first + i`, moved to the origin of slice `first`, which starts the group.
  KILN_HOST_DEVICE GroupSums moments_of(int64_t first, int64_t i) const {
    const SliceSums<C> sums = of_slice[first + i];
    const double gap = double{sums.origin} - of_slice[first].origin;
    const double plain = sums.plain + gap * static_cast<double>(pixels_in(i % slices));
    return {plain, sums.weighted + gap * (sums.plain + plain)};
  }

  /// A slice's sums of dy and of dy * (x - mean) * rstd.
  KILN_HOST_DEVICE GroupSums gradient_sums_of(int64_t group, int64_t i) const {
    const SliceSums<C> sums = of_slice[i];
    return {sums.plain, (sums.weighted + (double{sums.origin} - mean.get(group)) * sums.plain) * rstd.get(group)};
  }
};

/// Gives each of the three ops a kernel for each layout. `extent_of` says how the device cuts slices.
inline bool add_group_kernels(DeviceType device, GroupExtent (*extent_of)(const Call&),
                              void (*run)(const Call&, GroupOp)) {
  const std::pair<const char*, GroupOp> ops[] = {
      {"group_statistics", GroupOp::statistics}, {"group_norm", GroupOp::norm}, {"group_norm_grad", GroupOp::gradient}};
  for (const auto& [name, op] : ops) {
    Kernel kernel{.name = "contiguous", .device = device, .may_overlap = true};
    kernel.scratch = [extent_of, kind = op](const Call& call) { return extent_of(call).scratch_bytes(call, kind); };
    kernel.run = [run, kind = op](const Call& call) { run(call, kind); };
    add_kernel(name, kernel);
    kernel.name = "channels_last";
    kernel.priority = 1;
    kernel.strided = true;
    kernel.accepts = [kind = op](const Call& call) {
      const Tensor& x = call.input(0);
      if (x.is_contiguous() || !detail::has_channels_last(x)) return false;
      if (kind == GroupOp::gradient && !detail::has_channels_last(call.input(2))) return false;
      return kind == GroupOp::statistics || (call.input(3).is_contiguous() && call.input(4).is_contiguous());
    };
    add_kernel(name, kernel);
  }
  return true;
}

}  // namespace kiln::normalization
