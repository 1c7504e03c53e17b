#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/detail/tensor_impl.h"
#include "kiln/error.h"
#include "kiln/scalar.h"

namespace kiln {

/// The dtype and device of a new tensor. Without a dtype, each factory has its own default, mostly f32.
struct TensorOptions {
  std::optional<DType> dtype = {};
  Device device = {};
};

struct LikeOptions;

/// Options of `Tensor::backward` and `grad`.
struct BackwardOptions {
  bool retain_graph = false;  ///< Keep the saved tensors, so that backward can run again.
  bool create_graph = false;  ///< Record the gradients' own computation. Implies `retain_graph`.
};

/// A cheap handle to an array on a device. Copies of a handle are the same tensor, and `const` guards the handle,
/// not the elements. A negative dimension or index counts from the end.
class Tensor {
 public:
  /// An undefined tensor, which stands for an absent optional argument or gradient.
  constexpr Tensor() noexcept {}
  Tensor(const Tensor& other) : impl_(other.impl_) {}
  Tensor(Tensor&& other) noexcept : impl_(other.give_up()) {}

  /// Makes this variable name another tensor. If the variable is a module's parameter, that one is trained in its
  /// place.
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it copies first
  Tensor& operator=(const Tensor& other) & { return name(std::shared_ptr(other.impl_)); }
  Tensor& operator=(Tensor&& other) & noexcept { return name(other.give_up()); }
  /// Assigning to the result of a call, as in `x[0] = y`, `x[0] = 1` or `w.grad() = g`, writes its elements.
  Tensor& operator=(const Tensor& source) &&;
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Tensor& operator=(T value) && {
    assign_number(value);
    return *this;
  }

  /// Whether this handle has a tensor. Using one that has none is an error.
  bool defined() const { return impl_ != nullptr; }

  /// The sizes, the steps between neighbours in elements, the elements' type, and where they lie.
  const Shape& shape() const { return impl().shape; }
  const Strides& strides() const { return impl().strides; }
  DType dtype() const { return impl().dtype; }
  Device device() const { return impl().device; }
  /// This tensor's dtype and device, for making another like it.
  TensorOptions options() const { return {dtype(), device()}; }
  /// The number of dimensions.
  int rank() const { return shape().rank(); }
  /// One dimension's size and stride; an error if there is no such dimension.
  int64_t size(int64_t dim) const;
  int64_t stride(int64_t dim) const;
  /// The number of elements, and the bytes that they would take with no gaps.
  int64_t numel() const { return shape().numel(); }
  size_t nbytes() const { return static_cast<size_t>(numel()) * size_of(dtype()); }
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;

  // Views share this tensor's elements, and gradients flow through them.

  /// The same elements in another shape, of which one size may be -1; an error if the strides do not allow it.
  Tensor view(const Shape& shape) const;
  /// A view where that is possible, else a copy.
  Tensor reshape(const Shape& shape) const;
  /// Reshapes dimensions `first` to `last`, both included, into one.
  Tensor flatten(int64_t first = 0, int64_t last = -1) const;
  /// Removes every dimension of size 1.
  Tensor squeeze() const;
  /// Removes `dim` if its size is 1.
  Tensor squeeze(int64_t dim) const;
  /// Inserts a dimension of size 1 at `dim`.
  Tensor unsqueeze(int64_t dim) const;
  /// Dimension i of the result is dimension `order[i]` of this tensor.
  Tensor permute(const Shape& order) const;
  /// Exchanges two dimensions.
  Tensor transpose(int64_t a, int64_t b) const;
  /// The transpose of a matrix; a vector or a scalar as it is.
  Tensor t() const;
  /// Repeats dimensions of size 1, and adds leading ones, with no copy. A size of -1 keeps a dimension as it is.
  Tensor expand(const Shape& shape) const;
  /// As Python's `start:stop:step` along `dim`, with a positive step.
  Tensor slice(int64_t dim, int64_t start, int64_t stop = INT64_MAX, int64_t step = 1) const;
  /// Entry `index` along `dim`, without that dimension.
  Tensor select(int64_t dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }

  // Conversions return this same tensor where nothing has to change.

  /// The same values in another dtype, on another device, or in row-major order with no gaps.
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor contiguous() const;
  /// In a dtype, on a device, or both, as in `to({.dtype = d, .device = gpu})`. What is left out stays.
  Tensor to(const LikeOptions& options) const;
  /// The same for another tensor's `options()`.
  template <class T, class = std::enable_if_t<std::is_same_v<T, TensorOptions>>>  // so that braces mean the other
  Tensor to(const T& options) const {
    return to(options.device).to(options.dtype.value_or(dtype()));
  }
  /// A contiguous copy, always.
  Tensor clone() const;

  // Writing in place works on any view, and the tape records it if either side requires a gradient. A leaf that
  // requires one, such as a weight, can be written only inside NoGrad.

  /// Copies `source` in, broadcast to this shape, from any dtype and device.
  const Tensor& copy_(const Tensor& source) const;
  /// Sets every element.
  const Tensor& fill_(Scalar value) const;
  /// Sets every element to 0.
  const Tensor& zero_() const { return fill_(0); }

  // Reading on the host waits for the GPU, and is an error inside a compiled step.

  /// The only element, converted to `T`.
  template <Element T>
  T item() const {
    T value;
    read_item(&value, dtype_of<T>);
    return value;
  }
  /// All elements in row-major order, converted to `T`.
  template <Element T>
  std::vector<T> to_vector() const {
    using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;  // vector<bool> packs its bits
    std::vector<Stored> values(static_cast<size_t>(numel()));
    read(values.data(), dtype_of<T>, "to_vector");
    if constexpr (std::is_same_v<T, bool>) {
      return std::vector<bool>(values.begin(), values.end());
    } else {
      return values;
    }
  }
  /// The first element's address on the tensor's device; an error unless `T` is the dtype's type. Mind the strides.
  template <Element T>
  T* data() const {
    if (dtype() != dtype_of<T>) fail_data_type(dtype_of<T>);
    return static_cast<T*>(raw_data());
  }
  /// The same for any dtype.
  void* raw_data() const;

  // Gradients

  /// Whether backward finds a gradient for this tensor.
  bool requires_grad() const { return with_history().requires_grad; }
  /// Makes backward fill, or no longer fill, this floating leaf's `grad`.
  Tensor requires_grad_(bool value = true) const;
  /// Whether this tensor is not the recorded result of an op.
  bool is_leaf() const { return with_history().entry == nullptr; }
  /// What backward has accumulated for this leaf; undefined if nothing.
  Tensor grad() const;
  /// Replaces the gradient by one of this shape, dtype and device, or with `{}` drops it.
  void set_grad(const Tensor& gradient) const;
  /// A view that the tape does not track.
  Tensor detach() const;
  /// Adds this tensor's gradient to the `grad` of each leaf that it depends on. `upstream` has this tensor's shape,
  /// and may be left out if that has one element.
  void backward(const Tensor& upstream = {}, const BackwardOptions& options = {}) const;

  /// Whether both handles are the same tensor, as a tied weight is.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

 private:
  friend struct detail::TensorAccess;

  detail::TensorImpl& impl() const {
    if (impl_ == nullptr) detail::fail_undefined_tensor();
    return *impl_;
  }
  /// The same, once a view's place on the tape follows the writes to its base.
  detail::TensorImpl& with_history() const {
    if (impl().is_behind()) catch_up();
    return *impl_;
  }
  void catch_up() const;
  std::shared_ptr<detail::TensorImpl> give_up() noexcept { return slot_ == nullptr ? std::move(impl_) : impl_; }
  Tensor& name(std::shared_ptr<detail::TensorImpl>&& other) noexcept {
    if (slot_ == nullptr) {
      impl_ = std::move(other);
    } else {
      replace_parameter(std::move(other));
    }
    return *this;
  }
  void replace_parameter(std::shared_ptr<detail::TensorImpl> other) noexcept;
  Tensor absent_gradient() const;
  void assign_number(Scalar value);
  void read(void* destination, DType as, const char* caller) const;
  void read_item(void* destination, DType as) const;
  [[noreturn]] void fail_data_type(DType asked) const;

  std::shared_ptr<detail::TensorImpl> impl_;
  detail::ParameterSlot* slot_ = nullptr;  // if this very handle is a module's parameter; copies of it are not
};

/// Tensors in order, such as a model's parameters or an op's inputs.
using TensorList = std::vector<Tensor>;

/// Prints the elements, with the middle of long dimensions left out, then the shape, dtype and device.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

/// A contiguous tensor whose elements are not set.
Tensor empty(const Shape& shape, const TensorOptions& options = {});

}  // namespace kiln
