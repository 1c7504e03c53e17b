// Sums by a sorted index: index_add itself, and the gradients of the ops that select rows.
#include "index/index_add.h"

#include "kiln/kernel.h"

namespace kiln {
namespace detail {
namespace {

void infer_index_add(Call& call) {
  using Input = IndexAddInput;
  const Tensor &source = call.input(Input::source), &index = call.input(Input::index);
  const auto [dim, first, size] = call.attrs<IndexAddAttrs>();
  const int end = first + index.rank();
  require_index_dtype(index);
  require(first >= 0 && first <= dim && dim < end && end <= source.rank(), "the index ", index.shape(),
          " does not fit the source ", source.shape());
  if (call.has_input(Input::from)) require_index_dtype(call.input(Input::from));
  const Shape entries =
      call.has_input(Input::from) ? call.input(Input::from).shape() : source.shape().slice(first, end);
  require(entries == index.shape(), "the index is ", index.shape(), " but the source has ", entries, " entries");
  require(source.size(dim) < UINT32_MAX, "the source ", source.shape(), " has too many rows");

  Shape shape = source.shape();
  shape[dim] = size;
  require(size > 0 || source.numel() == 0, "the index ", index.shape(), " points into ", shape, ", which is empty");
  const Tensor& sorted = call.input(Input::sorted);
  require(sorted.dtype() == DType::i64 && sorted.numel() == SortedIndex(index.shape(), dim - first, size).length(),
          "the sorted index ", sorted.shape(), " is not that of the index ", index.shape());
  for (const size_t i : {Input::base, Input::factor}) {
    if (!call.has_input(i)) continue;
    const Tensor& input = call.input(i);
    require(input.dtype() == source.dtype(), "the input is ", input.dtype(), " but the source is ", source.dtype());
    const bool fits = i == Input::base ? input.shape() == shape
                                       : input.rank() == 2 && input.size(0) == index.numel() && input.size(1) > 0 &&
                                             shape.slice(end, shape.rank()).numel() % input.size(1) == 0;
    require(fits, "the input ", input.shape(), " does not fit the source ", source.shape(), " along dimension ", dim);
  }
  call.add_output(shape, source.dtype());
}

Tensor sort_entries(const Tensor& index, const IndexAddAttrs& attrs) {
  static const Op& sort_index = find_op("sort_index");
  return sort_index({index}, SelectAttrs{attrs.dim - attrs.first, attrs.size});
}

/// The index, repeated along the dimensions of `shape` that share it.
Tensor spread_index(const Tensor& index, const Shape& shape, int first) {
  Shape sizes = index.shape();
  while (first + sizes.rank() < shape.rank()) sizes.push_back(1);
  return index.reshape(sizes).expand(shape);
}

TensorList index_add_backward(const Backward& b) {
  const auto [dim, first, size] = b.attrs<IndexAddAttrs>();
  TensorList grads(b.needs(IndexAddInput::base) ? IndexAddInput::base + 1 : 1);
  if (b.needs(IndexAddInput::base)) grads.back() = b.grad();
  if (!b.needs(IndexAddInput::source)) return grads;
  const Tensor index = b.input(IndexAddInput::index);
  grads[0] = index.rank() == 1 ? index_select(b.grad(), dim, index)
                               : gather(b.grad(), dim, spread_index(index, b.input_shape(0), first));
  return grads;
}

/// Rows of single elements and of packs, crowded ones, few entries for many rows, and an index with several lines.
std::vector<Sample> index_add_samples(bool is_fused) {
  std::vector<Sample> all;
  const auto add = [&](Shape shape, const IndexAddAttrs& attrs, int rank, bool has_base, int64_t heads) {
    const TensorOptions f64{DType::f64};
    const Tensor index = randint(0, attrs.size, shape.slice(attrs.first, attrs.first + rank), {DType::i32});
    TensorList inputs = {randn(shape, f64), index, sort_entries(index, attrs), {}};
    if (is_fused) inputs.push_back(heads > 0 ? randn({index.numel(), heads}, f64) : Tensor());
    if (is_fused) inputs.push_back(rank == 1 ? randint(0, index.numel(), index.shape()) : Tensor());
    shape[attrs.dim] = attrs.size;
    if (has_base) inputs[IndexAddInput::base] = randn(shape, f64);
    all.push_back({inputs, attrs});
  };
  add({5, 16}, {0, 0, 4}, 1, true, 2);
  add({2, 3}, {1, 1, 300}, 1, false, 1);
  add({2, 190, 3}, {1, 1, 2}, 1, true, 3);
  add({2, 3, 2, 2}, {1, 0, 2}, 3, false, 0);
  return all;
}

TensorList composed_index_add(const TensorList& inputs, const Attrs& attrs) {
  using Input = IndexAddInput;
  const auto [dim, first, size] = attrs.as<IndexAddAttrs>();
  const auto has = [&](size_t i) { return i < inputs.size() && inputs[i].defined(); };
  Tensor terms = has(Input::from) ? index_select(inputs[0], dim, inputs[Input::from]) : inputs[0];
  if (has(Input::factor)) {
    const Tensor& factor = inputs[Input::factor];
    const Shape heads{terms.shape().slice(0, first).numel(), factor.size(0), factor.size(1), -1};
    terms = (terms.reshape(heads) * factor.unsqueeze(2)).reshape(terms.shape());
  }
  const Tensor index = spread_index(inputs[Input::index], terms.shape(), first);
  return {find_op("scatter_add")({terms, index, inputs[Input::base]}, SelectAttrs{dim, size})};
}

const Op& index_add_op = define_op({
    .name = "index_add",
    .infer =
        [](Call& call) {
          require(call.inputs().size() <= IndexAddInput::factor, "takes no factor");
          infer_index_add(call);
        },
    .kernels = {{.name = "rows", .run = add_sorted_rows_on_cpu}},
    .keeps = {keep_input(IndexAddInput::index, IndexAddInput::source)},
    .backward = index_add_backward,
    .samples = [] { return index_add_samples(false); },
    .reference = composed_index_add,
});

// Only `compile` calls it, after the tape has done its work, so it needs no backward rule.
const Op& fused_index_add_op = define_op({
    .name = "fused_index_add",
    .infer = infer_index_add,
    .kernels = {{.name = "rows", .run = add_sorted_rows_on_cpu}},
    .samples = [] { return index_add_samples(true); },
    .reference = composed_index_add,
});

}  // namespace

Tensor sort_and_add(const Tensor& source, const Tensor& index, const Tensor& base, const IndexAddAttrs& attrs) {
  const Tensor entries = index.contiguous();
  return index_add_op({source, entries, sort_entries(entries, attrs), base}, attrs);
}

}  // namespace detail

Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
                 const IndexAddOptions& options) {
  const int along = wrap_dim("index_add", dim, x.rank());
  require_in("index_add", index.rank() <= 1, "index must have rank 0 or 1 but is ", index.shape());
  require_in("index_add", index.dtype() == DType::i64 || index.dtype() == DType::i32,
             "index must be i64 or i32 but is ", index.dtype());
  require_in("index_add", source.rank() == x.rank(), "the source ", source.shape(),
             " must have as many dimensions as the input ", x.shape());
  if (x.rank() == 0) return index_add(x.view({1}), 0, index, source.view({1}), options).view({});
  const Tensor terms = options.alpha.as<double>() == 1 ? source : source * full({}, options.alpha, source.options());
  return detail::sort_and_add(terms, index.rank() == 0 ? index.view({1}) : index, x, {along, along, x.size(along)});
}

}  // namespace kiln
