// Writing by an index: scatter and index_put. Of the entries that name one place, the last counts.
#include <cstring>

#include "index/gather.h"
#include "kiln/detail/expands_to.h"
#include "kiln/kernel.h"

namespace kiln {
namespace detail {
namespace {

template <class Bits>
void write_in_order(const ElementwiseLoop& loop, const IndexReader index, int64_t stride) {
  const int64_t length = loop.sizes[0], index_step = loop.in[0].strides[0];
  const int64_t line_step = loop.in[1].strides[0], source_step = loop.in[2].strides[0];
  for (int64_t run = 0; run * length < loop.count; ++run) {
    const int64_t start = start_of_run(loop, loop.in[0], run);
    auto* lines = static_cast<Bits*>(loop.in[1].data) + start_of_run(loop, loop.in[1], run);
    const auto* source = static_cast<const Bits*>(loop.in[2].data) + start_of_run(loop, loop.in[2], run);
    if (index_step == 0 && line_step == 1 && source_step == 1) {
      std::memcpy(lines + index.checked(run * length, start) * stride, source, length * sizeof(Bits));
      continue;
    }
    for (int64_t i = 0; i < length; ++i) {
      const int64_t entry = index.checked(run * length + i, start + i * index_step);
      std::memcpy(lines + i * line_step + entry * stride, source + i * source_step, sizeof(Bits));
    }
  }
}

void scatter_in_order(const Call& call) {
  const Tensor &out = call.output(), &index = call.input(1);
  start_from_input(call);
  if (index.numel() == 0) return;
  const auto& attrs = call.attrs<SelectAttrs>();
  with_bits(out.dtype(), [&]<class Bits>() {
    write_in_order<Bits>(scatter_loop(call, index.shape()), IndexReader(call, 1, attrs.size), out.stride(attrs.dim));
  });
}

Tensor call_scatter(const Tensor& source, const Tensor& index, const Tensor& x, const SelectAttrs& attrs);

/// For each entry of the index, whether no later one names its place. It broadcasts to the index's shape.
Tensor is_last_entry(const Tensor& index, const SelectAttrs& attrs) {
  Shape shape = distinct_shape(index, attrs.dim), along = Shape::filled(index.rank(), 1);
  along[attrs.dim] = shape[attrs.dim];
  const Tensor entries = restrided(index, shape, index.strides());
  const DType dtype = shape[attrs.dim] <= INT32_MAX ? DType::i32 : DType::i64;
  const Tensor numbers = arange(shape[attrs.dim], {dtype, index.device()}).view(along).expand(shape);
  shape[attrs.dim] = attrs.size;
  const Tensor writers = call_scatter(numbers, entries, zeros({}, numbers.options()).expand(shape), attrs);
  return gather(writers, attrs.dim, entries) == numbers;
}

TensorList scatter_backward(const Backward& b) {
  const auto& attrs = b.attrs<SelectAttrs>();
  const Tensor index = b.input(1), grad = b.grad();
  return {b.needs(0) ? where(is_last_entry(index, attrs), gather(grad, attrs.dim, index), 0) : Tensor(),
          {},
          b.needs(2) ? call_scatter(zeros({}, grad.options()).expand(index.shape()), index, grad, attrs) : Tensor()};
}

const Op& scatter_op = define_op({
    .name = "scatter",
    .infer = [](Call& call) { call.add_output(check_scatter(call), call.input(2).dtype()); },
    .kernels = {{.name = "in_order", .strided = true, .run = scatter_in_order, .may_fuse = true}},
    .keeps = {keep_input(1)},
    .backward = scatter_backward,
    .samples = scatter_samples,
});

Tensor call_scatter(const Tensor& source, const Tensor& index, const Tensor& x, const SelectAttrs& attrs) {
  return scatter_op({source, index, x}, attrs);
}

}  // namespace
}  // namespace detail

Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Operand& src) {
  const Tensor source = src.is_tensor() ? src.tensor() : full({}, src.number(), x.options()).expand(index.shape());
  return detail::scatter_within("scatter", detail::call_scatter, x, dim, index, source);
}

Tensor index_put(const Tensor& x, const TensorList& indices, const Tensor& values, bool accumulate) {
  const auto dims_of = [](const Tensor& entries) { return entries.dtype() == DType::boolean ? entries.rank() : 1; };
  int covered = 0;
  for (const Tensor& entries : indices) covered += dims_of(entries);
  require_in("index_put", !indices.empty(), "needs at least one index");
  require_in("index_put", covered <= x.rank(), "too many indices for a tensor of shape ", x.shape(), ": ", covered);
  require_in("index_put", values.dtype() == x.dtype(), "the input is ", x.dtype(), " but the values are ",
             values.dtype());

  // The indexed dimensions become one, of rows. Each index looks its part of a row's number up, which checks its range.
  const Shape leading = x.shape().slice(0, covered), row = x.shape().slice(covered, x.rank());
  Tensor rows;
  int dim = 0;
  for (const Tensor& entries : indices) {
    const Shape sizes = leading.slice(dim, dim + dims_of(entries));
    const Tensor part = index(arange(sizes.numel(), {.device = x.device()}).view(sizes), {entries});
    rows = rows.defined() ? rows * sizes.numel() + part : part;
    dim += sizes.rank();
  }
  Shape shape = rows.shape();
  for (const int64_t size : row) shape.push_back(size);
  Tensor source = values;
  while (source.rank() > shape.rank() && source.size(0) == 1) source = source.squeeze(0);
  require_in("index_put", detail::expands_to(source.shape(), shape), "the values ", values.shape(),
             " do not broadcast to the indexed shape ", shape);
  source = source.expand(shape).reshape({rows.numel(), row.numel()});
  const Tensor table = x.reshape({leading.numel(), row.numel()});
  return (accumulate ? index_add(table, 0, rows.flatten(), source)
                     : scatter(table, 0, rows.reshape({rows.numel(), 1}).expand(source.shape()), source))
      .view(x.shape());
}

}  // namespace kiln
