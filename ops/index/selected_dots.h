#pragma once

#include "index/selection.h"

namespace kiln::detail {

/// The operands of a call of selected_dots, which <kiln/detail/index_ops.h> describes. Pass it to a kernel by value.
template <class T>
struct SelectedDots {
  int64_t count, heads, size;  ///< `count` is of the dot products.
  const T* tables[2];
  IndexReader indices[2];
  T* out;

  explicit SelectedDots(const Call& call)
      : count(call.output().numel()),
        heads(call.input(0).size(1)),
        size(call.input(0).size(2)),
        tables{call.in<T>(0), call.in<T>(2)},
        indices{{call, 1, call.input(0).size(0)}, {call, 3, call.input(2).size(0)}},
        out(call.out<T>()) {}

  /// Operand 0 or 1 of a dot product. An index that is out of range is reported, and gives null.
  KILN_HOST_DEVICE const T* vector_of(int side, int64_t entry, int64_t head) const {
    const int64_t row = indices[side].is_given() ? indices[side].checked(entry) : entry;
    return row < indices[side].size ? tables[side] + (row * heads + head) * size : nullptr;
  }
};

}  // namespace kiln::detail
