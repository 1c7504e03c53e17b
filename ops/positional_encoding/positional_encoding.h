#pragma once

#include "kiln/kernel/builtin_attrs.h"
#include "positional_encoding/wave.h"

/// A positional encoding turns each position into a row of sines and cosines of that position times a series of
/// frequencies, each a fixed ratio from the last. Here is what the kernels of the op and of its gradient share.
///
///   positional_encoding(positions) -> the table
///   positional_encoding_grad(positions, dy) -> the gradient of positions
namespace kiln::encoding {

using Attributes = PositionalEncodingAttrs;

/// A row of the table: `pairs` pairs of a sine and a cosine, then a zero if `dim` is odd.
struct Columns {
  int64_t dim, pairs;
  bool is_interleaved, is_cos_first;
  double scale;
  double log2_ratio;  // of each frequency to the one before

  explicit Columns(const Attributes& attributes);

  KILN_HOST_DEVICE double frequency(int64_t k) const { return scale * ::exp2(log2_ratio * static_cast<double>(k)); }
  /// What takes a frequency to the one `steps` later.
  double ratio(int steps) const { return ::exp2(log2_ratio * steps); }

  /// The columns of pair `k`.
  KILN_HOST_DEVICE int64_t first(int64_t k) const { return is_interleaved ? 2 * k : k; }
  KILN_HOST_DEVICE int64_t second(int64_t k) const { return is_interleaved ? 2 * k + 1 : pairs + k; }

  template <class C>
  KILN_HOST_DEVICE C first_of(SinCos<C> pair) const {
    return is_cos_first ? pair.cos : pair.sin;
  }
  template <class C>
  KILN_HOST_DEVICE C second_of(SinCos<C> pair) const {
    return is_cos_first ? pair.sin : pair.cos;
  }

  /// The reverse: which of a pair's columns is which.
  template <class C>
  KILN_HOST_DEVICE SinCos<C> named(C of_first, C of_second) const {
    return is_cos_first ? SinCos<C>{of_second, of_first} : SinCos<C>{of_first, of_second};
  }
};

/// One pair's part of a position's gradient.
template <class C>
KILN_HOST_DEVICE C position_gradient(C frequency, C sin, C cos, C dy_sin, C dy_cos) {
  return frequency * (dy_sin * cos - dy_cos * sin);
}

/// One number for each row of the table, of any dtype. It is touched too seldom to be worth a kernel for each dtype.
class PerRow {
 public:
  explicit PerRow(const Tensor& tensor) : data_(tensor.raw_data()), count_(tensor.numel()), dtype_(tensor.dtype()) {}

  KILN_HOST_DEVICE int64_t count() const { return count_; }

  KILN_HOST_DEVICE double get(int64_t row) const {
    switch (dtype_) {
      case DType::f64: return at<double>(row);
      case DType::f32: return at<float>(row);
      case DType::f16: return at<Half>(row);
      case DType::bf16: return at<BFloat16>(row);
      case DType::i64: return static_cast<double>(at<int64_t>(row));
      case DType::i32: return at<int32_t>(row);
      default: return at<uint8_t>(row);
    }
  }

  /// For a floating dtype.
  template <class C>
  KILN_HOST_DEVICE void set(int64_t row, C value) const {
    switch (dtype_) {
      case DType::f64: at<double>(row) = value; break;
      case DType::f32: at<float>(row) = convert<float>(value); break;
      case DType::f16: at<Half>(row) = convert<Half>(value); break;
      default: at<BFloat16>(row) = convert<BFloat16>(value);
    }
  }

 private:
  template <class T>
  KILN_HOST_DEVICE T& at(int64_t row) const {
    return static_cast<T*>(data_)[row];
  }

  void* data_;
  int64_t count_;
  DType dtype_;
};

size_t cpu_scratch(const Call& call);
void run_on_cpu(const Call& call);
void run_grad_on_cpu(const Call& call);

}  // namespace kiln::encoding
