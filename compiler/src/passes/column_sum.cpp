#include "column_sum.h"

#include "kiln/detail/fused_products.h"
#include "links.h"

namespace kiln::detail {

// An f16 result stays, since its overflow is what tells a loss scaler to skip the step.
std::optional<SumDownColumns> find_column_sum(const Rewriter& rewriter, int step, const Tensor& tensor) {
  for (const int reader : rewriter.readers(step, tensor)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (!sum || !sums_down_columns(*sum.call) || !is_same_whole(sum->input(0), tensor)) continue;
    const Tensor &matrix = sum->input(0), &result = sum->output();
    if (!is_floating(result.dtype()) || !is_whole(result) || !rewriter.is_unchanged(tensor, step, reader)) continue;
    const int next = rewriter.only_reader(reader, result).value_or(-1);
    const Link cast = result.dtype() == DType::bf16 ? plain_link_at(rewriter, next, "copy") : Link();
    if (cast && is_same_whole(cast->input(0), result) && cast->output().dtype() == DType::f32)
      return SumDownColumns{{reader, next}, matrix, cast->output()};
    return SumDownColumns{{reader}, matrix, result};
  }
  return {};
}

}  // namespace kiln::detail
