#pragma once

#include <algorithm>
#include <vector>

#include "kiln/detail/kernel_tools.h"

/// What the ops that take all of a model's tensors in one call share. Their kernels walk each tensor as a flat array,
/// in whatever order it lies in memory.
namespace kiln::optim {

/// Whether two tensors of one shape keep each element at the same offset.
inline bool lie_alike(const Tensor& a, const Tensor& b) {
  for (int dim = 0; dim < a.rank(); ++dim) {
    if (a.shape()[dim] > 1 && a.strides()[dim] != b.strides()[dim]) return a.numel() == 0;
  }
  return true;
}

inline bool are_all_dense(const Call& call) {
  return std::all_of(call.inputs().begin(), call.inputs().end(), is_dense);
}

inline void require_scalar(const Tensor& tensor, const char* what, DType dtype) {
  require(tensor.rank() == 0 && tensor.dtype() == dtype, what, " is ", tensor.dtype(), ' ', tensor.shape(),
          " but must be ", dtype, " []");
}

/// `run` as two kernels: "flat" takes the tensors as they are, where they are `flat`; "copied" gets contiguous copies.
inline std::vector<Kernel> flat_kernels(DeviceType device, bool (*flat)(const Call&), void (*run)(const Call&),
                                        const std::function<size_t(const Call&)>& scratch = {}) {
  return {{"flat", device, 1, true, flat, {}, scratch, run, true},
          {"copied", device, 0, false, {}, {}, scratch, run, true}};
}

/// Adds them to an op, for the GPU.
inline const Kernel& add_flat_kernels(const char* op, bool (*flat)(const Call&), void (*run)(const Call&),
                                      const std::function<size_t(const Call&)>& scratch = {}) {
  const std::vector<Kernel> kernels = flat_kernels(DeviceType::cuda, flat, run, scratch);
  add_kernel(op, kernels[1]);
  return add_kernel(op, kernels[0]);
}

/// Threads share out the elements of `tensor_at(0)` to `tensor_at(count - 1)` as if they lay end to end, and call
/// `body(i, begin, end)`. It takes nothing from the heap, so that a step cannot fail between two launches.
template <class TensorAt, class Body>
void parallel_for_elements(size_t count, const TensorAt& tensor_at, int64_t grain, const Body& body) {
  int64_t total = 0;
  for (size_t i = 0; i < count; ++i) total += tensor_at(i).numel();
  parallel_for(total, grain, [&](int64_t begin, int64_t end) {
    int64_t start = 0;
    for (size_t i = 0; i < count && start < end; ++i) {
      const int64_t size = tensor_at(i).numel();
      const int64_t first = std::max<int64_t>(begin - start, 0), last = std::min(end - start, size);
      if (first < last) body(i, first, last);
      start += size;
    }
  });
}

}  // namespace kiln::optim
