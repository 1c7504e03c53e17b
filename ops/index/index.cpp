#include <kiln/kernel.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "index/selection.h"
#include "kiln/detail/long_sums.h"

namespace kiln {
namespace {

using detail::SelectAttrs;
using detail::Selection;

int64_t size_along(const Tensor& x, int dim) { return x.rank() == 0 ? 1 : x.shape()[dim]; }

/// Declares an output like input 0, which has `from` entries along the dimension, with `to` entries there.
void add_resized_output(Call& call, int64_t from, int64_t to) {
  const Tensor &x = call.input(0), &index = call.input(1);
  const int dim = call.attrs<SelectAttrs>().dim;
  detail::require_index_dtype(index);
  require(index.rank() <= 1, "index must have rank 0 or 1 but is ", index.shape());
  require(size_along(x, dim) == from, "input is ", x.shape(), " but needs ", from, " entries along dimension ", dim);
  require(x.rank() > 0 || to == 1, "a scalar input takes one index but got ", to);
  Shape shape = x.shape();
  if (x.rank() > 0) shape[dim] = to;
  call.add_output(shape, x.dtype());
}

void copy_rows(const Call& call) {
  const Selection selection(call);
  const auto* table = static_cast<const std::byte*>(call.input(0).raw_data());
  auto* out = static_cast<std::byte*>(call.output().raw_data());
  const auto copy = [&](auto row_bytes) {
    parallel_for(selection.outer * selection.count, grain_for(4 + row_bytes / 8), [&](int64_t begin, int64_t end) {
      int64_t outer = begin / selection.count, i = begin % selection.count;
      for (int64_t row = begin; row < end; ++row) {
        std::memcpy(out + row * row_bytes, table + (outer * selection.size + selection.checked(i)) * row_bytes,
                    row_bytes);
        if (++i == selection.count) i = 0, ++outer;
      }
    });
  };
  with_bits(call.input(0).dtype(), [&]<class Bits>() {
    // With a constant size, copying a single element is one move rather than a call.
    using OneElement = std::integral_constant<int64_t, sizeof(Bits)>;
    selection.inner == 1 ? copy(OneElement()) : copy(selection.inner * OneElement());
  });
}

/// A stable counting sort: `order[starts[row]]` up to `order[starts[row + 1]]` are the entries that name `row`.
/// `starts` has room for `size + 2` numbers.
void group_by_row(const Selection& selection, int64_t* starts, int64_t* order) {
  std::fill_n(starts, selection.size + 2, 0);
  for (int64_t i = 0; i < selection.count; ++i) ++starts[selection.checked(i) + 2];
  std::partial_sum(starts, starts + selection.size + 2, starts);
  for (int64_t i = 0; i < selection.count; ++i) order[starts[selection[i] + 1]++] = i;
}

/// Writes the sum of those rows of `grad` that [first, last) names.
template <class T>
void sum_rows(const T* grad, int64_t inner, const int64_t* first, const int64_t* last, T* out) {
  constexpr int64_t chunk = 1024;
  std::array<Compute<T>, chunk> sums, totals;
  for (int64_t column = 0; column < inner; column += chunk) {
    const int64_t width = std::min(chunk, inner - column);
    std::fill_n(sums.begin(), width, 0);
    detail::LongSums<Compute<T>> running{sums.data(), totals.data(), width};
    for (const int64_t* entry = first; entry != last; ++entry) {
      const T* values = grad + *entry * inner + column;
      for (int64_t i = 0; i < width; ++i) sums[i] += convert<Compute<T>>(values[i]);
      running.added();
    }
    running.finish();
    for (int64_t i = 0; i < width; ++i) out[column + i] = convert<T>(sums[i]);
  }
}

void add_up_rows(const Call& call) {
  const Selection selection(call);
  auto* starts = call.scratch<int64_t>();
  int64_t* order = starts + selection.size + 2;
  group_by_row(selection, starts, order);
  const int64_t inner = selection.inner, work = inner * (1 + selection.count / selection.size);
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const T* grad = call.in<T>(0);
    T* out = call.out<T>();
    parallel_for(selection.outer * selection.size, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t outer = i / selection.size, row = i % selection.size;
        sum_rows(grad + outer * selection.count * inner, inner, order + starts[row], order + starts[row + 1],
                 out + i * inner);
      }
    });
  });
}

/// Samples whose first input is the table or, for the gradient, the selected rows.
std::vector<Sample> selection_samples(bool for_gradient) {
  const auto sample = [&](Shape shape, int dim, const Tensor& index) {
    const SelectAttrs attrs{dim, shape.empty() ? 1 : shape[dim]};
    if (for_gradient && !shape.empty()) shape[dim] = index.numel();
    return Sample{{randn(shape, {.dtype = DType::f64}), index}, attrs};
  };
  return {sample({4, 8}, 0, tensor<int64_t>({3, 0, 3, 1, 3})), sample({2, 3, 3}, 1, tensor<int32_t>({2, 2})),
          sample({2, 5}, 1, tensor<int64_t>({4}, {})), sample({}, 0, tensor<int64_t>({0})),
          sample({3, 2}, 0, tensor(std::vector<int64_t>()))};
}

TensorList index_select_backward(const Backward& b);

const Op& define_selection(const char* name, std::vector<Sample> (*samples)()) {
  return define_op({
      .name = name,
      .infer = [](Call& call) { add_resized_output(call, call.attrs<SelectAttrs>().size, call.input(1).numel()); },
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

const Op& index_select_op = define_selection("index_select", [] { return selection_samples(false); });

// An op of its own, so that errors and profiles give its name.
const Op& embedding_op = define_selection("embedding", []() -> std::vector<Sample> {
  return {{{randn({4, 8}, {DType::f64}), tensor<int64_t>({3, 0, 3, 1, 3})}, SelectAttrs{0, 4}}};
});

const Op& index_select_grad_op = define_op({
    .name = "index_select_grad",
    .infer =
        [](Call& call) {
          require(is_floating(call.input(0).dtype()), "needs a floating dtype but got ", call.input(0).dtype());
          add_resized_output(call, call.input(1).numel(), call.attrs<SelectAttrs>().size);
        },
    .kernels = {{.name = "sorted",
                 .scratch =
                     [](const Call& call) {
                       return (call.attrs<SelectAttrs>().size + 2 + call.input(1).numel()) * sizeof(int64_t);
                     },
                 .run = add_up_rows}},
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      return {index_select_op({b.grad(), b.input(1)}, b.raw_attrs())};
    },
    .samples = [] { return selection_samples(true); },
});

TensorList index_select_backward(const Backward& b) {
  const auto& [dim, size, frozen_row] = b.attrs<SelectAttrs>();
  const Tensor index = b.input(1);
  const Tensor grad = frozen_row < 0 ? b.grad() : where(index.unsqueeze(1) == frozen_row, 0, b.grad());
  return {index_select_grad_op({grad, index}, SelectAttrs{dim, size})};
}

}  // namespace

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  const int wrapped = wrap_dim("index_select", dim, x.rank());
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
