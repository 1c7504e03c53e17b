#pragma once

#include "kiln/kernel/call.h"

// Small GPU kernels that bring operands into, and out of, the forms that libraries take.
namespace kiln::detail::conv {

/// Elements of rank 4 on the GPU, in a tensor or in scratch.
struct ImageBuffer {
  void* data;
  DType dtype;
  Strides strides;
};

inline ImageBuffer buffer_of(const Tensor& tensor) { return {tensor.raw_data(), tensor.dtype(), tensor.strides()}; }

/// Copies `shape` elements, and adds `bias`, if defined, along dimension 1. `from` has the dtype of `to`, or its
/// compute dtype.
void repack(const Call& call, const Shape& shape, const ImageBuffer& to, const ImageBuffer& from,
            const Tensor& bias = {});

/// Adds `bias` along dimension 1 of `y`, which is contiguous or channels-last and aligned to 16 bytes.
void add_bias(const Call& call, const Shape& shape, const ImageBuffer& y, const Tensor& bias);

}  // namespace kiln::detail::conv
