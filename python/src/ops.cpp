// Each function of <kiln/ops.h>, with the fields of its options as further arguments.

#include <string>
#include <utility>
#include <vector>

#include "bindings.h"

namespace kiln::python {
namespace {

using In = const Tensor&;
using Sizes = const std::vector<int64_t>&;
using MaybeDType = std::optional<DType>;
using MaybeInt = std::optional<int64_t>;
using MaybeReal = std::optional<double>;

// It takes pointers, not lambdas, so that functions of one signature share their slowly compiled binding.
struct Binder {
  py::module_& module;

  template <class Result, class... Arguments>
  void operator()(const char* name, Result (*function)(Arguments...)) const {
    module.def(name, function, WithoutGil());
  }
};

template <Tensor (*reduction)(In, const Dims&, const ReduceOptions&)>
Tensor reduce(In x, const Dims& dims, bool keepdim) {
  return reduction(x, dims, {keepdim});
}

template <Tensor (*reduction)(In, MaybeInt, const ReduceOptions&)>
Tensor locate(In x, MaybeInt dim, bool keepdim) {
  return reduction(x, dim, {keepdim});
}

TensorList to_list(ValuesAndIndices picked) { return {std::move(picked.values), std::move(picked.indices)}; }

template <Tensor (*factory)(const Shape&, const TensorOptions&)>
Tensor make(const Shape& shape, MaybeDType dtype, Device device) {
  return factory(shape, {dtype, device});
}

// clang-format off
void bind_elementwise(const Binder& def) {
  def("abs", abs);
  def("cos", cos);
  def("erf", erf);
  def("exp", exp);
  def("log", log);
  def("neg", neg);
  def("relu", relu);
  def("rsqrt", rsqrt);
  def("sigmoid", sigmoid);
  def("silu", silu);
  def("sin", sin);
  def("sqrt", sqrt);
  def("tanh", tanh);
  def("sqrt_grad", sqrt_grad);
  def("sqrt_grad_out", sqrt_grad_out);
  def("leaky_relu", leaky_relu);
  def("gelu", +[](In x, Approximation approximate) { return gelu(x, {approximate}); });
  def("autocast_down", autocast_down);
  def("autocast_up", autocast_up);

  def("add", add);
  def("sub", sub);
  def("mul", mul);
  def("div", div);
  def("pow", pow);
  def("minimum", minimum);
  def("maximum", maximum);
  def("add_", +[](In a, const Operand& b) { a += b; });
  def("sub_", +[](In a, const Operand& b) { a -= b; });
  def("mul_", +[](In a, const Operand& b) { a *= b; });
  def("div_", +[](In a, const Operand& b) { a /= b; });
  def("eq", eq);
  def("ne", ne);
  def("lt", lt);
  def("le", le);
  def("gt", gt);
  def("ge", ge);
  def("clamp", clamp);
  def("where", where);
  def("masked_fill", masked_fill);
}

void bind_reductions(const Binder& def) {
  def("sum", reduce<sum>);
  def("mean", reduce<mean>);
  def("amax", reduce<amax>);
  def("amin", reduce<amin>);
  def("logsumexp", reduce<logsumexp>);
  def("argmax", locate<argmax>);
  def("argmin", locate<argmin>);
  def("max", +[](In x, int64_t dim, bool keepdim) { return to_list(max(x, dim, {keepdim})); });
  def("min", +[](In x, int64_t dim, bool keepdim) { return to_list(min(x, dim, {keepdim})); });
  def("topk", +[](In x, int64_t k, int64_t dim, bool largest) { return to_list(topk(x, k, {dim, largest})); });
  def("var", +[](In x, const Dims& dims, double correction, bool keepdim) {
    return var(x, dims, {correction, keepdim});
  });
  def("norm", +[](In x, const Dims& dims, double p, bool keepdim) { return norm(x, dims, {p, keepdim}); });
  def("sum_to_size", sum_to_size);
  def("cumsum", cumsum);
  def("softmax", softmax);
  def("log_softmax", log_softmax);
}

void bind_arranging(const Binder& def) {
  def("cat", cat);
  def("stack", stack);
  def("split", split);
  def("split_with_sizes", split_with_sizes);
  def("unbind", unbind);
  def("pad", +[](In x, Sizes amounts, PadMode mode, Scalar value) { return pad(x, amounts, {mode, value}); });
  def("flip", +[](In x, const Shape& dims) { return flip(x, dims); });
  def("to_channels_last", to_channels_last);
  def("tril", tril);
  def("triu", triu);
  def("index_select", index_select);
  def("gather", gather);
  def("scatter_add", scatter_add);
  def("one_hot", one_hot);
}

void bind_factories(const Binder& def) {
  def("empty", make<empty>);
  def("zeros", make<zeros>);
  def("ones", make<ones>);
  def("rand", make<rand>);
  def("randn", make<randn>);
  def("full", +[](const Shape& shape, Scalar value, MaybeDType dtype, Device device) {
    return full(shape, value, {dtype, device});
  });
  def("empty_like", empty_like);
  def("full_like", full_like);
  def("arange", +[](Scalar start, Scalar stop, Scalar step, MaybeDType dtype, Device device) {
    return arange(start, stop, step, {dtype, device});
  });
  def("randint", +[](int64_t low, int64_t high, const Shape& shape, MaybeDType dtype, Device device) {
    return randint(low, high, shape, {dtype, device});
  });
  def("randperm", +[](int64_t n, MaybeDType dtype, Device device) { return randperm(n, {dtype, device}); });
  def("multinomial", +[](In weights, int64_t count, bool replacement) {
    return multinomial(weights, count, {replacement});
  });
}

void bind_layers(const Binder& def) {
  def("matmul", matmul);
  def("linear", linear);
  def("embedding", +[](In indices, In weight, MaybeInt padding) { return embedding(indices, weight, {padding}); });
  def("dropout", dropout);
  def("conv1d", +[](In x, In weight, In bias, int64_t stride, Padding padding, int64_t dilation, int64_t groups) {
    return conv1d(x, weight, bias, {stride, padding, dilation, groups});
  });
  def("conv2d", +[](In x, In weight, In bias, Size2d stride, Padding padding, Size2d dilation, int64_t groups) {
    return conv2d(x, weight, bias, {stride, padding, dilation, groups});
  });
  def("conv_transpose2d", +[](In x, In weight, In bias, Size2d stride, Size2d padding, Size2d output_padding,
                              int64_t groups, Size2d dilation) {
    return conv_transpose2d(x, weight, bias, {stride, padding, output_padding, groups, dilation});
  });
  def("max_pool2d", +[](In x, Size2d window, Size2d stride, Size2d padding, Size2d dilation, bool ceil_mode) {
    return max_pool2d(x, window, {stride, padding, dilation, ceil_mode});
  });
  def("avg_pool2d", +[](In x, Size2d window, Size2d stride, Size2d padding, bool ceil_mode, bool count_include_pad) {
    return avg_pool2d(x, window, {stride, padding, ceil_mode, count_include_pad});
  });
  def("adaptive_avg_pool2d", adaptive_avg_pool2d);
  def("layer_norm", +[](In x, const Shape& shape, In weight, In bias, double eps) {
    return layer_norm(x, shape, weight, bias, {eps});
  });
  def("rms_norm", +[](In x, const Shape& shape, In weight, MaybeReal eps) {
    return rms_norm(x, shape, weight, {eps});
  });
  def("batch_norm", +[](In x, In means, In variances, In weight, In bias, bool training, double momentum, double eps) {
    return batch_norm(x, means, variances, weight, bias, {training, momentum, eps});
  });
  def("group_norm", +[](In x, int64_t groups, In weight, In bias, double eps) {
    return group_norm(x, groups, weight, bias, {eps});
  });
  def("scaled_dot_product_attention", +[](In query, In key, In value, In mask, double p, bool causal, MaybeReal scale) {
    return scaled_dot_product_attention(query, key, value, {mask, p, causal, scale});
  });
  def("positional_encoding", +[](In positions, int64_t dim, const std::string& layout, double scale, double max_period,
                                 double shift, MaybeDType dtype) {
    return positional_encoding(positions, dim, {parse_encoding_layout(layout), scale, max_period, shift, dtype});
  });
  def("random_horizontal_flip", random_horizontal_flip);
  def("random_crop", +[](In images, Size2d size, Size2d padding, Scalar fill) {
    return random_crop(images, size, {padding, fill});
  });
}

void bind_losses(const Binder& def) {
  def("nll_loss", +[](In x, In target, In weight, int64_t ignore_index, Reduction reduction) {
    return nll_loss(x, target, {weight, ignore_index, reduction});
  });
  def("cross_entropy", +[](In x, In target, In weight, int64_t ignore_index, Reduction reduction, double smoothing) {
    return cross_entropy(x, target, {weight, ignore_index, reduction, smoothing});
  });
  def("mse_loss", +[](In x, In target, Reduction reduction) { return mse_loss(x, target, {reduction}); });
  def("l1_loss", +[](In x, In target, Reduction reduction) { return l1_loss(x, target, {reduction}); });
  def("binary_cross_entropy_with_logits", +[](In x, In target, In weight, Reduction reduction, In pos_weight) {
    return binary_cross_entropy_with_logits(x, target, {weight, reduction, pos_weight});
  });
}
// clang-format on

}  // namespace

void bind_ops(py::module_& module) {
  const Binder def{module};
  bind_elementwise(def);
  bind_reductions(def);
  bind_arranging(def);
  bind_factories(def);
  bind_layers(def);
  bind_losses(def);
}

}  // namespace kiln::python
