// The rules of the ops that make, move and pick elements.
#include <algorithm>

#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/index_ops.h"
#include "rules.h"

namespace kiln::exporter {
namespace {

// Views and copies

Tensor reshaped(const Site& s) {
  return node("Reshape", {s.in[0], new_shape(s.out.shape())}, s.out.shape(), {{"allowzero", 1}});
}

Tensor expanded(const Tensor& x, const Shape& shape) {
  return shape.empty() ? x : node("Expand", {x, shape_of(shape)}, shape);
}

Tensor permuted(const Site& s) {
  Shape order = s.attrs<Shape>();
  for (int64_t& dim : order) dim = wrap_dim("permute", dim, order.rank());
  return std::ranges::is_sorted(order) ? s.in[0] : node("Transpose", {s.in[0]}, s.out.shape(), {{"perm", order}});
}

Tensor slice_node(const Site& s, const Tensor& x, int dim, int64_t start, int64_t stop, int64_t step) {
  return node("Slice", {x, sizes({start}), sizes({stop}), axes({dim}), sizes({step})}, s.out.shape());
}

/// ONNX holds the bounds to the size as kiln does.
Tensor sliced(const Site& s) {
  const auto& [dim, size, first, length, step] = s.attrs<detail::SliceAttrs>();
  const auto [start, stop] = s.bounds.value_or(std::pair{first, first + length * step});
  return slice_node(s, s.in[0], dim, start, stop, step);
}

Tensor slice_put_back(const Site& s) {
  const auto& [dim, size, start, length, step] = s.attrs<detail::SliceAttrs>();
  Tensor whole = zeros(s.out.shape(), s.out.options());
  whole.slice(dim, start, start + length * step, step).copy_(s.in[0]);
  return whole;
}

Tensor piece_of(const Site& s) {
  const int dim = s.attrs<detail::CatAttrs>().dim;
  if (s.attrs<detail::CatAttrs>().stacks)
    return node("Gather", {s.in[0], number(s.view)}, s.out.shape(), {{"axis", dim}});
  int64_t start = 0;
  for (size_t i = 0; i < s.view; ++i) start += s.call.output(i).size(dim);
  return slice_node(s, s.in[0], dim, start, start + s.out.size(dim), 1);
}

Tensor diagonal_of(const Site& s) {
  const auto& [offset, rows, columns] = s.attrs<detail::DiagonalAttrs>();
  Shape order;
  for (int dim = 0; dim < s.in[0].rank(); ++dim) {
    if (dim != rows && dim != columns) order.push_back(dim);
  }
  order.push_back(rows);
  order.push_back(columns);
  const int64_t width = s.in[0].size(columns), first = offset >= 0 ? offset : -offset * width;
  const Tensor places = arange(s.out.size(-1), s.options(DType::i64)) * (width + 1) + first;
  return index_select(s.in[0].permute(order).flatten(-2), -1, places);
}

/// The file computes in f32, but still rounds where the model itself casts to 16 bits.
Tensor copied(const Site& s) {
  const Tensor& x = s.in[0];
  const DType dtype = s.out.dtype();
  if (dtype == DType::u8 && is_floating(x.dtype())) return x.to(DType::i64);  // which wraps
  const bool rounds = s.is_exact && dtype != x.dtype() && dtype != file_dtype(dtype);
  return rounds ? node("Cast", {x}, x.shape(), {{"to", dtype}}, dtype) : x;
}

Tensor joined(const Site& s) {
  const auto& attrs = s.attrs<detail::CatAttrs>();
  TensorList pieces = s.call.inputs();
  for (Tensor& piece : pieces) piece = attrs.stacks ? piece.unsqueeze(attrs.dim) : piece;
  return node("Concat", pieces, s.out.shape(), {{"axis", attrs.dim}});
}

Tensor flipped(const Site& s) {
  Tensor x = s.in[0];
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (s.attrs<detail::FlipAttrs>().reverses[dim]) x = slice_node(s, x, dim, -1, INT64_MIN, -1);
  }
  return x;
}

/// Adds the amounts that are positive, or cuts those that are negative.
Tensor pad_node(const Tensor& x, const detail::PadAttrs& attrs, bool cuts) {
  Shape shape = x.shape();
  std::vector<int64_t> amounts;
  for (const int64_t* side : {attrs.before, attrs.after}) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      amounts.push_back(cuts ? std::min<int64_t>(side[dim], 0) : std::max<int64_t>(side[dim], 0));
      shape[dim] += amounts.back();
    }
  }
  if (x.rank() == 0 || (cuts && shape == x.shape())) return x;
  constexpr const char* modes[] = {"constant", "reflect", "edge"};
  const Attributes mode = {{"mode", modes[cuts ? 0 : static_cast<int>(attrs.options.mode)]}};
  return node("Pad", {x, sizes(amounts), number(attrs.options.value, x.dtype())}, shape, mode);
}

Tensor padded(const Site& s) {
  const auto& attrs = s.attrs<detail::PadAttrs>();
  Tensor x = s.in[0];
  if (attrs.options.mode != PadMode::circular) return pad_node(pad_node(x, attrs, false), attrs, true);
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (attrs.before[dim] == 0 && attrs.after[dim] == 0) continue;
    x = index_select(x, dim, (arange(s.out.size(dim), s.options(DType::i64)) - attrs.before[dim]) % x.size(dim));
  }
  return x;
}

// New tensors

Tensor counted(const Site& s) {
  const auto& [start, step] = s.attrs<detail::ArangeAttrs>();
  const Tensor counts = node("Range", {number(0), number(s.out.numel()), number(1)}, s.out.shape());
  const bool is_whole = !is_floating(start.dtype()) && !is_floating(step.dtype());
  return counts.to(is_whole ? DType::i64 : DType::f64) * step + start;
}

Rule drawn_by(const char* type) {
  return [=](const Site& s) { return node(type, {zeros(s.out.shape(), s.out.options())}, s.out.shape()); };
}

Tensor drawn_integers(const Site& s) {
  const auto& attrs = s.attrs<detail::RandintAttrs>();
  return (noise(s, s.out.shape()) * static_cast<double>(attrs.range)).to(DType::i64) + attrs.low;
}

/// Shares of 2^40 are fine enough for f32, and leave room for their sums.
Tensor multinomial_scores(const Site& s) {
  const Tensor weights = s.in[0].to(DType::f64);
  if (s.attrs<detail::MultinomialAttrs>().distinct) return log(weights) - log(-log(noise(s, weights.shape())));
  return ceil(weights / amax(weights, -1, {.keepdim = true}) * 0x1p40);
}

Tensor multinomial_search(const Site& s) {
  const Tensor sums = s.in[0].to(DType::f64), points = noise(s, s.out.shape()) * sums.slice(-1, -1);
  return sum(sums.unsqueeze(-2) <= points.unsqueeze(-1), -1);
}

// By an index

Tensor selected(const Site& s) {
  const Tensor &x = s.in[0], &index = s.in[1];
  if (x.rank() == 0) return x;
  const Attributes axis = {{"axis", s.attrs<detail::SelectAttrs>().dim}};
  return node("Gather", {x, index.rank() == 0 ? index.view({1}) : index}, s.out.shape(), axis);
}

Tensor gathered(const Site& s) {
  return node("GatherElements", {s.in[0], s.in[1]}, s.out.shape(), {{"axis", s.attrs<detail::SelectAttrs>().dim}});
}

Rule scattered_with(const char* reduction) {
  return [=](const Site& s) {
    const Tensor base = s.in[2].defined() ? s.in[2] : zeros(s.out.shape(), s.out.options());
    const Attributes attributes = {{"axis", s.attrs<detail::SelectAttrs>().dim}, {"reduction", reduction}};
    return node("ScatterElements", {base, s.in[1], s.in[0]}, s.out.shape(), attributes);
  };
}

/// For "index" and "index_put_": input 0 as [outer, indexed, inner], and the indices as one.
std::pair<Tensor, Tensor> table_and_key(const Site& s) {
  const Shape& shape = s.in[0].shape();
  const int first = s.attrs<detail::KeyAttrs>().first_dim;
  int end = first;
  Tensor key;
  for (size_t i = 2; i < s.call.inputs().size(); ++i, ++end) {
    const Tensor entries = where(s.in[i] < 0, s.in[i] + shape[end], s.in[i]);
    key = key.defined() ? key * shape[end] + entries : entries;
  }
  const Shape around{shape.slice(0, first).numel(), shape.slice(first, end).numel(),
                     shape.slice(end, shape.rank()).numel()};
  return {s.in[0].reshape(around), key};
}

Tensor read_by_key(const Site& s) {
  const auto [table, key] = table_and_key(s);
  return index_select(table, 1, key);
}

Tensor written_by_key(const Site& s) {
  const auto [table, key] = table_and_key(s);
  return scatter(table, 1, key.unsqueeze(1).expand(s.in[1].shape()), s.in[1]).view(s.out.shape());
}

Tensor nonzero_places(const Site& s) {
  const Tensor truths = s.in[0].to(DType::boolean);
  const Shape shape{std::max(truths.rank(), 1), s.out.size(0)};
  const Tensor places = node("NonZero", {truths.rank() == 0 ? truths.view({1}) : truths}, shape, {}, DType::i64).t();
  return truths.rank() == 0 ? places.slice(1, 0, 0) : places;
}

}  // namespace

Rules moving_rules() {
  return {
      {"view", reshaped},
      {"expand", [](const Site& s) { return expanded(s.in[0], s.out.shape()); }},
      {"permute", permuted},
      {"slice", sliced},
      {"slice_grad", slice_put_back},
      {"split", piece_of},
      {"diagonal", diagonal_of},
      {"copy", copied},
      {"transfer", [](const Site& s) { return s.in[0]; }},
      {"cat", joined},
      {"flip", flipped},
      {"pad", padded},

      {"fill",
       [](const Site& s) {
         return expanded(number(s.attrs<detail::FillAttrs>().value, s.out.dtype()), s.out.shape());
       }},
      {"arange", counted},
      {"one_hot", [](const Site& s) { return s.in[0].unsqueeze(-1) == arange(s.out.size(-1), s.options(DType::i64)); }},
      {"rand", drawn_by("RandomUniformLike")},
      {"randn", drawn_by("RandomNormalLike")},
      {"randint", drawn_integers},
      {"randperm", [](const Site& s) { return argsort(noise(s, s.out.shape())); }},
      {"multinomial_scores", multinomial_scores},
      {"multinomial_search", multinomial_search},

      {"index_select", selected},
      {"embedding", selected},
      {"gather", gathered},
      {"scatter", scattered_with("none")},
      {"scatter_add", scattered_with("add")},
      {"sort_index", [](const Site& /*s*/) { return TensorList(); }},  // only index_add's own kernels need it
      {"index_add", by_reference},
      {"index", read_by_key},
      {"index_put_", written_by_key},
      {"whole nonzero", nonzero_places},
  };
}

}  // namespace kiln::exporter
