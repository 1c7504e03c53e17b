#include "attention/attention.h"

#include "attention/composed.h"
#include "kiln/autocast.h"
#include "kiln/detail/expands_to.h"
#include "kiln/grad_mode.h"
#include "kiln/ops.h"

namespace kiln {
namespace attention {
namespace {

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Shape batch_of(const Tensor& x) { return x.shape().slice(0, x.rank() - 2); }

void require_operand(const char* name, const Tensor& x, DType dtype, const Shape& shape) {
  require(x.dtype() == dtype && x.shape() == shape, name, " is ", x.dtype(), ' ', x.shape(), " but must be ", dtype,
          ' ', shape);
}

/// Checks the inputs that both ops have, and gives the shape of `out`.
Shape check_inputs(const Call& call) {
  const Tensor &query = call.input(0), &key = call.input(1), &value = call.input(2);
  require(is_floating(query.dtype()) && query.rank() == 4 && key.rank() == 4 && value.rank() == 4,
          "needs floating tensors of [batch, heads, length, size] but got ", query.dtype(), ' ', query.shape(), ", ",
          key.shape(), " and ", value.shape());
  const Shape batch = batch_of(query);
  require_operand("key", key, query.dtype(), with_matrix(batch, key.size(2), query.size(3)));
  require_operand("value", value, query.dtype(), with_matrix(batch, key.size(2), value.size(3)));
  if (call.has_input(3))
    require_operand("the mask", call.input(3), DType::boolean, with_matrix(batch, query.size(2), key.size(2)));
  return with_matrix(batch, query.size(2), value.size(3));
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
  shape[3] = 1;
  call.add_output(shape, compute_dtype(call.input(0).dtype()));
}

void infer_grad(Call& call) {
  Shape shape = check_inputs(call);
  const DType dtype = call.input(0).dtype();
  require_operand("out", call.input(4), dtype, shape);
  require_operand("dout", call.input(6), dtype, shape);
  shape[3] = 1;
  const Tensor& log_sum = call.input(5);
  require_operand("log_sum", log_sum, log_sum.dtype() == DType::f32 ? DType::f32 : compute_dtype(dtype), shape);
  for (size_t i = 0; i < 3; ++i) add_output_by_length(call, call.input(i).shape());
}

/// For a call that makes so many products of the head's size and of the value's with each pair that is seen.
Cost cost_of(const Call& call, int head_products, int value_products) {
  const Tensor &query = call.input(0), &value = call.input(2);
  const auto queries = static_cast<double>(query.size(2)), keys = static_cast<double>(value.size(2));
  const double diagonal = call.attrs<Attributes>().is_causal ? std::min(queries, keys) : 0;
  const double pairs = diagonal * (diagonal + 1) / 2 + (queries - diagonal) * keys;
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
  const auto sample = [](const Shape& query, int64_t keys, int64_t value_size, bool is_causal, bool is_masked) {
    const Shape batch = query.slice(0, 2);
    const auto normal = [&](int64_t rows, int64_t size) { return randn(with_matrix(batch, rows, size), {DType::f64}); };
    return Sample{{normal(query[2], query[3]), normal(keys, query[3]), normal(keys, value_size),
                   is_masked ? rand(with_matrix(batch, query[2], keys)) > 0.6 : Tensor()},
                  Attributes{1 / std::sqrt(static_cast<double>(query[3])), is_causal}};
  };
  return {sample({2, 2, 3, 2}, 2, 1, false, true), sample({1, 1, 4, 3}, 5, 2, true, false),
          sample({1, 1, 67, 32}, 69, 32, true, false), sample({1, 2, 5, 64}, 18, 64, false, true)};
}

TensorList reference(const TensorList& in, const Attrs& attrs) {
  const auto& attributes = attrs.as<Attributes>();
  return {composed(in[0], in[1], in[2], in[3], attributes), composed_log_sum(in[0], in[1], in[3], attributes)};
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
});

/// For the matrix units, a copy costs much less than doing without them.
Tensor with_aligned_rows(const Tensor& x) { return has_aligned_rows(x) ? x : x.clone(); }

TensorList backward(const Backward& b) {
  TensorList inputs = {b.input(0), b.input(1), b.input(2), b.input(3), b.output(0), b.output(1), b.grad(0)};
  // Only the composed maths differentiates again, and only that gives `log_sum` a gradient.
  if (is_grad_enabled() || b.has_grad(1))
    return composed_grad(inputs, b.attrs<Attributes>(), b.has_grad(1) ? b.grad(1) : Tensor());
  if (fits_matrix_units(inputs[0], inputs[2])) inputs[6] = with_aligned_rows(inputs[6]);
  return attention_grad_op.call(std::move(inputs), b.raw_attrs());
}

const Op& attention_op = define_op({
    .name = "attention",
    .infer = infer,
    .keeps = {keep_input(0), keep_input(1), keep_input(2), keep_input(3), keep_output(0), keep_output(1)},
    .backward = backward,
    .samples = samples,
    .reference = reference,
    .cost = [](const Call& call) { return cost_of(call, 1, 1); },
});

Tensor expanded(const Tensor& x, const Shape& shape) { return x.shape() == shape ? x : x.expand(shape); }

/// `x` broadcast to `shape`, and then as [batch, heads, rows, columns].
Tensor as_heads(const Tensor& x, const Shape& shape) {
  Tensor heads = expanded(x, shape);
  while (heads.rank() < 4) heads = heads.unsqueeze(-3);
  return heads.rank() == 4 ? heads : heads.flatten(0, -4);
}

Tensor fused(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
             const Attributes& attributes) {
  const Shape batch = batch_of(query);
  TensorList inputs = {query, key, value};
  for (Tensor& x : inputs) x = as_heads(x.device().is_cuda() ? with_aligned_rows(x) : x, x.shape());
  inputs.push_back(mask.defined() ? as_heads(mask, with_matrix(batch, query.size(-2), key.size(-2))) : Tensor());
  const Tensor out = attention_op.call(std::move(inputs), attributes)[0];
  return batch.rank() == 2 ? out : out.reshape(with_matrix(batch, query.size(-2), value.size(-1)));
}

bool is_fused_faster(const Tensor& query, const Tensor& value) {
  constexpr int64_t fewest_queries = 4;  // fewer would leave most of the CPU's vector lanes idle
  if (query.device().is_cpu()) return query.size(-2) >= fewest_queries;
  return fits_matrix_units(query, value);
}

constexpr std::string_view function = "scaled_dot_product_attention";

/// Checks the three operands, and gives the shape that their batch dimensions broadcast to.
Shape common_batch(const Tensor& query, const Tensor& key, const Tensor& value) {
  const auto require_shapes = [&](bool holds, const char* rule) {
    require_in(function, holds, "query is ", query.shape(), ", key ", key.shape(), " and value ", value.shape(),
               ", but ", rule);
  };
  require_shapes(query.rank() >= 2 && key.rank() >= 2 && value.rank() >= 2, "each must be [..., length, size]");
  require_shapes(key.size(-1) == query.size(-1), "query and key must have the same head size");
  require_shapes(value.size(-2) == key.size(-2), "key and value must have the same length");
  require_in(function, is_floating(query.dtype()) && key.dtype() == query.dtype() && value.dtype() == query.dtype(),
             "query, key and value must have one floating dtype, but have ", query.dtype(), ", ", key.dtype(), " and ",
             value.dtype());
  require_in(function, key.device() == query.device() && value.device() == query.device(),
             "query, key and value must be on one device, but are on ", query.device(), ", ", key.device(), " and ",
             value.device());
  Shape batch = Shape::filled(std::max({query.rank(), key.rank(), value.rank()}) - 2, 1);
  for (const Tensor* x : {&query, &key, &value}) {
    const Shape own = batch_of(*x);
    for (int dim = 1; dim <= own.rank(); ++dim) batch[-dim] = batch[-dim] == 1 ? own[-dim] : batch[-dim];
    require_shapes(detail::expands_to(own, batch), "their batch dimensions must broadcast");
  }
  return batch;
}

void check_options(const AttentionOptions& options, const Shape& scores, Device device) {
  require_in(function, options.dropout_p >= 0 && options.dropout_p <= 1, "dropout_p must lie in [0, 1] but is ",
             options.dropout_p);
  const Tensor& mask = options.attn_mask;
  if (!mask.defined()) return;
  require_in(function, mask.dtype() == DType::boolean || is_floating(mask.dtype()),
             "attn_mask must be bool or floating, but is ", mask.dtype());
  require_in(function, detail::expands_to(mask.shape(), scores), "attn_mask is ", mask.shape(),
             " but must broadcast to the scores' ", scores);
  require_in(function, mask.device() == device, "attn_mask is on ", mask.device(), " but query on ", device);
}

}  // namespace
}  // namespace attention

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  using namespace attention;
  TensorList x = {autocast_down(query), autocast_down(key), autocast_down(value)};
  const Shape batch = common_batch(x[0], x[1], x[2]);
  check_options(options, with_matrix(batch, query.size(-2), key.size(-2)), query.device());
  for (Tensor& operand : x) operand = expanded(operand, with_matrix(batch, operand.size(-2), operand.size(-1)));

  const auto head_size = static_cast<double>(std::max<int64_t>(query.size(-1), 1));
  const Attributes attributes{options.scale.value_or(1 / std::sqrt(head_size)), options.is_causal};
  const Tensor& mask = options.attn_mask;
  // An additive mask may need a gradient, and one of -1e9 on a whole row would leave `log_sum` no digits.
  const bool can_fuse = options.dropout_p == 0 && (!mask.defined() || mask.dtype() == DType::boolean);
  if (can_fuse && is_fused_faster(x[0], x[2])) return fused(x[0], x[1], x[2], mask, attributes);
  return composed(x[0], x[1], x[2], mask, attributes, options.dropout_p);
}

}  // namespace kiln
