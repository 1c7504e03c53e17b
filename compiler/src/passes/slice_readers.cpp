#include "slice_readers.h"

#include <algorithm>

#include "../memory_plan.h"

namespace kiln::detail {
namespace {

/// The elements of `view` at their places in `slice`. Undefined if one of its dimensions runs on from row to row.
Tensor view_in_slice(const Tensor& view, const Tensor& slice) {
  const int64_t columns = slice.size(1), pitch = slice.is_contiguous() ? columns : slice.stride(0);
  Layout layout = impl_of(view);
  int64_t last_column = layout.offset % columns;
  layout.offset = impl_of(slice).offset + layout.offset / columns * pitch + last_column;
  for (int dim = 0; pitch != columns && dim < view.rank(); ++dim) {
    if (view.stride(dim) % columns == 0) {
      layout.strides[dim] = view.stride(dim) / columns * pitch;
    } else {
      last_column += (view.size(dim) - 1) * view.stride(dim);
    }
  }
  return last_column < columns && view.dtype() == slice.dtype() ? make_tensor(layout, impl_of(slice).storage)
                                                                : Tensor();
}

/// The call on the slice, if its kernel would still be chosen for that.
std::optional<Call> call_on_slice(const Call* original, const Tensor& matrix, const Tensor& slice) {
  if (original == nullptr) return {};
  Call call = *original;
  const Kernel& kernel = CallAccess::kernel(call);
  if (!kernel.strided && !(slice.is_contiguous() && is_aligned(slice, plan_alignment))) return {};
  for (Tensor& input : CallAccess::inputs(call)) {
    if (!input.defined() || !shares_storage(input, matrix)) continue;
    input = view_in_slice(input, slice);
    if (!input.defined()) return {};
  }
  if ((kernel.accepts && !kernel.accepts(call)) || (kernel.suits && !kernel.suits(call))) return {};
  if (kernel.scratch && kernel.scratch(call) > call.scratch_bytes()) return {};
  return call;
}

}  // namespace

bool can_read_slice(const Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice) {
  if (rewriter.is_visible(matrix) || !rewriter.is_left_alone(step, matrix)) return false;
  return std::ranges::all_of(rewriter.readers(step, matrix), [&](int reader) {
    return call_on_slice(rewriter.call(reader), matrix, slice).has_value();
  });
}

void read_slice(Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice) {
  if (!can_read_slice(rewriter, step, matrix, slice)) return;
  for (const int reader : rewriter.readers(step, matrix))
    rewriter.change(reader, call_on_slice(rewriter.call(reader), matrix, slice).value());
}

}  // namespace kiln::detail
