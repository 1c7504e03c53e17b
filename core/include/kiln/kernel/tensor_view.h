#pragma once

#include <cstdint>
#include <type_traits>

#include "kiln/detail/host_device.h"
#include "kiln/tensor.h"

namespace kiln {
namespace detail {
/// An error unless `tensor`, which the message calls `role` and `index`, has this dtype and rank.
void check_view(const Tensor& tensor, DType dtype, int rank, const char* role, int index);
}  // namespace detail

/// A tensor's elements as a kernel sees them: `x(i, j)` follows the strides. It is plain data that owns nothing, for
/// CPU code or to pass by value to a CUDA kernel. `T` is const for elements that are only read.
template <Element T, int Rank>
class TensorView {
  static_assert(Rank >= 0 && Rank <= max_rank);

 public:
  /// The view of an optional input that was not given.
  TensorView() = default;

  /// An error unless the tensor has this dtype and rank. Kernels get their views from the Call.
  explicit TensorView(const Tensor& tensor) : TensorView(tensor, "the tensor", -1) {}

  /// False for an optional input that was not given.
  KILN_HOST_DEVICE bool defined() const { return defined_; }
  /// A dimension's size and stride; a negative one counts from the end.
  KILN_HOST_DEVICE int64_t size(int dim) const { return sizes_[dim < 0 ? dim + Rank : dim]; }
  KILN_HOST_DEVICE int64_t stride(int dim) const { return strides_[dim < 0 ? dim + Rank : dim]; }
  /// The first element's address.
  KILN_HOST_DEVICE T* data() const { return data_; }

  /// The element at one index for each dimension. Indices are not checked.
  template <class... Index>
  KILN_HOST_DEVICE T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each dimension");
    static_assert((std::is_integral_v<Index> && ...), "indices are integers");
    int64_t offset = 0;
    [[maybe_unused]] int dim = 0;
    ((offset += static_cast<int64_t>(index) * strides_[dim++]), ...);
    return data_[offset];
  }

 private:
  friend class Call;

  TensorView(const Tensor& tensor, const char* role, int index) : defined_(true) {
    detail::check_view(tensor, dtype_of<T>, Rank, role, index);
    data_ = static_cast<T*>(tensor.raw_data());
    for (int dim = 0; dim != Rank; ++dim) {
      sizes_[dim] = tensor.shape()[dim];
      strides_[dim] = tensor.strides()[dim];
    }
  }

  T* data_ = nullptr;
  int64_t sizes_[Rank > 0 ? Rank : 1] = {};
  int64_t strides_[Rank > 0 ? Rank : 1] = {};
  bool defined_ = false;
};

}  // namespace kiln
