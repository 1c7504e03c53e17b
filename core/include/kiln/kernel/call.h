#pragma once

#include <cstddef>
#include <cstring>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "kiln/detail/without_padding.h"
#include "kiln/kernel/tensor_view.h"
#include "kiln/stream.h"
#include "kiln/tensor.h"

namespace kiln {

class Op;
struct Kernel;
namespace detail {
struct CallAccess;
}

/// An op's arguments that are not tensors: one small struct of plain data, of a type that the op chooses.
class Attrs {
 public:
  /// The largest size of that struct.
  static constexpr size_t max_bytes = 160;

  Attrs() = default;

  template <class T, class = std::enable_if_t<std::is_class_v<T> && !std::is_same_v<T, Attrs>>>
  Attrs(const T& value) : type_(&typeid(T)), size_(sizeof(T)) {
    static_assert(std::is_trivially_copyable_v<T>, "attributes are plain data: pass tensors as inputs");
    static_assert(sizeof(T) <= max_bytes && alignof(T) <= 8, "attributes must fit in Attrs::max_bytes");
    detail::copy_without_padding(bytes_, value);
  }

  /// Whether no struct was given.
  bool empty() const { return type_ == nullptr; }

  /// The struct; an error if another type, or none, was given.
  template <class T>
  const T& as() const {
    if (type_ == nullptr || *type_ != typeid(T)) fail_type(typeid(T));
    return *reinterpret_cast<const T*>(bytes_);
  }

 private:
  friend struct detail::CallAccess;
  [[noreturn]] void fail_type(const std::type_info& asked) const;

  const std::type_info* type_ = nullptr;
  size_t size_ = 0;
  alignas(8) std::byte bytes_[max_bytes] = {};
};

/// One use of an op. Inference reads the inputs' shapes and declares the outputs; a kernel then fills them.
class Call {
 public:
  /// How many counters `tickets()` points to.
  static constexpr int ticket_count = 4096;

  /// The op that was called.
  const Op& op() const { return *op_; }
  /// Where the kernel runs: the inputs' device.
  Device device() const { return device_; }

  /// All inputs, of which optional ones may be undefined, and the outputs declared so far.
  const TensorList& inputs() const { return inputs_; }
  const TensorList& outputs() const { return outputs_; }
  /// Whether optional input `i` was given.
  bool has_input(size_t i) const { return i < inputs_.size() && inputs_[i].defined(); }
  /// Input `i`; an error if it was not given.
  const Tensor& input(size_t i) const {
    if (!has_input(i)) fail_input(i);
    return inputs_[i];
  }
  /// Output `i`.
  const Tensor& output(size_t i = 0) const;
  /// The attributes; an error if the caller gave another type, or none.
  template <class T>
  const T& attrs() const {
    return attrs_.as<T>();
  }
  /// Whether inference declared that the kernel writes input `i`.
  bool writes(size_t i) const { return i < written_.size() && written_[i]; }

  // For inference

  /// Declares the next output, contiguous.
  void add_output(const Shape& shape, DType dtype);
  /// Declares the next output with strides of its own, which must leave no gaps: see `strides_like`.
  void add_output(const Shape& shape, DType dtype, const Strides& strides);
  /// Declares the next output as a view of input 0, `offset` elements after its first. No kernel runs.
  void add_view(const Shape& shape, const Strides& strides, int64_t offset = 0);
  /// Declares the next output on another device. The kernel runs on the GPU of the two.
  void add_output_on(Device device, const Shape& shape, DType dtype, const Strides& strides);
  /// Declares that the kernel writes input `i` in place.
  void will_write(size_t i);

  // For kernels

  /// Input `i`'s elements, or null for an optional input that was not given.
  template <Element T>
  const T* in(size_t i) const {
    return has_input(i) ? inputs_[i].data<T>() : nullptr;
  }
  /// Output `i`'s elements. They start with no value: a kernel writes every one.
  template <Element T>
  T* out(size_t i = 0) const {
    return output(i).data<T>();
  }
  /// Input `i` as a view, which is not `defined` for an optional input that was not given. It is an error if the
  /// input has another dtype or rank.
  template <Element T, int Rank>
  TensorView<const T, Rank> in_view(size_t i) const {
    if (!has_input(i)) return {};
    return {inputs_[i], "input", static_cast<int>(i)};
  }
  /// Output `i` as a view.
  template <Element T, int Rank>
  TensorView<T, Rank> out_view(size_t i = 0) const {
    return {output(i), "output", static_cast<int>(i)};
  }
  /// Input `i` as a view to write through; an error unless inference declared `will_write(i)`.
  template <Element T, int Rank>
  TensorView<T, Rank> inout_view(size_t i) const {
    return {written_input(i), "input", static_cast<int>(i)};
  }
  /// As many bytes as the kernel's `scratch` asked for, with no value, aligned as a new tensor is.
  template <class T = std::byte>
  T* scratch() const {
    return scratch_.defined() ? static_cast<T*>(scratch_.raw_data()) : nullptr;
  }
  size_t scratch_bytes() const { return scratch_.defined() ? scratch_.nbytes() : 0; }
  /// The stream that a CUDA kernel must use.
  const Stream& stream() const { return stream_; }
  /// Counters on the GPU, by which blocks learn who is last. They are 0 at launch, and the kernel must leave them so.
  unsigned* tickets() const;

 private:
  friend struct detail::CallAccess;
  Call(const Op& op, TensorList inputs, const Attrs& attrs);
  [[noreturn]] static void fail_input(size_t i);
  const Tensor& written_input(size_t i) const;

  const Op* op_;
  TensorList inputs_;
  TensorList outputs_;
  Attrs attrs_;
  std::vector<bool> written_;
  bool is_view_ = false;
  Device device_;
  const Kernel* kernel_ = nullptr;
  Tensor scratch_;
  Stream stream_;
  unsigned* tickets_ = nullptr;
};

}  // namespace kiln
