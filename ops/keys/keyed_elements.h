#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/op_attrs.h"

/// The ops `index` and `index_put_` read and write the elements of a tensor where they lie, whatever its strides.
/// Input 0 is that tensor. Its dimensions are the outer ones, then one for each vector of i64 indices, then the inner
/// ones. The elements that the indices pick have the shape [outer, entries, inner].
namespace kiln::detail {

/// The inputs from this one on are the indices. Input 1 has the values to write, and is left out for reading.
inline constexpr size_t first_key_input = 2;

/// `x` at the indices, of which negative ones count from the end.
Tensor read_keyed(const Tensor& x, int first_dim, const TensorList& indices);
/// Writes `values` there. Of repeated indices the last counts, and if one is out of range nothing is written.
void write_keyed(const Tensor& x, int first_dim, const TensorList& indices, const Tensor& values);

/// Some neighbouring dimensions of a tensor, counted through in row-major order.
class StridedDims {
 public:
  int64_t count = 1;

  StridedDims(const Tensor& x, int begin, int end) {
    for (int dim = end - 1; dim >= begin; --dim) {
      const int64_t size = x.shape()[dim], stride = x.strides()[dim];
      count *= size;
      if (size == 1) continue;
      if (rank_ == 0 || stride != sizes_[rank_ - 1] * strides_[rank_ - 1]) {
        sizes_[rank_] = 1;
        strides_[rank_++] = stride;
      }
      sizes_[rank_ - 1] *= size;
    }
  }

  bool is_one_run() const { return rank_ <= 1 && strides_[0] == 1; }

  KILN_HOST_DEVICE int64_t offset_of(int64_t i) const {
    int64_t offset = 0;
    int dim = 0;
    for (; dim + 1 < rank_; i /= sizes_[dim++]) offset += i % sizes_[dim] * strides_[dim];
    return offset + i * strides_[dim];
  }

 private:
  int rank_ = 0;
  int64_t sizes_[max_rank] = {}, strides_[max_rank] = {};  // the innermost first
};

/// Where the picked elements of a call lie. Pass it to a kernel by value.
class KeyedElements {
 public:
  StridedDims outer, inner;
  int64_t entries;
  int64_t picked_strides[3] = {};  ///< Of the output, or of the values.

  explicit KeyedElements(const Call& call)
      : outer(call.input(0), 0, first_dim(call)),
        inner(call.input(0), first_dim(call) + key_count(call), call.input(0).rank()),
        entries(call.input(first_key_input).numel()),
        key_count_(key_count(call)),
        error_(call, "index {value} at position {position} is outside a dimension of size {limit}") {
    const Tensor& picked = call.has_input(1) ? call.input(1) : call.output();
    for (int dim = 0; dim < 3; ++dim) picked_strides[dim] = picked.strides()[dim];
    for (int i = 0; i < key_count_; ++i) {
      const Tensor &x = call.input(0), &indices = call.input(first_key_input + i);
      const int dim = first_dim(call) + i;
      keys_[i] = {indices.data<int64_t>(), indices.strides()[0], x.shape()[dim], x.strides()[dim]};
    }
  }

  /// The offset that the indices give for one entry. One that is out of range is reported, and gives -1.
  KILN_HOST_DEVICE int64_t offset_of(int64_t entry) const {
    int64_t offset = 0;
    for (int i = 0; i < key_count_; ++i) {
      const Key& key = keys_[i];
      const int64_t index = key.indices[entry * key.step];
      if (index < -key.size || index >= key.size) {
        error_.report(index, entry, key.size);
        return -1;
      }
      offset += (index < 0 ? index + key.size : index) * key.stride;
    }
    return offset;
  }

  KILN_HOST_DEVICE int64_t picked_offset(int64_t outer_place, int64_t entry, int64_t inner_place) const {
    return outer_place * picked_strides[0] + entry * picked_strides[1] + inner_place * picked_strides[2];
  }

 private:
  struct Key {
    const int64_t* indices;
    int64_t step;          // between indices
    int64_t size, stride;  // of the dimension that they index
  };

  static int first_dim(const Call& call) { return call.attrs<KeyAttrs>().first_dim; }
  static int key_count(const Call& call) { return static_cast<int>(call.inputs().size() - first_key_input); }

  int key_count_;
  Key keys_[max_rank] = {};
  IndexError error_;
};

}  // namespace kiln::detail
