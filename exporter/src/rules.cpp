#include "rules.h"

#include "kiln/detail/dispatch.h"

namespace kiln::exporter {
namespace {

/// Reasons, each with the built-in ops that have no rule for it.
constexpr std::pair<std::string_view, std::string_view> ops_without_rules[] = {
    {"it is for training. Put the model in eval mode: export the module itself, or name it in the option `module`",
     " dropout dropout_bits random_crop random_horizontal_flip "},
    {"it is for training. Export the model, and not its training step",
     " adam sgd sgd_momentum clip_norm clip_value total_norm unscale update_loss_scale sum_over_ranks "},
    {"it is a gradient that only training needs",
     " attention_grad avg_pool2d_grad batch_norm_grad conv2d_weight_grad cross_entropy_grad max_pool2d_grad"
     " max_pool2d_pick nll_loss_grad positional_encoding_grad recurrent_steps_grad "},
    {"it works on a pool of counts, and an ONNX model keeps nothing between runs", " apply_penalties record_tokens "},
    {"only `compile` and eager calls use it, in place of other ops",
     " attention batch_statistics fused_index_add matmul_wide nonzero recurrent_steps resize selected_dots "},
};

}  // namespace

const Rule* rule_for(const Op& op) {
  static const Rules rules = [] {
    Rules all;
    for (const auto part : {elementwise_rules, moving_rules, reducing_rules, layer_rules}) all.merge(part());
    return all;
  }();
  if (&op == &whole_op(op.name())) return &rules.at("whole " + op.name());
  const auto found = rules.find(op.name());
  return found != rules.end() && &op == &find_op(op.name()) ? &found->second : nullptr;  // a user's may share the name
}

std::string_view why_no_rule(std::string_view op) {
  for (const auto& [reason, ops] : ops_without_rules) {
    if (ops.find(detail::concat(' ', op, ' ')) != std::string_view::npos) return reason;
  }
  return {};
}

Results by_reference(const Site& s) {
  TensorList inputs = s.in;
  for (Tensor& x : inputs) {
    if (x.defined() && is_floating(x.dtype())) x = wide(x);
  }
  return s.call.op().record().reference(inputs, detail::CallAccess::attrs(s.call));
}

}  // namespace kiln::exporter
