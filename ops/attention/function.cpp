// `scaled_dot_product_attention`: its checks, its broadcasting, and its choice between the op and other ops.
#include "attention/composed.h"
#include "kiln/autocast.h"
#include "kiln/detail/expands_to.h"
#include "kiln/detail/trace.h"
#include "kiln/ops.h"

namespace kiln {
namespace attention {
namespace {

constexpr std::string_view function = "scaled_dot_product_attention";

/// Checks the three operands, and gives the shape that their batch dimensions broadcast to.
Shape common_batch(const Tensor& query, const Tensor& key, const Tensor& value, bool has_groups) {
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
  if (has_groups) {
    require_shapes(query.rank() >= 3 && key.rank() >= 3 && value.rank() >= 3,
                   "with enable_gqa each must be [..., heads, length, size]");
    require_shapes(divides(key.size(-3), query.size(-3)) && divides(value.size(-3), query.size(-3)),
                   "with enable_gqa the heads of key and value must divide those of query");
  }
  Shape batch = Shape::filled(std::max({query.rank(), key.rank(), value.rank()}) - 2, 1);
  for (const Tensor* x : {&query, &key, &value}) {
    Shape own = batch_of(*x);
    if (has_groups) own[-1] = query.size(-3);
    for (int dim = 1; dim <= own.rank(); ++dim) batch[-dim] = batch[-dim] == 1 ? own[-dim] : batch[-dim];
    require_shapes(detail::expands_to(own, batch),
                   "their batch dimensions must broadcast (for grouped queries, set enable_gqa)");
  }
  return batch;
}

void check_options(const AttentionOptions& options, const Shape& scores, Device device) {
  require_in(function, options.dropout_p >= 0 && options.dropout_p <= 1, "dropout_p must lie in [0, 1] but is ",
             options.dropout_p);
  require_in(function, options.window.value_or(1) > 0, "window must be positive but is ", options.window.value_or(1));
  const Tensor& mask = options.attn_mask;
  if (!mask.defined()) return;
  require_in(function, mask.dtype() == DType::boolean || is_floating(mask.dtype()),
             "attn_mask must be bool or floating, but is ", mask.dtype());
  require_in(function, detail::expands_to(mask.shape(), scores), "attn_mask is ", mask.shape(),
             " but must broadcast to the scores' ", scores);
  require_in(function, mask.device() == device, "attn_mask is on ", mask.device(), " but query on ", device);
}

/// `x` with this batch shape, but with its own heads if they serve groups.
Tensor with_batch_shape(const Tensor& x, Shape batch, bool has_groups) {
  if (has_groups) batch[-1] = x.size(-3);
  const Shape shape = with_matrix(batch, x.size(-2), x.size(-1));
  return x.shape() == shape ? x : x.expand(shape);
}

Tensor fused(TensorList x, const Attributes& attributes) {
  const Tensor query = x[Slot::query];
  Tensor &key = x[Slot::key], &value = x[Slot::value];
  const Shape shape = with_matrix(batch_of(query), query.size(-2), value.size(-1));
  if (batch_of(key) != batch_of(value)) {
    key = with_heads_of(query, key);
    value = with_heads_of(query, value);
  }
  const Draw draw = attributes.dropout_p > 0 ? next_draw(query.device()) : Draw{};
  const TensorList inputs =
      detail::attention_inputs(std::move(x), attributes.is_causal, {draw.state, attributes.dropout_p}, draw.base);
  const Tensor out = detail::attention_outputs(inputs, attributes)[0];
  return shape.rank() == 4 ? out : out.reshape(shape);
}

}  // namespace
}  // namespace attention

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  using namespace attention;
  TensorList x = {autocast_down(query), autocast_down(key), autocast_down(value)};
  const Shape batch = common_batch(x[Slot::query], x[Slot::key], x[Slot::value], options.enable_gqa);
  check_options(options, with_matrix(batch, query.size(-2), key.size(-2)), query.device());
  for (Tensor& operand : x) operand = with_batch_shape(operand, batch, options.enable_gqa);
  x.resize(Slot::kept);
  const Tensor& mask = options.attn_mask;
  if (mask.defined()) x[mask.dtype() == DType::boolean ? Slot::mask : Slot::bias] = mask;

  const auto head_size = static_cast<double>(std::max<int64_t>(query.size(-1), 1));
  const Attributes attributes{.scale = options.scale.value_or(1 / std::sqrt(head_size)),
                              .is_causal = options.is_causal,
                              .dropout_p = options.dropout_p,
                              .window = options.window.value_or(0)};
  if (detail::suits_fused_attention(x[Slot::query], x[Slot::value]) && !detail::is_exporting())
    return fused(std::move(x), attributes);
  return composed(x, attributes);
}

}  // namespace kiln
