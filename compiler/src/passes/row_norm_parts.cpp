#include "row_norm_parts.h"

#include <algorithm>

#include "kiln/kernel/layout.h"
#include "kiln/kernel/op.h"

namespace kiln::detail {
namespace {

bool has_plain_operands(const Call* call, size_t count) {
  if (call == nullptr || call->inputs().size() != count || !is_whole(call->output())) return false;
  return std::ranges::all_of(call->inputs(), [&](const Tensor& input) {
    return input.defined() && input.is_contiguous() && input.shape() == call->output().shape() &&
           input.device() == call->output().device();
  });
}

}  // namespace

bool is_same_whole(const Tensor& a, const Tensor& b) {
  return &storage_of(a) == &storage_of(b) && a.dtype() == b.dtype() && is_whole(a) && is_whole(b);
}

bool is_narrowing(DType wide, DType narrow) {
  return wide == DType::f32 && (narrow == DType::f16 || narrow == DType::bf16);
}

Tensor reshaped(const Tensor& tensor, const Shape& shape) {
  Layout layout = impl_of(tensor);
  layout.shape = shape;
  layout.strides = contiguous_strides(shape);
  return make_tensor(layout, impl_of(tensor).storage);
}

const Call* plain_add(const Rewriter& rewriter, int step) {
  const Call* const call = rewriter.call(step, "add");
  return has_plain_operands(call, 2) ? call : nullptr;
}

const Call* plain_copy(const Rewriter& rewriter, int step) {
  const Call* const call = rewriter.call(step, "copy");
  return has_plain_operands(call, 1) ? call : nullptr;
}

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

std::optional<int> find_narrowing(const Rewriter& rewriter, const std::vector<int>& steps, const Tensor& wide,
                                  const TensorList& inputs) {
  const int made_at = std::ranges::max(steps);
  for (const int reader : rewriter.readers(made_at, wide)) {
    const Call* const cast = plain_copy(rewriter, reader);
    if (cast != nullptr && is_same_whole(cast->input(0), wide) && is_narrowing(wide.dtype(), cast->output().dtype()) &&
        rewriter.is_unchanged(wide, made_at, reader) && can_join(rewriter, steps, reader, inputs)) {
      return reader;
    }
  }
  return {};
}

void replace_by_call(Rewriter& rewriter, const std::vector<int>& steps, const TensorList& old, std::string_view op,
                     const TensorList& inputs, const Attrs& attrs) {
  rewriter.replace(steps, old, [&] {
    TensorList outputs = find_op(op).call(inputs, attrs);
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = reshaped(outputs[i], old[i].shape());
    return outputs;
  });
}

}  // namespace kiln::detail
