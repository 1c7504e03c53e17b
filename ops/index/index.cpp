#include <kiln/kernel.h>

#include "index/selection.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/trace.h"

namespace kiln {
namespace {

using detail::SelectAttrs;
using detail::Selection;

int64_t size_along(const Tensor& x, int dim) { return x.rank() == 0 ? 1 : x.shape()[dim]; }

void infer_selection(Call& call) {
  const Tensor &x = call.input(0), &index = call.input(1);
  const auto& attrs = call.attrs<SelectAttrs>();
  detail::require_index_dtype(index);
  require(index.rank() <= 1, "index must have rank 0 or 1 but is ", index.shape());
  require(size_along(x, attrs.dim) == attrs.size, "input is ", x.shape(), " but needs ", attrs.size,
          " entries along dimension ", attrs.dim);
  require(x.rank() > 0 || index.numel() == 1, "a scalar input takes one index but got ", index.numel());
  Shape shape = x.shape();
  if (x.rank() > 0) shape[attrs.dim] = index.numel();
  call.add_output(shape, x.dtype());
}

/// Writes rows [begin, end) of the output. It takes everything by value, so that its stores cannot alias it.
template <class Checked, class Size>
[[gnu::flatten]] void copy_row_range(const Selection selection, Checked checked, const std::byte* table, std::byte* out,
                                     Size row_bytes, int64_t begin, int64_t end) {
  for (int64_t outer = begin / selection.count; outer * selection.count < end; ++outer) {
    const int64_t first = outer * selection.count, last = std::min(end - first, selection.count);
    const std::byte* from = table + outer * selection.size * row_bytes;
    for (int64_t i = std::max<int64_t>(begin - first, 0); i < last; ++i)
      detail::copy_row(out + (first + i) * row_bytes, from + checked(i, i) * row_bytes, row_bytes);
  }
}

void copy_rows(const Call& call) {
  const Selection selection(call);
  const auto* table = static_cast<const std::byte*>(call.input(0).raw_data());
  auto* out = static_cast<std::byte*>(call.output().raw_data());
  const auto copy = [&](auto row_bytes) {
    parallel_for(selection.outer * selection.count, grain_for(4 + row_bytes / 8), [&](int64_t begin, int64_t end) {
      selection.with_checked(
          [&](auto checked) { copy_row_range(selection, checked, table, out, row_bytes, begin, end); });
    });
  };
  with_bits(call.input(0).dtype(), [&]<class Bits>() {
    // With a constant size, copying a single element is one move rather than a call.
    using OneElement = std::integral_constant<int64_t, sizeof(Bits)>;
    selection.inner == 1 ? copy(OneElement()) : copy(selection.inner * OneElement());
  });
}

std::vector<Sample> selection_samples() {
  const auto sample = [](const Shape& shape, int dim, const Tensor& index) {
    return Sample{{randn(shape, {.dtype = DType::f64}), index}, SelectAttrs{dim, shape.empty() ? 1 : shape[dim]}};
  };
  return {sample({4, 8}, 0, tensor<int64_t>({3, 0, 3, 1, 3})), sample({2, 3, 3}, 1, tensor<int32_t>({2, 2})),
          sample({2, 5}, 1, tensor<int64_t>({4}, {})), sample({}, 0, tensor<int64_t>({0})),
          sample({3, 2}, 0, tensor(std::vector<int64_t>()))};
}

TensorList index_select_backward(const Backward& b) {
  const auto& [dim, size, frozen_row] = b.attrs<SelectAttrs>();
  const Tensor index = b.input(1);
  if (b.input_shape(0).empty()) return {b.grad()};
  const Tensor grad = frozen_row < 0 ? b.grad() : where(index.unsqueeze(1) == frozen_row, 0, b.grad());
  return {detail::sort_and_add(grad, index.rank() == 0 ? index.view({1}) : index, {}, {dim, dim, size})};
}

const Op& define_selection(const char* name, std::vector<Sample> (*samples)()) {
  return define_op({
      .name = name,
      .infer = infer_selection,
      .kernels = {{.name = "rows", .run = copy_rows}},
      .keeps = {keep_input(1)},
      .backward = index_select_backward,
      .samples = samples,
      .cost =
          [](const Call& call) {
            return Cost{static_cast<double>(2 * call.output().nbytes() + call.input(1).nbytes())};
          },
  });
}

const Op& index_select_op = define_selection("index_select", selection_samples);

// An op of its own, so that errors and profiles give its name.
const Op& embedding_op = define_selection("embedding", []() -> std::vector<Sample> {
  return {{{randn({4, 8}, {DType::f64}), tensor<int64_t>({3, 0, 3, 1, 3})}, SelectAttrs{0, 4}}};
});

}  // namespace

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  const int wrapped = wrap_dim("index_select", dim, x.rank());
  // The op would first copy all of a table with gaps, so a few rows of one are gathered where they lie.
  if (!x.is_contiguous() && index.rank() == 1 && 2 * index.numel() < x.size(wrapped) && !detail::is_exporting()) {
    Shape shape = x.shape(), along = Shape::filled(x.rank(), 1);
    shape[wrapped] = along[wrapped] = index.numel();
    return gather(x, wrapped, index.view(along).expand(shape));
  }
  return index_select_op({x, index}, SelectAttrs{wrapped, size_along(x, wrapped)});
}

Tensor embedding(const Tensor& input, const Tensor& weight, const EmbeddingOptions& options) {
  require_in("embedding", weight.rank() == 2, "the weight must be [rows, width] but is ", weight.shape(),
             ", for indices ", input.shape());
  const int64_t rows = weight.size(0);
  SelectAttrs attrs{0, rows};
  if (const auto row = options.padding_idx) {
    require_in("embedding", *row >= -rows && *row < rows, "padding_idx ", *row, " is outside the ", rows,
               " rows of the weight");
    attrs.frozen_row = *row < 0 ? *row + rows : *row;
  }
  Shape shape = input.shape();
  shape.push_back(weight.size(1));
  return embedding_op({weight, input.flatten()}, attrs).view(shape);
}

}  // namespace kiln
