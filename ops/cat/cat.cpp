// cat and split, each of which is the other's gradient. stack and unbind are the same ops, for pieces that lack the
// dimension.
#include <algorithm>

#include "copy/elements.h"
#include "copy/image_layout.h"
#include "kiln/detail/cat_pieces.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::CatAttrs;

/// Channels-last if one piece is and none objects, else contiguous.
Strides joined_strides(const Shape& shape, const TensorList& pieces) {
  const auto allows = [](const Tensor& piece) { return detail::has_channels_innermost(piece); };
  const auto asks = [](const Tensor& piece) { return !piece.is_contiguous(); };
  return shape.rank() == 4 && std::ranges::all_of(pieces, allows) && std::ranges::any_of(pieces, asks)
             ? detail::channels_last_strides(shape)
             : contiguous_strides(shape);
}

void infer_cat(Call& call) {
  const auto& [dim, stacks, strides] = call.attrs<CatAttrs>();
  const Tensor& first = call.input(0);
  int64_t entries = 0;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    const Tensor& piece = call.input(i);
    Shape wanted = first.shape();
    if (!stacks && piece.rank() == first.rank()) wanted[dim] = piece.shape()[dim];
    require(piece.shape() == wanted, "tensor ", i, " is ", piece.shape(), " but tensor 0 is ", first.shape(),
            ", and only dimension ", dim, " may differ");
    require(piece.dtype() == first.dtype(), "needs one dtype but got ", first.dtype(), " and ", piece.dtype());
    entries += stacks ? 1 : wanted[dim];
  }
  Shape shape = first.shape();
  if (stacks) shape.insert(dim, 0);
  shape[dim] = entries;
  detail::check_shape(shape);
  call.add_output(shape, first.dtype(), strides.empty() ? joined_strides(shape, call.inputs()) : strides);
}

void copy_pieces(const Call& call) {
  detail::for_each_piece(call,
                         [&](const Tensor& part, const Tensor& piece) { detail::copy_elements(call, part, piece); });
}

TensorList cat_backward(const Backward& b) {
  const auto& attrs = b.attrs<CatAttrs>();
  if (attrs.stacks) return unbind(b.grad(), attrs.dim);
  std::vector<int64_t> sizes;
  for (size_t i = 0; b.has_input(i); ++i) sizes.push_back(b.input_shape(i)[attrs.dim]);
  return split_with_sizes(b.grad(), sizes, attrs.dim);
}

std::vector<Sample> cat_samples() {
  const auto sample = [](const std::vector<Shape>& shapes, const CatAttrs& attrs) {
    TensorList pieces;
    for (const Shape& shape : shapes) pieces.push_back(randn(shape, {DType::f64}));
    return Sample{pieces, attrs};
  };
  return {sample({{3, 8}, {3, 0}, {3, 16}}, {1}), sample({{1, 5}, {2, 5}}, {0}),
          sample({{2, 3}, {2, 3}}, {0, true, Strides{3, 6, 1}}), sample(std::vector<Shape>(9), {0, true})};
}

const Op& cat_op = define_op({
    .name = "cat",
    .infer = infer_cat,
    .kernels = {{.name = "pieces", .strided = true, .run = copy_pieces, .may_fuse = true}},
    .backward = cat_backward,
    .samples = cat_samples,
});

/// Attributes cannot hold a list of any length, so each piece's size is an input: an empty tensor [size, 0].
Tensor size_marker(int64_t size, Device device) { return empty({size, 0}, {DType::u8, device}); }

/// Its attributes are those of the cat that undoes it.
void infer_split(Call& call) {
  const auto& attrs = call.attrs<CatAttrs>();
  const Tensor& x = call.input(0);
  const int64_t entries = x.size(attrs.dim), stride = x.stride(attrs.dim);
  Shape shape = x.shape();
  Strides strides = x.strides();
  int64_t start = 0;
  if (attrs.stacks) {
    shape.erase(attrs.dim);
    strides.erase(attrs.dim);
    for (; start < entries; ++start) call.add_view(shape, strides, start * stride);
  }
  for (size_t i = 1; i < call.inputs().size(); ++i) {
    shape[attrs.dim] = call.input(i).size(0);
    call.add_view(shape, strides, start * stride);
    start += shape[attrs.dim];
  }
  require(start == entries && !call.outputs().empty(), "the pieces do not make up dimension ", attrs.dim, " of ",
          x.shape());
}

TensorList split_backward(const Backward& b) {
  const auto& attrs = b.attrs<CatAttrs>();
  Shape shape = b.input_shape(0);
  const auto entries = static_cast<size_t>(shape[attrs.dim]);
  if (attrs.stacks) shape.erase(attrs.dim);
  TensorList grads;
  Tensor zero;  // one element serves every piece that went unused
  for (size_t i = 0; attrs.stacks ? i < entries : b.has_input(i + 1); ++i) {
    if (!attrs.stacks) shape[attrs.dim] = b.input_shape(i + 1)[0];
    if (!b.has_grad(i) && !zero.defined()) zero = zeros({}, {b.input_dtype(0), b.input_device(0)});
    grads.push_back(b.has_grad(i) ? b.grad(i) : zero.expand(shape));
  }
  return {cat_op(std::move(grads), attrs)};
}

const Op& split_op = define_op({
    .name = "split",
    .infer = infer_split,
    .backward = split_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 5}, {DType::f64}), size_marker(4, {}), size_marker(0, {}), size_marker(1, {})}, CatAttrs{1}},
              {{randn({2, 3, 4}, {DType::f64})}, CatAttrs{1, true}}};
    },
    .is_plain_view = true,
});

/// Splits input 0. The joined gradient gets its layout, so that the views which made it are undone with no copy.
TensorList split_input(TensorList inputs, int dim, bool unbinds) {
  const CatAttrs attrs{dim, unbinds, strides_like(inputs[0].shape(), inputs[0])};
  return split_op.call(std::move(inputs), attrs);
}

int dim_to_split(std::string_view function, const Tensor& x, int64_t dim) {
  require_in(function, x.rank() > 0, "a tensor of rank 0 cannot be taken apart");
  return wrap_dim(function, dim, x.rank());
}

TensorList in_common_dtype(std::string_view function, TensorList tensors) {
  require_in(function, !tensors.empty(), "needs at least one tensor");
  DType dtype = DType::boolean;
  for (size_t i = 0; i < tensors.size(); ++i) {
    require_in(function, tensors[i].defined(), "tensor ", i, " is undefined");
    dtype = promote_types(dtype, tensors[i].dtype());
  }
  for (Tensor& tensor : tensors) tensor = tensor.to(dtype);
  return tensors;
}

}  // namespace

Tensor cat(const TensorList& tensors, int64_t dim) {
  TensorList pieces = in_common_dtype("cat", tensors);
  // As in PyTorch, a tensor of shape [0] fits any others, so that a list that grows can start as one.
  const auto is_blank = [](const Tensor& piece) { return piece.shape() == Shape{0}; };
  const auto model = std::ranges::find_if_not(pieces, is_blank);
  if (model == pieces.end()) return cat_op(std::move(pieces), CatAttrs{0});
  require_in("cat", model->rank() > 0, "tensors of rank 0 have no dimension to join along: use stack");
  const int place = wrap_dim("cat", dim, model->rank());
  Shape blank = model->shape();
  blank[place] = 0;
  for (Tensor& piece : pieces) {
    if (is_blank(piece)) piece = piece.view(blank);
  }
  return cat_op(std::move(pieces), CatAttrs{place});
}

Tensor stack(const TensorList& tensors, int64_t dim) {
  TensorList pieces = in_common_dtype("stack", tensors);
  for (const Tensor& piece : pieces) {
    require_in("stack", piece.shape() == pieces[0].shape(), "needs tensors of one shape but got ", pieces[0].shape(),
               " and ", piece.shape());
  }
  const CatAttrs attrs{wrap_dim("stack", dim, pieces[0].rank() + 1), true};
  return cat_op(std::move(pieces), attrs);
}

TensorList split(const Tensor& x, int64_t size, int64_t dim) {
  const int64_t entries = x.shape()[dim_to_split("split", x, dim)];
  require_in("split", size > 0 || (size == 0 && entries == 0), "size must be positive but is ", size);
  std::vector<int64_t> sizes(entries == 0 ? 0 : (entries - 1) / size, size);
  sizes.push_back(entries - size * std::ssize(sizes));
  return split_with_sizes(x, sizes, dim);
}

TensorList split_with_sizes(const Tensor& x, const std::vector<int64_t>& sizes, int64_t dim) {
  const int place = dim_to_split("split_with_sizes", x, dim);
  const int64_t entries = x.shape()[place];
  TensorList inputs{x};
  int64_t total = 0;
  for (const int64_t size : sizes) {
    require_in("split_with_sizes", size >= 0 && size <= entries, "size ", size, " does not fit dimension ", dim, " of ",
               x.shape());
    inputs.push_back(size_marker(size, x.device()));
    total += size;
  }
  require_in("split_with_sizes", total == entries, "the sizes add up to ", total, " but dimension ", dim, " of ",
             x.shape(), " has ", entries, " entries");
  return sizes.empty() ? TensorList() : split_input(std::move(inputs), place, false);
}

TensorList unbind(const Tensor& x, int64_t dim) {
  const int place = dim_to_split("unbind", x, dim);
  return x.shape()[place] == 0 ? TensorList() : split_input({x}, place, true);
}

}  // namespace kiln
