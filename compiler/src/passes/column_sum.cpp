#include "column_sum.h"

#include "kiln/detail/fused_products.h"
#include "row_norm_parts.h"

namespace kiln::detail {

// An f16 result stays, since its overflow is what tells a loss scaler to skip the step.
std::optional<ColumnSum> find_column_sum(const Rewriter& rewriter, int step, const Tensor& tensor) {
  for (const int reader : rewriter.readers(step, tensor)) {
    const Call* const sum = rewriter.call(reader, "sum");
    if (sum == nullptr || !sums_down_columns(*sum) || !is_same_whole(sum->input(0), tensor)) continue;
    const Tensor &matrix = sum->input(0), &result = sum->output();
    if (!is_floating(result.dtype()) || !is_whole(result) || !rewriter.is_unchanged(tensor, step, reader)) continue;
    const int next = rewriter.only_reader(reader, result).value_or(-1);
    const Call* const cast = result.dtype() == DType::bf16 ? plain_copy(rewriter, next) : nullptr;
    if (cast != nullptr && is_same_whole(cast->input(0), result) && cast->output().dtype() == DType::f32)
      return ColumnSum{{reader, next}, matrix, cast->output()};
    return ColumnSum{{reader}, matrix, result};
  }
  return {};
}

}  // namespace kiln::detail
