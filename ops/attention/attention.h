#pragma once

#include <algorithm>

#include "kiln/detail/attention.h"
#include "kiln/detail/kernel_tools.h"
#include "softmax/row.h"

/// What the kernels of attention share. <kiln/detail/attention.h> says what they compute.
namespace kiln::attention {

using rows::probability;
using Attributes = detail::AttentionAttrs;
using Slot = detail::AttentionSlot;

inline Shape batch_of(const Tensor& x) { return x.shape().slice(0, x.rank() - 2); }

inline Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// Whether so many heads of key can each serve equally many of query's.
inline bool divides(int64_t key_heads, int64_t query_heads) {
  return key_heads == 0 ? query_heads == 0 : query_heads % key_heads == 0;
}

/// What dropout multiplies the weights that it keeps by.
inline double kept_scale(const Attributes& attributes) {
  return attributes.dropout_p < 1 ? 1 / (1 - attributes.dropout_p) : 0;
}

/// How far a query sees to either side of its own place, in keys.
struct Reach {
  int64_t before, after;

  Reach(const Attributes& attributes, int64_t queries, int64_t keys) {
    const int64_t furthest = attributes.window > 0 ? attributes.window - 1 : INT64_MAX;
    before = std::min(furthest, queries);
    after = attributes.is_causal ? 0 : std::min(furthest, keys);
  }
};

/// One head's part of a tensor.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  KILN_HOST_DEVICE T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

struct Head {
  int64_t batch, head;
};

/// A tensor of either op. One that is absent has null data. A dimension that it lacks or broadcasts has a stride of 0.
struct Heads {
  void* data = nullptr;
  int64_t strides[4] = {};
  DType dtype = {};

  KILN_HOST_DEVICE bool exists() const { return data != nullptr; }
  template <class T>
  KILN_HOST_DEVICE Matrix<T> of(Head at) const {
    return {static_cast<T*>(data) + at.batch * strides[0] + at.head * strides[1], strides[2], strides[3]};
  }
  /// An element of a tensor that is either f32 or of type T.
  template <class T>
  KILN_HOST_DEVICE Compute<T> read(Head at, int64_t row, int64_t column) const {
    if (dtype == DType::f32) return of<const float>(at)(row, column);
    return convert<Compute<T>>(of<const T>(at)(row, column));
  }
};

/// A call of either op, as kernels take it.
struct Problem {
  Heads query = {}, key = {}, value = {}, mask = {}, bias = {}, kept = {}, out = {}, log_sum = {};
  Heads dout = {}, dquery = {}, dkey = {}, dvalue = {}, dscores = {};
  int64_t batch = 0, heads = 0, queries = 0, keys = 0, head_size = 0, value_size = 0;
  unsigned group = 1;             // how many heads of query share one of key and value
  int64_t before = 0, after = 0;  // query i sees keys from i - before to i + after
  double scale = 0, kept_scale = 1, fill = 0, blind_result = 0;

  template <class Index>
  KILN_HOST_DEVICE Head head(Index index) const {
    return {index / static_cast<Index>(heads), index % static_cast<Index>(heads)};
  }
  /// The head of key and value that a head of query reads.
  KILN_HOST_DEVICE Head key_head(Head at) const { return {at.batch, static_cast<unsigned>(at.head) / group}; }
  /// Query `i` sees no key before the first of these, and none from the second on.
  KILN_HOST_DEVICE int64_t key_begin(int64_t i) const { return i > before ? i - before : 0; }
  KILN_HOST_DEVICE int64_t key_end(int64_t i) const { return i + after < keys ? i + after + 1 : keys; }
  KILN_HOST_DEVICE bool has_mask_or_bias() const { return mask.exists() || bias.exists(); }
};

Problem problem_of(const Call& call);

/// What a row's scores are lowered by: their maximum, unless all are hidden.
template <class C>
KILN_HOST_DEVICE C shift_for(C top) {
  return top == -math::infinity<C>() ? C{0} : top;
}

/// The second part of `log_sum`, where there is a mask or a bias. It moves in steps, and so has no gradient.
template <class C>
KILN_HOST_DEVICE C offset_for(C shift) {
  return math::round(shift / 256) * 256;
}

/// How a row ends, given its largest score and the sum of its exponentials after the shift.
template <class C>
struct RowEnd {
  C offset, factor, log_sum;

  KILN_HOST_DEVICE RowEnd(const Problem& p, C top, C total)
      : offset(p.has_mask_or_bias() ? offset_for(shift_for(top)) : C{0}),
        factor(total == 0 ? static_cast<C>(p.blind_result) : static_cast<C>(p.kept_scale) / total),
        log_sum(total == 0 ? static_cast<C>(p.blind_result) : (top - offset) + math::log(total)) {}

  KILN_HOST_DEVICE void write(const Matrix<C>& log_sums, int64_t row) const {
    log_sums(row, 0) = log_sum;
    log_sums(row, 1) = offset;
  }
};

// What the matrix-unit kernels take.

/// Whether this GPU, and the code that was compiled for it, are of compute capability 8.0 or more.
bool has_matrix_units(Device device);
/// Whether they take these dtypes and sizes on this device.
bool fits_matrix_units(const Tensor& query, const Tensor& value);
/// Whether each row of a tensor is contiguous and starts at a multiple of 16 bytes.
bool has_aligned_rows(const Tensor& x);
/// Whether they take this call of either op.
bool matrix_units_accept(const Call& call);

}  // namespace kiln::attention
