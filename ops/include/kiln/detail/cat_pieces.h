#pragma once

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/call.h"

namespace kiln::detail {

struct CatAttrs {
  int dim;
  bool stacks = false;   ///< Each piece is one entry along `dim`, and lacks that dimension.
  Strides strides = {};  ///< Of the result. If there are none, the pieces' own layout decides.
};

/// Calls `body(part of the output, piece)` for each input of cat that is not empty.
template <class Body>
void for_each_piece(const Call& call, const Body& body) {
  const auto& attrs = call.attrs<CatAttrs>();
  const TensorImpl& whole = impl_of(call.output());
  Layout part = whole;
  if (attrs.stacks) part.strides.erase(attrs.dim);
  for (const Tensor& piece : call.inputs()) {
    part.shape = piece.shape();
    if (piece.numel() > 0) body(make_tensor(part, whole.storage), piece);
    part.offset += (attrs.stacks ? 1 : part.shape[attrs.dim]) * whole.strides[attrs.dim];
  }
}

}  // namespace kiln::detail
