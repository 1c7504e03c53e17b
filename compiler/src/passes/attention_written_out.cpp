// Attention that a model writes out becomes the ops `attention` and `attention_grad`. Only the calls that give its
// results are replaced, each by a copy from the new ops; the rest are then dead. So the program is right after each
// replacement, whether or not the next succeeds.
#include <algorithm>

#include "attention_pattern.h"
#include "kiln/detail/attention.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/ops.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// The kernels give a block, or a thread, at least one side of a head. Products are better for a few long heads.
bool is_worth_fusing(const WrittenAttention& found) {
  const Tensor& scores = found.dots.result;
  if (scores.rank() < 3 || scores.numel() == 0 || found.query.numel() == 0 || found.value.numel() == 0) return false;
  constexpr int64_t tile_rows = 64;
  const int64_t queries = scores.size(-2), keys = scores.size(-1), heads = scores.numel() / (queries * keys);
  return heads * std::max(std::min(queries, keys), tile_rows) >= std::max(queries, keys) &&
         found.value.dtype() == found.query.dtype() && suits_fused_attention(found.query, found.value);
}

/// What the stages do, in the terms of the op.
struct StageSummary {
  AttentionAttrs attrs{.blind_result = NAN};
  std::vector<ScoreStage> factors;    // by single elements that are not known yet; they are applied to query instead
  std::optional<Shape> masked_shape;  // of the scores, as the masks and biases broadcast to them
  bool has_mask = false;
  DropoutAttrs dropout{};
  Tensor dropout_base;

  /// False if the op cannot do the same.
  bool add(const Rewriter& rewriter, const ScoreStage& stage) {
    if (stage.op() == "dropout") return false;
    const std::optional<double> number = number_in(rewriter, stage);
    if (stage.op() == "mul" || stage.op() == "div") return add_factor(stage, number);
    const Tensor& scores = stage.link->output();
    if (masked_shape && masked_shape != scores.shape()) return false;
    masked_shape = scores.shape();
    if (stage.op() == "add") return stage.other().defined();
    if (!number) return false;
    // In f16, -1e9 is minus infinity.
    const double fill =
        with_floating(scores.dtype(), [&]<class T>() { return convert<double>(Scalar(*number).as<T>()); });
    if (!(fill < HUGE_VAL) || (has_mask && fill != attrs.fill)) return false;
    attrs.fill = fill;
    has_mask = true;
    return true;
  }

  bool add_factor(const ScoreStage& stage, std::optional<double> number) {
    if (!number) {
      factors.push_back(stage);
      return !masked_shape && stage.other().numel() == 1;
    }
    const double factor = stage.op() == "div" ? 1 / *number : *number;
    attrs.scale *= factor;
    attrs.fill *= factor;
    return factor > 0 && factor < HUGE_VAL;
  }

  /// Query, or its gradient, times the `factors`.
  Tensor scaled(Tensor x) const {
    for (const ScoreStage& stage : factors) {
      const Tensor other = stage.other().reshape({});
      x = (stage.op() == "div" ? x / other : x * other).to(x.dtype());
    }
    return x;
  }
};

std::optional<StageSummary> summary_of(const Rewriter& rewriter, const WrittenAttention& found) {
  StageSummary summary;
  for (const ScoreStage& stage : found.scores.stages) {
    if (!summary.add(rewriter, stage)) return {};
  }
  for (const ScoreStage& stage : found.weights.stages) {
    if (stage.op() != "dropout" || found.weights.stages.size() > 1) return {};
    summary.dropout = stage.link->attrs<DropoutAttrs>();
    summary.dropout_base = stage.other();
    summary.attrs.dropout_p = summary.dropout.p;
  }
  return summary;
}

/// Calls the ops that join all masks into one, and all biases into one. Either may be undefined.
std::pair<Tensor, Tensor> mask_and_bias(const Rewriter& rewriter, const ScoreChain& scores, double fill) {
  Tensor mask, bias;
  for (const ScoreStage& stage : scores.stages) {
    const DType dtype = compute_dtype(stage.link->output().dtype());
    if (stage.op() == "add") {
      bias = bias.defined() ? bias.to(dtype) + stage.other() : stage.other();
    } else if (stage.op() == "where") {
      const Tensor &condition = stage.link->input(0), seen = stage.through == 1 ? condition : logical_not(condition);
      mask = mask.defined() ? logical_and(mask, seen) : seen;
      if (bias.defined() && std::isfinite(fill)) bias = where(seen, bias, 0);
    } else if (bias.defined()) {
      const double number = number_in(rewriter, stage).value();
      bias = stage.op() == "div" ? bias.to(dtype) / number : bias.to(dtype) * number;
    }
  }
  return {mask, bias};
}

/// The matrices of `x` with another batch shape.
Tensor in_batch_of(const Shape& like, const Tensor& x) {
  Shape shape = like;
  shape[-2] = x.size(-2);
  shape[-1] = x.size(-1);
  return x.reshape(shape);
}

/// Replaces the call at `step`, which writes `result`, by the ops that `body` calls and a copy of what it gives.
bool replace_by_copy(Rewriter& rewriter, int step, const Tensor& result, const std::function<Tensor()>& body) {
  return rewriter.replace({step}, [&] {
    const Tensor fresh = body();
    result.view(fresh.shape()).copy_(fresh);
  });
}

}  // namespace

void fuse_written_attention(Rewriter& rewriter, const Link& softmax) {
  const std::optional<WrittenAttention> found = find_written_attention(rewriter, softmax);
  if (!found || !is_worth_fusing(*found) || !rewriter.share_ranges(found->dots.step, found->out.step)) return;
  const std::optional<StageSummary> summary = summary_of(rewriter, *found);
  if (!summary) return;

  const Shape shape = summary->masked_shape.value_or(found->dots.result.shape());
  TensorList inputs, outputs;
  const auto attend = [&] {
    const auto [mask, bias] = mask_and_bias(rewriter, found->scores, summary->attrs.fill);
    const TensorList operands{summary->scaled(in_batch_of(shape, found->query)), in_batch_of(shape, found->key),
                              in_batch_of(shape, found->value), mask, bias};
    inputs = attention_inputs(operands, false, summary->dropout, summary->dropout_base);
    outputs = attention_outputs(inputs, summary->attrs);
    return outputs[0];
  };
  if (!replace_by_copy(rewriter, found->out.step, found->out.result, attend)) return;

  // In the order of the op's outputs. The first of them to run also calls it.
  const MatrixProduct dscores = found->is_dscores_read
                                    ? MatrixProduct{.step = found->dscores.step, .result = found->dscores->output()}
                                    : MatrixProduct();
  const MatrixProduct wanted[] = {found->dquery, found->dkey, found->dvalue, dscores};
  std::vector<size_t> slots{0, 1, 2, 3};
  std::erase_if(slots, [&](size_t slot) { return !wanted[slot]; });
  std::ranges::sort(slots, {}, [&](size_t slot) { return wanted[slot].step; });
  AttentionAttrs attrs = summary->attrs;
  attrs.gives_dscores = found->is_dscores_read;
  TensorList grads;
  for (const size_t slot : slots) {
    const auto gradient = [&] {
      if (grads.empty()) grads = attention_gradients(inputs, outputs, found->dout.reshape(outputs[0].shape()), attrs);
      return slot == AttentionSlot::dquery ? summary->scaled(grads[slot]) : grads[slot];
    };
    if (!replace_by_copy(rewriter, wanted[slot].step, wanted[slot].result, gradient)) return;
  }
}

}  // namespace kiln::detail
