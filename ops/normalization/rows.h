#pragma once

#include "kiln/detail/op_attrs.h"
#include "normalization/parameter.h"

/// Layer and RMS normalisation share their kernels: the second only leaves the mean in.
/// No statistics are saved. The gradient finds them again in the row, which it has to load anyway.
///
///   op                               inputs                outputs
///   layer_norm, rms_norm             x, [weight], [bias]   y
///   layer_norm_grad, rms_norm_grad   x, [weight], dy       dx, [dweight, dbias]
namespace kiln::normalization {

using RowAttrs = detail::RowNormAttrs;

struct RowExtent {
  int64_t count, size;
};

inline RowExtent row_extent(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const int first = shape.rank() - call.attrs<RowAttrs>().rank;
  return {shape.slice(0, first).numel(), shape.slice(first, shape.rank()).numel()};
}

/// Adds the kernels of one device to each pair of ops.
inline bool add_row_kernels(Kernel forward, Kernel gradient) {
  forward.may_fuse = gradient.may_fuse = true;
  for (const std::string op : {"layer_norm", "rms_norm"}) {
    add_kernel(op, forward);
    add_kernel(op + "_grad", gradient);
  }
  return true;
}

}  // namespace kiln::normalization
