// Where query, key and value are parts of one tensor, `cat` joins their gradients. Attention's kernels follow strides,
// so they can write each gradient straight to its place.

#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/trace.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Where a copy from `piece` to `part` puts the elements of `gradient`, which shares its whole storage with `piece`.
/// Nothing unless its rows stay whole and start at multiples of their length, which keeps them aligned.
std::optional<Tensor> destination(const Tensor& gradient, const Tensor& piece, const Tensor& part) {
  if (!covers_storage(piece) || piece.dtype() != gradient.dtype()) return {};
  Layout layout = impl_of(gradient);
  layout.offset = impl_of(part).offset;
  const int64_t row = gradient.size(-1);
  for (int dim = 0; dim < gradient.rank(); ++dim) {
    const int64_t size = gradient.size(dim), stride = gradient.stride(dim);
    if (size == 1) continue;
    const auto holds_dim = [&](int outer) {
      return piece.size(outer) > 1 && stride % piece.stride(outer) == 0 &&
             piece.stride(outer) * piece.size(outer) % (stride * size) == 0;
    };
    int outer = 0;
    while (outer < piece.rank() && !holds_dim(outer)) ++outer;
    if (outer == piece.rank()) return {};
    layout.strides[dim] = stride / piece.stride(outer) * part.stride(outer);
    if (dim + 1 == gradient.rank() ? layout.strides[dim] != 1 : layout.strides[dim] % row != 0) return {};
  }
  if (layout.offset % row != 0) return {};
  return make_tensor(layout, impl_of(part).storage);
}

}  // namespace

void join_attention_grads(Rewriter& rewriter, const Link& cat) {
  const int source = rewriter.last_writer(cat.step, cat->input(0));
  const Call* const gradient = rewriter.call(source, "attention_grad");
  // A result that is new cannot be among the gradient's inputs.
  if (gradient == nullptr || rewriter.next_user(-1, cat->output()) != cat.step) return;

  Call direct = *gradient;
  bool is_possible = true;
  for_each_piece(*cat.call, [&](const Tensor& part, const Tensor& piece) {
    const std::optional<Producer> producer = rewriter.producer(cat.step, piece);
    is_possible = is_possible && producer && producer->step == source;
    if (!is_possible) return;
    Tensor& output = CallAccess::outputs(direct)[producer->index];
    const bool is_placed = !shares_storage(output, piece);  // the piece is joined twice
    const std::optional<Tensor> place = is_placed ? std::nullopt : destination(output, piece, part);
    is_possible = place.has_value();
    if (place) output = *place;
  });
  if (!is_possible || !CallAccess::kernel(direct).strided) return;
  rewriter.replace({source, cat.step}, {}, [&] {
    current_tracer()->add(direct);
    return TensorList();
  });
}

}  // namespace kiln::detail
