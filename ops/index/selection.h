#pragma once

#include "kiln/detail/index_ops.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {

inline void require_index_dtype(const Tensor& index) {
  require(index.dtype() == DType::i64 || index.dtype() == DType::i32, "index must be i64 or i32 but is ",
          index.dtype());
}

/// An input of i64 or i32 numbers that should lie in [0, size). Pass it to a kernel by value.
class IndexReader {
 public:
  int64_t size;

  /// The input may be absent.
  IndexReader(const Call& call, size_t input, int64_t limit)
      : size(limit),
        index_(call.has_input(input) ? call.input(input).raw_data() : nullptr),
        wide_(call.has_input(input) && call.input(input).dtype() == DType::i64),
        error_(call, "index") {}

  KILN_HOST_DEVICE bool is_given() const { return index_ != nullptr; }
  const void* address_of(int64_t i) const { return static_cast<const char*>(index_) + i * (wide_ ? 8 : 4); }

  /// Entry `i` of the index, unchecked.
  KILN_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide_ ? static_cast<const int64_t*>(index_)[i] : static_cast<const int32_t*>(index_)[i];
  }

  /// Entry `i` of the index. One that is out of range is reported, and gives `size`.
  KILN_HOST_DEVICE int64_t checked(int64_t i) const { return checked(i, i); }
  /// The same for an index with strides, whose entry `i` lies at `offset`.
  KILN_HOST_DEVICE int64_t checked(int64_t i, int64_t offset) const {
    const int64_t row = (*this)[offset];
    if (row >= 0 && row < size) return row;
    error_.report(row, i, size);
    return size;
  }

  /// For a loop on the CPU: gives `body` a function like the last one, which knows the index's dtype and keeps what it
  /// needs in registers.
  template <class Body>
  void with_checked(const Body& body) const {
    const auto run = [&](const auto* entries) {
      body([this, entries, limit = static_cast<uint64_t>(size)](int64_t i, int64_t offset) {
        const int64_t row = entries[offset];
        if (static_cast<uint64_t>(row) >= limit) error_.report(row, i, size);
        return row;
      });
    };
    wide_ ? run(static_cast<const int64_t*>(index_)) : run(static_cast<const int32_t*>(index_));
  }

 private:
  const void* index_;
  bool wide_;
  IndexError error_;
};

/// What the ops that pick by an index share: a table [outer, size, inner], its selected rows [outer, count, inner]
/// and the index, which is input 1.
struct Selection : IndexReader {
  int64_t outer = 1, inner = 1, count;

  explicit Selection(const Call& call)
      : IndexReader(call, 1, call.attrs<SelectAttrs>().size), count(call.input(1).numel()) {
    if (call.input(0).rank() == 0) return;
    const AroundDim around = around_dim(call.input(0).shape(), call.attrs<SelectAttrs>().dim);
    outer = around.outer;
    inner = around.inner;
  }
};

}  // namespace kiln::detail
