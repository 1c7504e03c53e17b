// Sums by an index, as in a graph network's `index_add(x, 0, targets, x[sources] * weights)` and in its gradient. A
// sum reads the rows where they lie, so that no tensor has a row for each edge.
#include <algorithm>

#include "kiln/detail/index_ops.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/ops.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_zeroed(const Rewriter& rewriter, int step, const Tensor& tensor) {
  const Link fill = link_at(rewriter, rewriter.last_writer(step, tensor), "fill");
  return fill && fill.kernel().may_fuse && covers_storage(fill->input(0)) &&
         fill->attrs<FillAttrs>().value.as<double>() == 0;
}

/// The `index_select` or `embedding` that made an input of `reader`, if what it read is still there at `last_step`.
Link selection_of(const Rewriter& rewriter, const Link& reader, size_t input, int last_step) {
  const Tensor& rows = reader->input(input);
  Link selection = maker_of(rewriter, reader.step, rows, "index_select");
  if (!selection) selection = maker_of(rewriter, reader.step, rows, "embedding");
  if (!selection || selection->output().rank() == 0 || !is_same_whole(selection->output(), rows)) return {};
  const auto is_intact = [&](const Tensor& read) { return rewriter.is_unchanged(read, selection.step, last_step); };
  return std::ranges::all_of(selection->inputs(), is_intact) ? selection : Link();
}

AroundDim rows_of(const Link& selection) {
  return around_dim(selection->output().shape(), selection->attrs<SelectAttrs>().dim);
}

/// The same, if it selects these rows.
Link selection_of(const Rewriter& rewriter, const Link& reader, size_t input, const AroundDim& rows, int last_step) {
  const Link selection = selection_of(rewriter, reader, input, last_step);
  return selection && rows_of(selection).outer == rows.outer && rows_of(selection).size == rows.size ? selection
                                                                                                     : Link();
}

/// How many neighbouring elements of a contiguous input go into each output of a sum; 0 if they are not neighbours.
int64_t run_summed_by(const Link& sum) {
  const Shape& shape = sum->input(0).shape();
  int64_t run = 1;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    if (has_dim(sum->attrs<ReduceAttrs>().reduced, dim)) {
      run *= shape[dim];
    } else if (shape[dim] != 1 && run > 1) {
      return 0;
    }
  }
  return run;
}

/// The tensor before it was expanded, as the gradient of a sum is.
Tensor unexpanded(const Tensor& x) {
  Layout layout = impl_of(x);
  for (int dim = 0; dim < x.rank(); ++dim) layout.shape[dim] = layout.strides[dim] == 0 ? 1 : layout.shape[dim];
  return make_tensor(layout, impl_of(x).storage);
}

/// Whether input `values` of a product is like its output, and the other is a factor [entries, heads] for `rows`.
bool scales_rows(const Link& product, size_t values, const AroundDim& rows) {
  if (!product->has_input(0) || !product->has_input(1)) return false;
  const Tensor scaled = product->input(values), factor = unexpanded(product->input(1 - values));
  const Shape& shape = product->output().shape();
  if (scaled.shape() != shape || !is_whole(scaled) || !is_floating(scaled.dtype())) return false;
  Shape sizes = factor.shape();
  while (sizes.rank() < shape.rank()) sizes.insert(0, 1);
  int first = 0, end = shape.rank();
  while (first < end && sizes[first] == 1) ++first;
  while (end > first && sizes[end - 1] == 1) --end;
  return sizes.slice(first, end) == shape.slice(first, end) && shape.slice(0, first).numel() == rows.outer &&
         factor.numel() % rows.size == 0 && (factor.is_contiguous() || factor.numel() == rows.size);
}

/// Follows a sum's first input back, through calls that serve only that sum.
struct TermsOfSum {
  const Rewriter& rewriter;
  Link reader;
  size_t input = 0;
  std::vector<int> steps = {reader.step};
  DType dtype = reader->output().dtype();  // the widest on the way

  const Tensor& values() const { return reader->input(input); }
  Link maker(std::string_view op) const { return private_whole_source_of(rewriter, reader, input, op); }

  void follow(const Link& link, size_t its_input) {
    reader = link;
    input = its_input;
    steps.push_back(link.step);
    dtype = promote_types(dtype, values().dtype());
  }

  void follow_cast() {
    const Link cast = plain_link_at(rewriter, maker("copy").step, "copy");
    if (cast && is_floating(cast->input(0).dtype())) follow(cast, 0);
  }
};

}  // namespace

void read_index_unrepeated(Rewriter& rewriter, const Link& user) {
  const Link copy = plain_copy_behind(rewriter, {user.step, user->input(1)});
  if (!copy || !rewriter.is_unchanged(copy->input(0), copy.step - 1, user.step + 1)) return;
  const std::optional<Tensor> index = same_elements(user->input(1), copy->output(), copy->input(0));
  if (!index || unexpanded(*index).numel() == index->numel() || user->input(0).dtype() != user->output().dtype())
    return;
  rewriter.replace({user.step}, user->outputs(), [&]() -> TensorList {
    const int dim = user->attrs<SelectAttrs>().dim;
    if (user->op().name() == "gather") return {gather(user->input(0), dim, *index)};
    return {scatter_add(user->has_input(2) ? user->input(2) : zeros_like(user->output()), dim, *index, user->input(0))};
  });
}

void choose_base_of_index_add(Rewriter& rewriter, const Link& sum) {
  const Tensor out = sum->output(), given = sum.optional_input(IndexAddInput::base);
  if (given.defined() && !is_zeroed(rewriter, sum.step, given)) return;
  TensorList inputs = sum->inputs();
  const auto start_from = [&](const Tensor& base, const std::vector<int>& steps, const Tensor& result) {
    inputs.resize(IndexAddInput::base);
    inputs.push_back(base.defined() ? base.view(out.shape()) : base);
    return rewriter.replace(steps, {result},
                            [&] { return TensorList{sum->op()(inputs, sum.attrs()).view(result.shape())}; });
  };
  const Link add = plain_link_at(rewriter, rewriter.only_reader(sum.step, out).value_or(-1), "add");
  for (size_t i = 0; add && i < 2; ++i) {
    const Tensor other = add->input(1 - i), total = add->output();
    if (!is_same_whole(add->input(i), out) || other.dtype() != out.dtype() || total.dtype() != out.dtype()) continue;
    if (shares_storage(other, out) || shares_storage(other, total) || uses_storage(*sum.call, total)) continue;
    if (start_from(other, {sum.step, add.step}, total)) return;
  }
  if (given.defined()) start_from({}, {sum.step}, out);
}

void fold_terms_into_index_add(Rewriter& rewriter, const Link& sum) {
  const Tensor out = sum->output(), index = sum->input(IndexAddInput::index);
  const IndexAddAttrs attrs = sum->attrs<IndexAddAttrs>();
  const Tensor source = sum->input(IndexAddInput::source), base = sum.optional_input(IndexAddInput::base);
  if (index.rank() != 1 || source.numel() == 0 || !is_floating(out.dtype())) return;
  const AroundDim rows = around_dim(source.shape(), attrs.dim);

  TermsOfSum terms{rewriter, sum};
  terms.follow_cast();
  Tensor factor;
  if (const Link product = terms.maker("mul")) {
    const bool takes_second = !scales_rows(product, 0, rows) ||
                              (scales_rows(product, 1, rows) && selection_of(rewriter, product, 1, rows, sum.step));
    const size_t values = takes_second ? 1 : 0;
    if (!scales_rows(product, values, rows)) return;
    factor = unexpanded(product->input(1 - values));
    terms.follow(product, values);
    terms.follow_cast();
  }
  // The selection stays, for `drop_dead_calls` or for its other readers. A table of another dtype is cast as a whole.
  const Link selection = selection_of(rewriter, terms.reader, terms.input, rows, sum.step);
  const Tensor table = selection ? selection->input(0) : terms.values();
  if ((!selection && !factor.defined()) || table.numel() / (rows.outer * rows.inner) >= UINT32_MAX) return;
  if (table.dtype() != terms.dtype && (!selection || table.numel() > source.numel())) return;

  rewriter.replace(terms.steps, {out}, [&]() -> TensorList {
    const auto as_rows = [&](const Tensor& x) { return x.view({rows.outer, -1, rows.inner}).to(terms.dtype); };
    const Tensor sums = find_op("fused_index_add")(
        {as_rows(table), index, sum->input(IndexAddInput::sorted), base.defined() ? as_rows(base) : base,
         factor.defined() ? factor.reshape({rows.size, -1}).to(terms.dtype) : factor,
         selection ? selection->input(1).view({rows.size}) : Tensor()},
        IndexAddAttrs{1, 1, attrs.size});
    return {sums.to(out.dtype()).view(out.shape())};
  });
}

void fold_selections_into_sum(Rewriter& rewriter, const Link& sum) {
  constexpr int64_t longest_dot = 4096;  // a longer one needs more than the warp that it would get
  const Tensor out = sum->output();
  TermsOfSum terms{rewriter, sum};
  terms.follow_cast();
  const Link product = plain_link_at(rewriter, terms.maker("mul").step, "mul");
  const int64_t size = run_summed_by(sum);
  if (!product || size == 0 || size > longest_dot || out.numel() == 0 || !is_floating(out.dtype())) return;
  terms.follow(product, 0);
  terms.follow(product, 1);

  Link first = selection_of(rewriter, product, 0, sum.step);
  if (!first) first = selection_of(rewriter, product, 1, sum.step);
  const AroundDim rows = first ? rows_of(first) : AroundDim{};
  if (rows.outer != 1 || rows.inner % size != 0) return;
  TensorList inputs;
  for (size_t i = 0; i < 2; ++i) {
    const Link selection = selection_of(rewriter, product, i, rows, sum.step);
    const Tensor table = selection ? selection->input(0) : product->input(i);
    if (table.dtype() != terms.dtype && (!selection || table.numel() > product->output().numel())) return;
    inputs.insert(inputs.end(), {table, selection ? selection->input(1) : Tensor()});
  }
  rewriter.replace(terms.steps, {out}, [&]() -> TensorList {
    for (const size_t i : {0, 2}) inputs[i] = inputs[i].view({-1, rows.inner / size, size}).to(terms.dtype);
    return {find_op("selected_dots")(inputs).to(out.dtype()).view(out.shape())};
  });
}

}  // namespace kiln::detail
