// The two ops, and how their operands are prepared.
#include "attention/attention.h"

#include "attention/composed.h"
#include "attention/dropout_bits.h"
#include "kiln/detail/expands_to.h"
#include "kiln/grad_mode.h"
#include "kiln/ops.h"

namespace kiln {
namespace attention {
namespace {

void require_operand(const char* name, const Tensor& x, DType dtype, const Shape& shape) {
  require(x.dtype() == dtype && x.shape() == shape, name, " is ", x.dtype(), ' ', x.shape(), " but must be ", dtype,
          ' ', shape);
}

/// [batch, heads of query, rows, columns]
Shape for_each_head(const Call& call, int64_t rows, int64_t columns) {
  return with_matrix(batch_of(call.input(Slot::query)), rows, columns);
}

Shape scores_shape(const Call& call) {
  return for_each_head(call, call.input(Slot::query).size(2), call.input(Slot::key).size(2));
}

void check_score_operands(const Call& call) {
  const Shape scores = scores_shape(call);
  const auto check = [&](const char* name, size_t slot, DType dtype) {
    if (!call.has_input(slot)) return;
    const Tensor& x = call.input(slot);
    require(x.dtype() == dtype && x.rank() == 4 && detail::expands_to(x.shape(), scores), name, " is ", x.dtype(), ' ',
            x.shape(), " but must be ", dtype, " and broadcast to ", scores);
  };
  const bool is_bias_f32 = call.has_input(Slot::bias) && call.input(Slot::bias).dtype() == DType::f32;
  check("the mask", Slot::mask, DType::boolean);
  check("the bias", Slot::bias, is_bias_f32 ? DType::f32 : call.input(Slot::query).dtype());
  if (call.attrs<Attributes>().dropout_p > 0 || call.has_input(Slot::kept))
    require_operand("kept", call.input(Slot::kept), DType::i32, for_each_head(call, scores[2], words_for(scores[3])));
}

/// Checks the inputs that both ops have, and gives the shape of `out`.
Shape check_inputs(const Call& call) {
  const Tensor &query = call.input(Slot::query), &key = call.input(Slot::key), &value = call.input(Slot::value);
  require(is_floating(query.dtype()) && query.rank() == 4 && key.rank() == 4 && value.rank() == 4,
          "needs floating tensors of [batch, heads, length, size] but got ", query.dtype(), ' ', query.shape(), ", ",
          key.shape(), " and ", value.shape());
  require(divides(key.size(1), query.size(1)), "key's ", key.size(1), " heads do not divide query's ", query.size(1));
  require_operand("key", key, query.dtype(), {query.size(0), key.size(1), key.size(2), query.size(3)});
  require_operand("value", value, query.dtype(), with_matrix(batch_of(key), key.size(2), value.size(3)));
  check_score_operands(call);
  return for_each_head(call, query.size(2), value.size(3));
}

/// It lies in memory as [batch, length, heads, size], so that joining the heads is a view.
void add_output_by_length(Call& call, const Shape& shape) {
  Strides strides = contiguous_strides({shape[0], shape[2], shape[1], shape[3]});
  std::swap(strides[1], strides[2]);
  call.add_output(shape, call.input(0).dtype(), strides);
}

void infer(Call& call) {
  Shape shape = check_inputs(call);
  add_output_by_length(call, shape);
  shape[3] = 2;
  call.add_output(shape, compute_dtype(call.input(0).dtype()));
}

void infer_grad(Call& call) {
  Shape shape = check_inputs(call);
  const DType dtype = call.input(0).dtype();
  require_operand("out", call.input(Slot::out), dtype, shape);
  require_operand("dout", call.input(Slot::dout), dtype, shape);
  shape[3] = 2;
  const Tensor& log_sum = call.input(Slot::log_sum);
  require_operand("log_sum", log_sum, log_sum.dtype() == DType::f32 ? DType::f32 : compute_dtype(dtype), shape);
  for (const size_t slot : {Slot::query, Slot::key, Slot::value})
    add_output_by_length(call, for_each_head(call, call.input(slot).size(2), call.input(slot).size(3)));
  if (call.attrs<Attributes>().gives_dscores) call.add_output(scores_shape(call), compute_dtype(dtype));
}

/// For a call that makes so many products of the head's size and of the value's with each pair that is seen.
Cost cost_of(const Call& call, int head_products, int value_products) {
  const Tensor &query = call.input(Slot::query), &value = call.input(Slot::value);
  const int64_t queries = query.size(2), keys = value.size(2);
  // The pairs (i, j) with j > i + reach, among so many i and j: a triangle, less what lies past the last i.
  const auto beyond = [](int64_t reach, int64_t rows, int64_t columns) {
    const auto triangle = [](int64_t side) {
      return side > 0 ? static_cast<double>(side) * static_cast<double>(side + 1) / 2 : 0;
    };
    return triangle(columns - reach - 1) - triangle(columns - reach - 1 - rows);
  };
  const Reach reach(call.attrs<Attributes>(), queries, keys);
  const double pairs = static_cast<double>(queries) * static_cast<double>(keys) - beyond(reach.after, queries, keys) -
                       beyond(reach.before, keys, queries);
  const int64_t sizes = head_products * query.size(3) + value_products * value.size(3);
  Cost cost{.operations = 2 * pairs * static_cast<double>(batch_of(query).numel() * sizes)};
  for (const TensorList* list : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& x : *list) {
      if (x.defined() && is_floating(x.dtype())) cost.bytes += static_cast<double>(x.nbytes());
    }
  }
  return cost;
}

std::vector<Sample> samples() {
  const auto normal = [](const Shape& shape) { return randn(shape, {DType::f64}); };
  const auto sample = [&](const Shape& query, const Shape& value, bool is_causal, const Tensor& mask = {}) {
    const Shape key = with_matrix(value.slice(0, 2), value[2], query[3]);
    return Sample{{normal(query), normal(key), normal(value), mask, {}, {}},
                  Attributes{1 / std::sqrt(static_cast<double>(query[3])), is_causal}};
  };
  // Grouped queries, a finite fill, a bias and dropout, all at once.
  const auto full_sample = [&](int64_t size) {
    Sample full = sample({1, 2, 4, size}, {1, 1, 5, size}, false, rand({1, 1, 4, 5}) > 0.3);
    full.inputs[Slot::bias] = normal({1, 2, 1, 5});
    full.inputs[Slot::kept] = randint(0, 32, {1, 2, 4, 1}, {DType::i32});
    full.attrs = Attributes{.scale = 0.3, .dropout_p = 0.5, .fill = -1, .gives_dscores = true};
    return full;
  };
  Sample windowed = sample({1, 1, 9, 8}, {1, 1, 4, 8}, false);  // its last queries see no key
  windowed.attrs = Attributes{.scale = 0.3, .window = 3};
  return {sample({2, 2, 3, 2}, {2, 2, 2, 1}, false, rand({2, 2, 3, 2}) > 0.6),
          sample({1, 1, 4, 3}, {1, 1, 5, 2}, true),
          full_sample(2),
          sample({1, 1, 67, 32}, {1, 1, 69, 32}, true),
          sample({1, 2, 5, 64}, {1, 2, 18, 64}, false, rand({1, 2, 5, 18}) > 0.6),
          full_sample(8),
          windowed};
}

TensorList reference(const TensorList& in, const Attrs& attrs) {
  return composed_reference(in, attrs.as<Attributes>());
}

std::vector<Sample> grad_samples() {
  std::vector<Sample> all = samples();
  for (auto& [inputs, attrs] : all) {
    const TensorList results = reference(inputs, attrs);
    // Checks leave an f32 input as it is, as 16-bit calls need.
    inputs.insert(inputs.end(), {results[0], results[1].to(DType::f32), randn(results[0].shape(), {DType::f64})});
  }
  return all;
}

const Op& attention_grad_op = define_op({
    .name = "attention_grad",
    .infer = infer_grad,
    .samples = grad_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) { return composed_grad(in, attrs.as<Attributes>()); },
    .cost = [](const Call& call) { return cost_of(call, 3, 2); },
    .has_fixed_samples = true,
});

/// For the matrix units, a copy costs much less than doing without them.
Tensor with_aligned_rows(const Tensor& x) { return !x.device().is_cuda() || has_aligned_rows(x) ? x : x.clone(); }

/// The gradient of key or value, from one that has a head for each of query's.
Tensor summed_over_groups(const Tensor& grad, const Shape& shape) {
  if (grad.shape() == shape) return grad;
  // With the heads inside the length, as they lie.
  const Tensor groups = grad.transpose(1, 2).reshape({shape[0], shape[2], shape[1], grad.size(1) / shape[1], shape[3]});
  return sum(groups, 3).transpose(1, 2);
}

TensorList backward(const Backward& b) {
  TensorList inputs;
  for (size_t slot = 0; slot < Slot::out; ++slot) inputs.push_back(b.input(slot));
  Attributes attributes = b.attrs<Attributes>();
  attributes.gives_dscores = b.needs(Slot::bias);
  TensorList grads;
  // Only the composed maths differentiates again, and only that gives `log_sum` a gradient.
  if (is_grad_enabled() || b.has_grad(1)) {
    inputs.insert(inputs.end(), {b.output(0), b.output(1), b.grad(0)});
    grads = composed_grad(inputs, attributes, b.has_grad(1) ? b.grad(1) : Tensor());
  } else {
    grads = detail::attention_gradients(std::move(inputs), {b.output(0), b.output(1)}, b.grad(0), attributes);
  }
  return {grads[Slot::dquery], summed_over_groups(grads[Slot::dkey], b.input_shape(Slot::key)),
          summed_over_groups(grads[Slot::dvalue], b.input_shape(Slot::value)), Tensor(),
          attributes.gives_dscores ? sum_to_size(grads[Slot::dscores], b.input_shape(Slot::bias)) : Tensor()};
}

const Op& attention_op = define_op({
    .name = "attention",
    .infer = infer,
    .keeps = {keep_input(0), keep_input(1), keep_input(2), keep_input(3), keep_input(4), keep_input(5), keep_output(0),
              keep_output(1)},
    .backward = backward,
    .samples = samples,
    .reference = reference,
    .cost = [](const Call& call) { return cost_of(call, 1, 1); },
    .has_fixed_samples = true,  // its reference drops a NaN with a dropped weight, and the kernels keep it
});

/// `x`, whose batch dimensions broadcast to `batch`, in four dimensions. Its heads, rows and columns stay as they are.
Tensor as_heads(Tensor x, const Shape& batch) {
  while (x.rank() < std::max(batch.rank() + 2, 4)) x = x.unsqueeze(0);
  if (x.rank() == 4) return x;
  Shape shape = x.shape();
  if (shape.slice(0, x.rank() - 3).numel() != 1) std::copy_n(batch.begin(), x.rank() - 3, shape.begin());
  return x.expand(shape).flatten(0, -4);
}

}  // namespace
}  // namespace attention

bool detail::suits_fused_attention(const Tensor& query, const Tensor& value) {
  constexpr int64_t fewest_queries = 4;  // fewer would leave most of the CPU's vector lanes idle
  if (query.device().is_cpu()) return query.size(-2) >= fewest_queries;
  return attention::fits_matrix_units(query, value);
}

TensorList detail::attention_inputs(TensorList operands, bool is_causal, const DropoutAttrs& dropout,
                                    const Tensor& base) {
  using namespace attention;
  const Shape batch = batch_of(operands[Slot::query]);
  const DType dtype = operands[Slot::query].dtype();
  for (const size_t slot : {Slot::query, Slot::key, Slot::value}) operands[slot] = with_aligned_rows(operands[slot]);
  Tensor& bias = operands[Slot::bias];
  if (bias.defined() && bias.dtype() != dtype) bias = bias.to(compute_dtype(dtype));
  for (Tensor& x : operands) x = x.defined() ? as_heads(x, batch) : x;

  const Tensor query = operands[Slot::query];
  const Shape weights = with_matrix(batch_of(query), query.size(2), operands[Slot::key].size(2));
  operands.push_back(dropout.p > 0 ? dropout_bits(weights, query.device(), is_causal, dropout, base) : Tensor());
  return operands;
}

TensorList detail::attention_outputs(const TensorList& inputs, const AttentionAttrs& attrs) {
  return attention::attention_op.call(inputs, attrs);
}

TensorList detail::attention_gradients(TensorList inputs, const TensorList& outputs, const Tensor& dout,
                                       const AttentionAttrs& attrs) {
  inputs.insert(inputs.end(), {outputs[0], outputs[1], attention::with_aligned_rows(dout)});
  return attention::attention_grad_op.call(std::move(inputs), attrs);
}

}  // namespace kiln
