#include "positional_encoding/positional_encoding.h"

#include <array>
#include "kiln/kernel.h"

namespace kiln {
namespace encoding {
namespace {

/// In the order of EncodingLayout.
constexpr std::array<std::string_view, 4> layout_names = {"planar_sin_cos", "planar_cos_sin", "interleaved_sin_cos",
                                                          "interleaved_cos_sin"};

/// Checks the attributes, and gives the table's shape.
Shape table_shape(const Call& call) {
  const auto& [dim, options] = call.attrs<Attributes>();
  require(dim >= 0, "dim is ", dim, " but must not be negative");
  require(std::isfinite(options.scale), "scale is ", options.scale, " but must be finite");
  require(std::isfinite(options.max_period) && options.max_period > 0, "max_period is ", options.max_period,
          " but must be positive and finite");
  const int64_t pairs = dim / 2;
  require(pairs <= 1 || options.downscale_freq_shift < static_cast<double>(pairs), "downscale_freq_shift is ",
          options.downscale_freq_shift, " but must be below ", pairs, ", the number of frequencies for dim ", dim);
  Shape shape = call.input(0).shape();
  require(shape.rank() < max_rank, "positions are ", shape, " but may have at most ", max_rank - 1, " dimensions");
  shape.push_back(dim);
  return shape;
}

DType default_dtype(const Tensor& positions) { return positions.dtype() == DType::f64 ? DType::f64 : DType::f32; }

void infer(Call& call) {
  const DType dtype = call.attrs<Attributes>().options.dtype.value_or(default_dtype(call.input(0)));
  require(is_floating(dtype), "dtype is ", dtype, " but must be floating");
  call.add_output(table_shape(call), dtype);
}

void infer_grad(Call& call) {
  const Tensor& positions = call.input(0);
  const Tensor& dy = call.input(1);
  require(is_floating(positions.dtype()) && is_floating(dy.dtype()), "positions are ", positions.dtype(), " and dy is ",
          dy.dtype(), " but both must be floating");
  const Shape table = table_shape(call);
  require(dy.shape() == table, "dy is ", dy.shape(), " but the encoding is ", table);
  call.add_output(positions.shape(), positions.dtype());
}

std::vector<Sample> floating_samples() {
  const auto sample = [](const Shape& shape, int64_t dim, const PositionalEncodingOptions& options = {}) {
    return Sample{{3 * randn(shape, {DType::f64})}, Attributes{dim, options}};
  };
  return {sample({3}, 16),
          sample({2, 2}, 7, {.layout = EncodingLayout::planar_cos_sin, .scale = 0.5, .max_period = 10}),
          sample({3}, 8, {.layout = EncodingLayout::interleaved_sin_cos, .downscale_freq_shift = 0}),
          sample({}, 5, {.layout = EncodingLayout::interleaved_cos_sin, .max_period = 4}),
          sample({2}, 1),
          sample({2}, 0),
          sample({0}, 4)};
}

std::vector<Sample> samples() {
  std::vector<Sample> all = floating_samples();
  all.push_back({{randint(0, 1000, {4})}, Attributes{6, {.dtype = DType::f64}}});
  return all;
}

std::vector<Sample> grad_samples() {
  std::vector<Sample> all = floating_samples();
  for (auto& [inputs, attrs] : all) {
    Shape shape = inputs[0].shape();
    shape.push_back(attrs.as<Attributes>().dim);
    inputs.push_back(randn(shape, {DType::f64}));
  }
  return all;
}

TensorList backward(const Backward& b);
TensorList grad_backward(const Backward& b);

const Op& encoding_op = define_op({
    .name = "positional_encoding",
    .infer = infer,
    .kernels = {{.name = "turns", .scratch = cpu_scratch, .run = run_on_cpu, .may_fuse = true}},
    .keeps = {keep_input(0)},
    .backward = backward,
    .samples = samples,
});

const Op& encoding_grad_op = define_op({
    .name = "positional_encoding_grad",
    .infer = infer_grad,
    .kernels = {{.name = "turns", .scratch = cpu_scratch, .run = run_grad_on_cpu}},
    .keeps = {keep_input(0), keep_input(1, 0)},
    .backward = grad_backward,
    .samples = grad_samples,
});

TensorList backward(const Backward& b) { return {encoding_grad_op({b.input(0), b.grad()}, b.raw_attrs())}; }

EncodingLayout with_sin_and_cos_exchanged(EncodingLayout layout) {
  switch (layout) {
    case EncodingLayout::planar_sin_cos: return EncodingLayout::planar_cos_sin;
    case EncodingLayout::planar_cos_sin: return EncodingLayout::planar_sin_cos;
    case EncodingLayout::interleaved_sin_cos: return EncodingLayout::interleaved_cos_sin;
    default: return EncodingLayout::interleaved_sin_cos;
  }
}

/// Each column's frequency, negated for the cosines.
Tensor signed_frequencies(const Columns& columns, const TensorOptions& options) {
  std::vector<double> values(columns.dim);
  for (int64_t k = 0; k < columns.pairs; ++k) {
    const SinCos<double> factors{columns.frequency(k), -columns.frequency(k)};
    values[columns.first(k)] = columns.first_of(factors);
    values[columns.second(k)] = columns.second_of(factors);
  }
  return tensor(values, {columns.dim}, options);
}

/// The table's derivative is the table with sines and cosines exchanged, times the signed frequencies.
TensorList grad_backward(const Backward& b) {
  const DType wide = compute_dtype(promote_types(b.input_dtype(0), b.input_dtype(1)));
  Attributes exchanged = b.attrs<Attributes>();
  const Tensor factors = signed_frequencies(Columns(exchanged), {wide, b.input_device(0)});
  exchanged.options.layout = with_sin_and_cos_exchanged(exchanged.options.layout);
  exchanged.options.dtype = wide;
  TensorList grads(2);
  if (b.needs(0)) grads[0] = b.grad() * encoding_grad_op({b.input(0), b.input(1) * factors}, exchanged);
  if (b.needs(1)) {
    grads[1] = (b.grad().unsqueeze(-1) * encoding_op({b.input(0)}, exchanged) * factors).to(b.input_dtype(1));
  }
  return grads;
}

/// A single frequency has no ratio, and so takes any shift.
double log2_ratio_of(int64_t pairs, const PositionalEncodingOptions& options) {
  return pairs > 1 ? -std::log2(options.max_period) / (static_cast<double>(pairs) - options.downscale_freq_shift) : 0;
}

}  // namespace

Columns::Columns(const Attributes& attributes)
    : dim(attributes.dim),
      pairs(dim / 2),
      is_interleaved(attributes.options.layout == EncodingLayout::interleaved_sin_cos ||
                     attributes.options.layout == EncodingLayout::interleaved_cos_sin),
      is_cos_first(attributes.options.layout == EncodingLayout::planar_cos_sin ||
                   attributes.options.layout == EncodingLayout::interleaved_cos_sin),
      scale(attributes.options.scale),
      log2_ratio(log2_ratio_of(pairs, attributes.options)) {}

}  // namespace encoding

EncodingLayout parse_encoding_layout(std::string_view name) {
  const auto& names = encoding::layout_names;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<EncodingLayout>(i);
  }
  fail("parse_encoding_layout: \"", name, "\" is not ", names[0], ", ", names[1], ", ", names[2], " or ", names[3]);
}

std::string_view to_string(EncodingLayout layout) { return encoding::layout_names.at(static_cast<size_t>(layout)); }

Tensor positional_encoding(const Tensor& positions, int64_t dim, const PositionalEncodingOptions& options) {
  encoding::Attributes attributes{dim, options};
  attributes.options.dtype =
      options.dtype.value_or(encoding::default_dtype(positions));  // an empty one has stray bytes
  return encoding::encoding_op({positions}, attributes);
}

}  // namespace kiln
