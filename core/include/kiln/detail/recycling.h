#pragma once

#include <cstddef>
#include <vector>

#include "kiln/tensor.h"

namespace kiln::detail {

/// Memory for the small records that every op makes and drops. Each thread keeps what it is given back, from any
/// thread, and hands it out again with no lock.
void* take_record(size_t bytes);
void recycle_record(void* record, size_t bytes) noexcept;

/// The two above, for `std::allocate_shared` and containers.
template <class T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <class Other>
  Recycling(const Recycling<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(take_record(count * sizeof(T))); }
  void deallocate(T* items, size_t count) noexcept { recycle_record(items, count * sizeof(T)); }

  friend bool operator==(const Recycling&, const Recycling&) = default;
};

template <class T>
using RecycledVector = std::vector<T, Recycling<T>>;

/// An empty list for an op's inputs, which has room left from an earlier call.
TensorList take_list();

}  // namespace kiln::detail
