#pragma once

#include "kiln/detail/row_norm.h"
#include "normalization/parameter.h"

/// Layer and RMS normalisation share their kernels: the second only leaves the mean in.
/// No statistics are saved. The gradient finds them again in the row, which it has to load anyway.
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

/// A contiguous tensor of any floating dtype. One that is absent has null data.
struct AnyFloats {
  void* data = nullptr;
  DType dtype = {};

  static AnyFloats of(const Tensor& tensor) {
    return tensor.defined() ? AnyFloats{tensor.raw_data(), tensor.dtype()} : AnyFloats{};
  }
  KILN_HOST_DEVICE bool is_given() const { return data != nullptr; }
};

/// What a fused op does beside normalising, in either direction.
struct Extras {
  AnyFloats addend, cast;

  explicit Extras(const Call& call)
      : addend(AnyFloats::of(optional_input(call.inputs(), 3))),
        cast(call.attrs<RowAttrs>().casts ? AnyFloats::of(call.outputs().back()) : AnyFloats{}) {}
};

/// The outputs of a forward op that have x's dtype. Either may be null.
template <class T>
struct ForwardOutputs {
  T *y = nullptr, *sum = nullptr;

  explicit ForwardOutputs(const Call& call) {
    size_t next = 0;
    if (call.attrs<RowAttrs>().wants_y) y = call.out<T>(next++);
    if (call.has_input(3)) sum = call.out<T>(next);
  }
};

/// Adds the kernels of one device to each pair of ops.
inline bool add_row_kernels(const Kernel& forward, const Kernel& gradient) {
  for (const std::string op : {"layer_norm", "rms_norm", "fused_row_norm"}) {
    add_kernel(op, forward);
    add_kernel(op + "_grad", gradient);
  }
  return true;
}

}  // namespace kiln::normalization
