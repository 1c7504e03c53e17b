// Row normalisations that take in the calls beside them. They take only contiguous tensors, so that a view in another
// shape between two calls changes nothing.
#include <algorithm>

#include "kiln/detail/row_norm.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Whether one dtype has 16 bits and the other is f32, which holds all its values.
bool is_narrowing(DType wide, DType narrow) {
  return wide == DType::f32 && (narrow == DType::f16 || narrow == DType::bf16);
}

/// A contiguous tensor in another shape, made with no op.
Tensor reshaped(const Tensor& tensor, const Shape& shape) {
  Layout layout = impl_of(tensor);
  layout.shape = shape;
  layout.strides = contiguous_strides(shape);
  return make_tensor(layout, impl_of(tensor).storage);
}

/// Whether one kernel can stand for `steps` and `candidate` and read `inputs`: the steps can meet, none of them
/// writes an input, and no two write one storage.
bool can_join(const Rewriter& rewriter, std::vector<int> steps, int candidate, const TensorList& inputs) {
  steps.push_back(candidate);
  std::ranges::sort(steps);
  std::unordered_set<const Storage*> written;
  for (const int step : steps) {
    for (const Tensor& output : rewriter.call(step)->outputs()) {
      if (!written.insert(&storage_of(output)).second) return false;
    }
  }
  const auto is_written = [&](const Tensor& input) { return input.defined() && written.contains(&storage_of(input)); };
  return std::ranges::none_of(inputs, is_written) && rewriter.meeting_place(steps).has_value();
}

/// The first step that casts `wide`, as the last of `steps` left it, to 16 bits, if it can join them.
std::optional<int> find_narrowing(const Rewriter& rewriter, const std::vector<int>& steps, const Tensor& wide,
                                  const TensorList& inputs) {
  const int made_at = std::ranges::max(steps);
  for (const int reader : rewriter.readers(made_at, wide)) {
    const Link cast = plain_link_at(rewriter, reader, "copy");
    if (cast && is_same_whole(cast->input(0), wide) && is_narrowing(wide.dtype(), cast->output().dtype()) &&
        rewriter.is_unchanged(wide, made_at, reader) && can_join(rewriter, steps, reader, inputs)) {
      return reader;
    }
  }
  return {};
}

/// Replaces `steps` by one call, whose outputs take the places of `old` in their shapes.
void replace_by_call(Rewriter& rewriter, const std::vector<int>& steps, const TensorList& old, std::string_view op,
                     const TensorList& inputs, const Attrs& attrs) {
  rewriter.replace(steps, old, [&] {
    TensorList outputs = find_op(op).call(inputs, attrs);
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = reshaped(outputs[i], old[i].shape());
    return outputs;
  });
}

/// The inputs with the add's operands in place of their sum, unless the add does more than widen one of them.
std::optional<TensorList> with_operands(TensorList inputs, const Call& add) {
  const Tensor sum = inputs[slot::RowNorm::x];
  if (!is_same_whole(add.output(), sum)) return {};
  const size_t wide = add.input(0).dtype() == sum.dtype() ? 0 : 1;
  const Tensor &x = add.input(wide), &addend = add.input(1 - wide);
  if (x.dtype() != sum.dtype() || (addend.dtype() != x.dtype() && !is_narrowing(x.dtype(), addend.dtype()))) return {};
  inputs[slot::RowNorm::x] = reshaped(x, sum.shape());
  inputs[slot::RowNorm::addend] = reshaped(addend, sum.shape());
  return inputs;
}

using RowGrad = slot::RowNormGrad;

/// The call that stands for the steps taken in so far.
struct JoinedCall {
  std::vector<int> steps;
  TensorList inputs, outputs;

  /// Takes in a step that reads `operand`, which becomes input `index`.
  bool join(const Rewriter& rewriter, int step, size_t index, const Tensor& operand) {
    TensorList wider = inputs;
    wider[index] = reshaped(operand, inputs[RowGrad::x].shape());
    if (!can_join(rewriter, steps, step, wider)) return false;
    inputs = std::move(wider);
    steps.push_back(step);
    return true;
  }
};

void join_widening(const Rewriter& rewriter, int step, JoinedCall& joined) {
  const Tensor dy = joined.inputs[RowGrad::dy];
  const int before = rewriter.last_writer(step, dy);
  const Link cast = plain_link_at(rewriter, before, "copy");
  if (cast && is_same_whole(cast->output(), dy) && is_narrowing(dy.dtype(), cast->input(0).dtype()) &&
      rewriter.only_reader(before, dy) == step) {
    joined.join(rewriter, before, RowGrad::dy, cast->input(0));
  }
}

void join_add(const Rewriter& rewriter, int step, JoinedCall& joined) {
  const Tensor dx = joined.outputs[RowGrad::dx];
  const int after = rewriter.only_reader(step, dx).value_or(-1);
  const Link add = plain_link_at(rewriter, after, "add");
  if (!add) return;
  const size_t own = is_same_whole(add->input(0), dx) ? 0 : 1;
  const Tensor& addend = add->input(1 - own);
  if (!is_same_whole(add->input(own), dx) || addend.dtype() != dx.dtype() || add->output().dtype() != dx.dtype())
    return;
  if (joined.join(rewriter, after, RowGrad::addend, addend)) joined.outputs[RowGrad::dx] = add->output();
}

/// Takes in the sum down the columns of `summed`, if it has the norm's rows.
bool join_column_sum(const Rewriter& rewriter, JoinedCall& joined, const Tensor& summed) {
  const std::optional<SumDownColumns> sum = find_column_sum(rewriter, std::ranges::max(joined.steps), summed);
  if (!sum || sum->result.numel() != joined.outputs[RowGrad::dweight].numel()) return false;
  std::vector<int> steps = joined.steps;
  for (const int step : sum->steps) {
    if (!can_join(rewriter, steps, step, joined.inputs)) return false;
    steps.push_back(step);
  }
  joined.steps = std::move(steps);
  joined.outputs.insert(joined.outputs.begin() + RowGrad::after_parameters, sum->result);
  return true;
}

}  // namespace

// sum = x + addend;  y = normalize(sum);  cast = y in 16 bits
void fuse_row_norm(Rewriter& rewriter, const Link& norm) {
  const int step = norm.step;
  const Tensor& y = norm->output();
  if (!is_whole(y)) return;
  RowNormAttrs attrs = norm->attrs<RowNormAttrs>();
  TensorList inputs = norm->inputs(), old;
  inputs.resize(slot::RowNorm::addend + 1);
  std::vector<int> steps = {step};

  const int before = rewriter.last_writer(step, inputs[slot::RowNorm::x]);
  if (const Link add = plain_link_at(rewriter, before, "add")) {
    const std::optional<TensorList> operands = with_operands(inputs, *add.call);
    if (operands && can_join(rewriter, steps, before, *operands)) {
      inputs = *operands;
      steps.push_back(before);
      old.push_back(add->output());
    }
  }
  if (const std::optional<int> after = find_narrowing(rewriter, steps, y, inputs)) {
    steps.push_back(*after);
    old.push_back(rewriter.call(*after)->output());
    attrs.casts = true;
    attrs.cast_dtype = old.back().dtype();
    attrs.wants_y = rewriter.only_reader(step, y) != after;
  }
  if (attrs.wants_y) old.insert(old.begin(), y);
  if (steps.size() > 1) replace_by_call(rewriter, steps, old, "fused_row_norm", inputs, attrs);
}

// dy = a 16-bit gradient in f32;  dx = the normalisation's gradient;  sum = dx + addend;  cast = sum in 16 bits;
// and the sums down its columns, which are the gradient of the bias in the layer before.
void fuse_row_norm_grad(Rewriter& rewriter, const Link& gradient) {
  if (!is_whole(gradient->output())) return;
  RowNormAttrs attrs = gradient->attrs<RowNormAttrs>();
  JoinedCall joined{{gradient.step}, gradient->inputs(), gradient->outputs()};
  joined.inputs.resize(RowGrad::addend + 1);
  join_widening(rewriter, gradient.step, joined);
  join_add(rewriter, gradient.step, joined);
  if (const std::optional<int> after =
          find_narrowing(rewriter, joined.steps, joined.outputs[RowGrad::dx], joined.inputs)) {
    joined.steps.push_back(*after);
    joined.outputs.push_back(rewriter.call(*after)->output());
    attrs.casts = true;
    attrs.cast_dtype = joined.outputs.back().dtype();
  }
  const Tensor summed = attrs.casts ? joined.outputs.back() : joined.outputs[RowGrad::dx];
  attrs.sums_columns = attrs.wants_parameters && join_column_sum(rewriter, joined, summed);
  if (joined.steps.size() > 1)
    replace_by_call(rewriter, joined.steps, joined.outputs, "fused_row_norm_grad", joined.inputs, attrs);
}

}  // namespace kiln::detail
