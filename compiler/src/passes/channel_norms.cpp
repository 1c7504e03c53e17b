// Once its statistics are known, a norm over channels is elementwise, and its gradient is two sums and then
// elementwise. Written so, both fuse with whatever stands beside them. Each pass over the images has ops of its own, so
// that it is their only reader.
#include <algorithm>

#include "formulas.h"
#include "kiln/kernel/layout.h"
#include "kiln/ops.h"
#include "links.h"

namespace kiln::detail {
namespace {

using Slot = slot::ChannelNorm;

/// The input and the statistics of one call, as tensors that broadcast to each other.
class Images {
 public:
  /// With no groups, each channel has statistics over the whole batch.
  Images(Tensor x, const Tensor& mean, const Tensor& rstd, int64_t groups)
      : x_(std::move(x)), groups_(groups), mean_(for_channels(mean)), rstd_(for_channels(rstd)) {}

  Tensor normalized(const Tensor& weight, const Tensor& bias) const {
    const Tensor y = centered() * scaled(rstd_, weight);
    return (bias.defined() ? y + broadcast(bias) : y).to(x_.dtype());
  }

  /// Of x, the weight and the bias. Where the statistics were found from x, its gradient goes through them too.
  TensorList gradients(const Tensor& weight, const Tensor& dy, bool has_own_statistics) const {
    Dims dims = groups_ > 0 ? Dims() : Dims(0);
    for (int dim = 2; dim < x_.rank(); ++dim) dims.push_back(dim);
    const auto total = [&](const Tensor& terms) { return dims.empty() ? terms : sum(terms, dims, {.keepdim = true}); };
    const Tensor plain = total(wide(dy)), weighted = total(wide(dy) * centered());
    Tensor dx;
    if (has_own_statistics) {
      const Tensor level = averaged(scaled(plain, weight)) * rstd_;
      const Tensor slope = averaged(scaled(weighted, weight)) * rstd_ * rstd_ * rstd_;
      dx = wide(dy) * scaled(rstd_, weight) - level - centered() * slope;
    } else {
      dx = wide(dy) * scaled(rstd_, weight);
    }
    dx = dx.to(x_.dtype());
    const auto by_channel = [&](const Tensor& sums) { return (groups_ > 0 ? sum(sums, 0) : sums).view({x_.size(1)}); };
    return {dx, by_channel(weighted * rstd_), by_channel(plain)};
  }

 private:
  static Tensor wide(const Tensor& tensor) { return tensor.to(compute_dtype(tensor.dtype())); }

  /// [C] or [N, C], beside x.
  Tensor broadcast(const Tensor& values) const {
    Shape shape = Shape::filled(x_.rank(), 1);
    shape[0] = values.rank() == 2 ? x_.size(0) : 1;
    shape[1] = x_.size(1);
    return wide(values).reshape(shape);
  }

  Tensor for_channels(const Tensor& statistic) const {
    if (groups_ == 0) return broadcast(statistic);
    return broadcast(statistic.unsqueeze(2).expand({-1, -1, x_.size(1) / groups_}).reshape({x_.size(0), x_.size(1)}));
  }

  /// From sums for each channel, the mean over all the elements that share its statistics.
  Tensor averaged(const Tensor& sums) const {
    const Tensor totals = groups_ > 0 ? sum(sums.view({x_.size(0), groups_, -1}), 2) : sums.flatten();
    return for_channels(totals * (static_cast<double>(totals.numel()) / static_cast<double>(x_.numel())));
  }

  Tensor centered() const { return wide(x_) - mean_; }
  Tensor scaled(const Tensor& values, const Tensor& weight) const {
    return weight.defined() ? values * broadcast(weight) : values;
  }

  Tensor x_;
  int64_t groups_;
  Tensor mean_, rstd_;
};

/// What `batch_statistics` does once it has the moments.
TensorList statistics_from(const Tensor& moments, const Link& norm) {
  const auto& options = norm->attrs<BatchNormOptions>();
  const auto count = static_cast<double>(norm->input(Slot::x).numel()) / static_cast<double>(moments.size(1));
  const auto move = [&](size_t slot, const Tensor& value) {
    const Tensor& running = norm->input(slot);
    running.copy_((1 - options.momentum) * running.to(DType::f32) + options.momentum * value);
  };
  if (norm->has_input(Slot::mean)) {
    move(Slot::mean, moments[0]);
    move(Slot::variance, moments[1] * (count / (count - 1)));
  }
  return {moments[0], rsqrt(moments[1] + options.eps)};
}

/// The `add` of a value for each channel that made a norm's input, as of a bias that cuDNN has left out. Not in 16
/// bits, where the sum is rounded and the mean is not, and the norm would magnify the difference.
Link shift_before(const Rewriter& rewriter, const Link& norm) {
  const Tensor& x = norm->input(Slot::x);
  if (x.dtype() != compute_dtype(x.dtype())) return {};
  const Link add = maker_of(rewriter, norm.step, x, "add");
  if (!add || !add->has_input(0) || !add->has_input(1) || !covers_storage(x)) return {};
  const Tensor &images = add->input(0), &shift = add->input(1);
  const bool is_by_channel = images.rank() > 2 && shift.rank() == images.rank() - 1 && shift.size(0) == x.size(1) &&
                             shift.numel() == x.size(1) && images.size(1) == x.size(1) &&
                             images.stride(1) == x.stride(1);
  const auto is_intact = [&](const Tensor& input) { return rewriter.is_unchanged(input, add.step - 1, norm.step + 1); };
  return is_by_channel && is_same_layout(images, add->output()) && std::ranges::all_of(add->inputs(), is_intact)
             ? add
             : Link();
}

/// A shift moves only the mean, so the shifted images need never be in memory.
TensorList statistics_before(const Link& shift, const Link& norm) {
  const auto& options = norm->attrs<BatchNormOptions>();
  TensorList inputs = norm->inputs();
  if (shift) inputs[Slot::x] = make_tensor(impl_of(inputs[Slot::x]), impl_of(shift->input(0)).storage);
  TensorList statistics = find_op("batch_statistics").call(inputs, options);
  if (!shift) return statistics;
  const Tensor by = shift->input(1).flatten().to(statistics[0].dtype());
  if (norm->has_input(Slot::mean)) inputs[Slot::mean].copy_(inputs[Slot::mean] + options.momentum * by);
  return {statistics[0] + by, statistics[1]};
}

TensorList expand_batch_norm(const Link& norm, const Tensor& moments, const Link& shift) {
  const auto& options = norm->attrs<BatchNormOptions>();
  TensorList statistics;
  if (moments.defined()) {
    statistics = statistics_from(moments, norm);
  } else if (options.training) {
    statistics = statistics_before(shift, norm);
  } else {
    const DType dtype = compute_dtype(norm->output().dtype());
    statistics = {norm->input(Slot::mean).to(dtype).clone(),
                  rsqrt(norm->input(Slot::variance).to(dtype) + options.eps)};
  }
  const Images images(norm->input(Slot::x), statistics[0], statistics[1], 0);
  return {images.normalized(norm.optional_input(Slot::weight), norm.optional_input(Slot::bias)), statistics[0],
          statistics[1]};
}

Images images_of(const Link& call, int64_t groups) {
  return {call->input(Slot::x), call->input(Slot::mean), call->input(Slot::rstd), groups};
}

TensorList expand_batch_norm_grad(const Link& gradient) {
  return images_of(gradient, 0)
      .gradients(gradient.optional_input(Slot::weight), gradient->input(Slot::dy),
                 gradient->attrs<BatchNormOptions>().training);
}

TensorList expand_group_norm(const Link& norm) {
  const Images images = images_of(norm, norm->input(Slot::mean).size(1));
  return {images.normalized(norm.optional_input(Slot::weight), norm.optional_input(Slot::bias))};
}

TensorList expand_group_norm_grad(const Link& gradient) {
  return images_of(gradient, gradient->input(Slot::mean).size(1))
      .gradients(gradient.optional_input(Slot::weight), gradient->input(Slot::dy), true);
}

constexpr std::pair<std::string_view, TensorList (*)(const Link&)> expansions[] = {
    {"batch_norm_grad", expand_batch_norm_grad},
    {"group_norm", expand_group_norm},
    {"group_norm_grad", expand_group_norm_grad},
};

}  // namespace

void expand_channel_norms(Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const auto expandable = [&](std::string_view op) {
      const Link link = link_at(rewriter, step, op);
      return link && link->output().numel() > 0 && formulas.is_available(*link.call) ? link : Link();
    };
    if (const Link norm = expandable("batch_norm")) {
      const bool is_training = norm->attrs<BatchNormOptions>().training;
      const Tensor moments = is_training ? take_moments(rewriter, formulas, step, norm->input(Slot::x)) : Tensor();
      const Link shift = shift_before(rewriter, norm);
      rewriter.replace({step}, norm->outputs(), [&] { return expand_batch_norm(norm, moments, shift); });
    }
    for (const auto& expansion : expansions) {
      if (const Link link = expandable(expansion.first))
        rewriter.replace({step}, link->outputs(), [&] { return expansion.second(link); });
    }
  }
}

}  // namespace kiln::detail
