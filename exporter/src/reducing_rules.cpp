// The rules of the ops that work along dimensions: reductions, scans, softmaxes and the losses of classes.
#include <bit>

#include "kiln/detail/nll_loss_grad.h"
#include "kiln/kernel/builtin_attrs.h"
#include "rules.h"

namespace kiln::exporter {
namespace {

using detail::has_dim;
using detail::ReduceAttrs;

/// ONNX's ops need a dimension to work along.
Tensor with_a_dimension(const Tensor& x) { return x.rank() == 0 ? x.view({1}) : x; }
Tensor in_shape_of_output(const Site& s, const Tensor& y) {
  return y.rank() == s.out.rank() ? y : y.reshape(s.out.shape());
}

/// The call's reduction, on another tensor of its input's shape.
Tensor reduce_node(const Site& s, const char* type, const Tensor& x, bool keeps) {
  std::vector<int64_t> dims;
  Shape shape;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const bool is_reduced = has_dim(s.attrs<ReduceAttrs>().reduced, dim);
    if (is_reduced) dims.push_back(dim);
    if (keeps || !is_reduced) shape.push_back(is_reduced ? 1 : x.size(dim));
  }
  if (dims.empty()) return node(type, {x.unsqueeze(0), axes({0})}, shape, {{"keepdims", 0}});
  return node(type, {x, axes(dims)}, shape, {{"keepdims", keeps}});
}

Rule reduced_by(const char* type) {
  return [=](const Site& s) {
    return in_shape_of_output(s, reduce_node(s, type, wide(s.in[0]), s.attrs<ReduceAttrs>().dropped == 0));
  };
}

/// Along one dimension, or among all elements.
Rule found_by(const char* type) {
  return [=](const Site& s) {
    const uint32_t reduced = s.attrs<ReduceAttrs>().reduced;
    const bool has_one = std::has_single_bit(reduced) && s.in[0].rank() > 0;
    const Tensor x = has_one ? wide(s.in[0]) : wide(s.in[0]).flatten();
    const int dim = has_one ? std::countr_zero(reduced) : 0;
    Shape shape = x.shape();
    shape.erase(dim);
    return in_shape_of_output(s, node(type, {x}, shape, {{"axis", dim}, {"keepdims", 0}}, DType::i64));
  };
}

/// ReduceLogSumExp leaves open what a row of infinities gives.
Tensor log_of_summed_exp(const Site& s) {
  const Tensor x = wide(s.in[0]), top = reduce_node(s, "ReduceMax", x, true), shift = where(isinf(top), 0, top);
  return in_shape_of_output(s, log(reduce_node(s, "ReduceSum", exp(x - shift), true)) + shift);
}

Tensor best_places(const Site& s) {
  const auto& [k, largest] = s.attrs<detail::TopkAttrs>();
  const Tensor values = node("TopK", {wide(s.in[0]), sizes({k})}, s.out.shape(), {{"largest", largest}});
  return result(values, 1, s.out.shape(), DType::i64);
}

Tensor running_sum(const Site& s) {
  const auto& [dim, reverse] = s.attrs<detail::ScanAttrs>();
  const Tensor x = with_a_dimension(s.in[0]);
  return in_shape_of_output(s, node("CumSum", {x, axes({dim}).view({})}, x.shape(), {{"reverse", reverse}}));
}

/// ONNX has no running product. Floats sum their logarithms in f64, and integers, which must be exact, take a product
/// for each place.
Tensor running_product(const Site& s) {
  require(!s.in[1].defined(), "cannot be exported: it is a gradient that only training needs");
  const int dim = s.attrs<detail::ScanAttrs>().dim;
  const Tensor x = with_a_dimension(s.in[0]);
  if (is_floating(x.dtype()))
    return in_shape_of_output(s, exp(cumsum(log(abs(x.to(DType::f64))), dim)) * (1 - cumsum(x < 0, dim) % 2 * 2));
  const Tensor places = arange(x.size(dim), x.options()), lines = x.transpose(dim, -1).unsqueeze(-2);
  return in_shape_of_output(s, prod(where(places <= places.unsqueeze(1), lines, 1), -1).transpose(dim, -1));
}

Rule normalised_by(const char* type) {
  return [=](const Site& s) {
    const Tensor x = with_a_dimension(s.in[0]);
    return in_shape_of_output(s, node(type, {x}, x.shape(), {{"axis", s.attrs<SoftmaxAttrs>().dim}}));
  };
}

Tensor softmax_slope(const Site& s, bool is_log) {
  const Tensor y = wide(s.in[0]), dy = wide(s.in[1]);
  const int dim = s.attrs<SoftmaxAttrs>().dim;
  return is_log ? dy - exp(y) * sum(dy, dim, {.keepdim = true}) : y * (dy - sum(dy * y, dim, {.keepdim = true}));
}

Tensor class_loss(const Site& s, const Tensor& log_probs, const NllLossAttrs& attrs, double smoothing) {
  const int dim = nll::class_dim(s.in[0].shape());
  const int64_t classes = log_probs.size(dim);
  const Tensor counts = s.in[1] != attrs.ignore_index, target = where(counts, s.in[1], 0).unsqueeze(dim);
  Shape along = Shape::filled(log_probs.rank(), 1);
  along[dim] = classes;
  const Tensor weights = s.in[2].defined() ? wide(s.in[2]).reshape(along) : ones({}, log_probs.options());
  const auto at_target = [&](const Tensor& x) { return gather(x.expand(log_probs.shape()), dim, target).squeeze(dim); };

  const Tensor all_terms = s.in[2].defined() ? weighed(weights, -log_probs) : -log_probs;
  Tensor terms = at_target(all_terms);
  if (smoothing > 0) terms = terms * (1 - smoothing) + mean(all_terms, dim) * smoothing;
  terms = where(counts, terms, 0);
  if (attrs.reduction == Reduction::none) return terms;
  if (attrs.reduction == Reduction::sum) return sum(terms);
  const Tensor total = sum(where(counts, at_target(weights), 0));
  return where(total == 0, 0, sum(terms) / total);
}

Tensor loss_of_logits(const Site& s) {
  const auto& attrs = s.attrs<CrossEntropyAttrs>();
  return class_loss(s, log_softmax(wide(s.in[0]), nll::class_dim(s.in[0].shape())), attrs.loss, attrs.smoothing);
}

}  // namespace

Rules reducing_rules() {
  return {
      {"sum", reduced_by("ReduceSum")},
      {"mean", reduced_by("ReduceMean")},
      {"prod", reduced_by("ReduceProd")},
      {"norm", reduced_by("ReduceL2")},
      {"amax", reduced_by("ReduceMax")},
      {"amin", reduced_by("ReduceMin")},
      {"argmax", found_by("ArgMax")},
      {"argmin", found_by("ArgMin")},
      {"var", by_reference},
      {"std", by_reference},
      {"logsumexp", log_of_summed_exp},
      {"topk_indices", best_places},
      {"cumsum", running_sum},
      {"recurrence", running_product},
      {"softmax", normalised_by("Softmax")},
      {"log_softmax", normalised_by("LogSoftmax")},
      {"softmax_grad", [](const Site& s) { return softmax_slope(s, false); }},
      {"log_softmax_grad", [](const Site& s) { return softmax_slope(s, true); }},
      {"nll_loss", [](const Site& s) { return class_loss(s, wide(s.in[0]), s.attrs<NllLossAttrs>(), 0); }},
      {"cross_entropy", loss_of_logits},
  };
}

}  // namespace kiln::exporter
