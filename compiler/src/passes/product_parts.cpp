#include "product_parts.h"

#include <algorithm>

#include "../memory_plan.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/ops/arrange.h"
#include "kiln/ops/matmul.h"
#include "kiln/ops/reduce.h"

namespace kiln::detail {
namespace {

/// The pieces as one view, if each begins where the one before would go on.
Tensor side_by_side(const Pieces& pieces) {
  const TensorImpl& first = impl_of(pieces.matrices.front());
  Layout whole = first;
  whole.shape[pieces.dim] = 0;
  for (const Tensor& matrix : pieces.matrices) {
    const TensorImpl& piece = impl_of(matrix);
    if (piece.storage != first.storage || piece.strides != first.strides) return {};
    if (piece.offset != first.offset + whole.shape[pieces.dim] * first.strides[pieces.dim]) return {};
    whole.shape[pieces.dim] += piece.shape[pieces.dim];
  }
  return make_tensor(whole, first.storage);
}

/// Whether each such piece is one run of the result's memory, and not a part of each of its lines.
bool joins_as_runs(const Tensor& matrix, int dim) {
  return dim == (is_transposed(matrix) ? 1 : 0) || matrix.size(1 - dim) == 1;
}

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

std::optional<Product> product_at(const Rewriter& rewriter, int step) {
  Product product{{step}, {}, {}, {}, {}};
  if (const Link link = link_at(rewriter, step, "matmul"); link && link->output().rank() == 2) {
    product.left = link->input(slot::Matmul::a);
    product.right = link->input(slot::Matmul::b);
  } else if (const Link layer = link_at(rewriter, step, "linear")) {
    const Tensor& x = layer->input(slot::Layer::x);
    if (x.numel() == 0 || (x.rank() != 2 && !x.is_contiguous())) return {};
    product.left = x.rank() == 2 ? x : x.view({-1, x.size(-1)});
    product.right = layer->input(slot::Layer::weight).transpose(0, 1);
    product.bias = layer.optional_input(slot::Layer::bias);
  } else if (const Link total = link_at(rewriter, step, "sum")) {
    if (total->input(0).rank() != 2 || total->attrs<ReduceAttrs>().reduced != 1U << 0) return {};
    product.right = total->input(0);
  } else {
    return {};
  }
  const Tensor& output = rewriter.call(step)->output();
  if (output.numel() == 0 || product.right.numel() == 0 || !output.is_contiguous()) return {};
  if (!is_floating(output.dtype()) || output.dtype() != product.right.dtype()) return {};
  if (!covers_storage(output) || !rewriter.is_new_at(step, output)) return {};
  product.result = output.view({-1, product.right.size(1)});
  return product;
}

Product with_cast(const Rewriter& rewriter, Product product) {
  const Link cast = link_at(rewriter, rewriter.only_reader(product.steps[0], product.result).value_or(-1), "copy");
  if (!cast || size_of(product.result.dtype()) != 2) return product;
  const Tensor &from = cast->input(0), &to = cast->output();
  if (to.dtype() != DType::f32 || to.device() != from.device() || !rewriter.is_new_at(cast.step, to)) return product;
  if (!covers_storage(from) || !covers_storage(to)) return product;
  if (from.shape() != to.shape() || from.strides() != to.strides()) return product;
  product.steps.push_back(cast.step);
  product.result = storage_as(to, product.result.shape());
  return product;
}

Tensor multiply(const Tensor& left, const Tensor& right, const Tensor& bias) {
  if (!left.defined()) return sum(right, 0).unsqueeze(0);
  return bias.defined() ? linear(left, right.transpose(0, 1), bias) : matmul(left, right);
}

Tensor storage_as(const Tensor& tensor, const Shape& shape) {
  return make_tensor({shape, contiguous_strides(shape), 0, tensor.dtype(), tensor.device()}, impl_of(tensor).storage);
}

bool is_transposed(const Tensor& matrix) { return matrix.size(1) > 1 && matrix.stride(1) != 1; }

double bytes_per_launch(Device device) { return device.is_cuda() ? 6e6 : 3e4; }

Tensor Pieces::join() const {
  if (Tensor view = side_by_side(*this); view.defined()) return view;
  if (!is_transposed(matrices.front())) return cat(matrices, dim);
  TensorList by_rows;
  by_rows.reserve(matrices.size());
  for (const Tensor& matrix : matrices) by_rows.push_back(matrix.transpose(0, 1));
  return cat(by_rows, 1 - dim).transpose(0, 1);
}

bool can_join(const Tensor& first, const Tensor& matrix, int dim) {
  if (first.dtype() != matrix.dtype() || first.device() != matrix.device()) return false;
  if (first.size(1 - dim) != matrix.size(1 - dim) || is_transposed(first) != is_transposed(matrix)) return false;
  return joins_as_runs(matrix, dim) || matrix.size(dim) * size_of(matrix.dtype()) % 16 == 0;
}

Joins::Joins(const Rewriter& rewriter) : rewriter_(rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (const Link join = link_at(rewriter, step, "cat")) add(join->inputs());
  }
}

Joins::Key Joins::key_of(const TensorList& pieces) {
  Key key;
  for (const Tensor& piece : pieces) key.emplace_back(&storage_of(piece), impl_of(piece).offset);
  return key;
}

void Joins::add(const TensorList& pieces) {
  known_.insert(key_of(pieces));
  for (const Tensor& piece : pieces) joined_.insert(&storage_of(piece));
}

// A run can be given its memory inside the result, whatever makes it: see `lay_pieces_in_place`. Parts of lines are
// written there only by generated code and by attention.
bool Joins::is_made_in_place(const Tensor& piece, bool is_run, int step) const {
  if (!covers_storage(piece) || rewriter_.is_visible(piece) || joined_.contains(&storage_of(piece))) return false;
  const int writer = rewriter_.last_writer(step, piece);
  const Call* const maker = rewriter_.call(writer);
  if (maker == nullptr) return false;
  const std::string& op = maker->op().name();
  if (op == "copy" && rewriter_.last_writer(writer, maker->input(0)) < 0) return false;  // a weight's kept 16-bit copy
  if (is_run) return piece.nbytes() % plan_alignment == 0;
  return CallAccess::kernel(*maker).may_fuse || op == "attention_grad";
}

double Joins::cost_of(const Pieces& pieces, int step) const {
  if (pieces.matrices.empty() || known_.contains(key_of(pieces.matrices)) || side_by_side(pieces).defined()) return 0;
  const bool are_runs = joins_as_runs(pieces.matrices.front(), pieces.dim);
  double copied = 0, waiting = 0;  // a run that waits in its place leaves the cache, and is read once more
  for (const Tensor& piece : pieces.matrices) {
    const auto bytes = static_cast<double>(piece.nbytes());
    if (!is_made_in_place(piece, are_runs, step)) {
      copied += bytes;
    } else if (are_runs) {
      waiting += bytes;
    }
  }
  return waiting + (copied == 0 ? 0 : bytes_per_launch(pieces.matrices.front().device()) + 2 * copied);
}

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
