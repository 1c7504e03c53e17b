#include "row_norm_parts.h"

#include <algorithm>

#include "kiln/kernel/op.h"

namespace kiln::detail {
bool is_narrowing(DType wide, DType narrow) {
  return wide == DType::f32 && (narrow == DType::f16 || narrow == DType::bf16);
}

Tensor reshaped(const Tensor& tensor, const Shape& shape) {
  Layout layout = impl_of(tensor);
  layout.shape = shape;
  layout.strides = contiguous_strides(shape);
  return make_tensor(layout, impl_of(tensor).storage);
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
    const Link cast = plain_link_at(rewriter, reader, "copy");
    if (cast && is_same_whole(cast->input(0), wide) && is_narrowing(wide.dtype(), cast->output().dtype()) &&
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
