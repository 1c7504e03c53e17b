#pragma once

#include "reduce/reducers.h"

namespace kiln::detail {

/// A reducer, as `plan.h` describes them.
template <class T>
struct Product {
  using In = T;
  using Acc = typename Sum<T>::Acc;
  using Out = typename Sum<T>::Out;
  using Mode = std::nullptr_t;
  static constexpr bool uses_position = false;

  Product(int64_t /*length*/, Mode /*mode*/) {}

  KILN_HOST_DEVICE Acc identity() const { return 1; }
  KILN_HOST_DEVICE Acc load(In value, int64_t /*position*/) const { return convert<Acc>(value); }
  KILN_HOST_DEVICE Acc combine(Acc a, Acc b) const { return a * b; }
  KILN_HOST_DEVICE Out finish(Acc total) const { return convert<Out>(total); }
};

}  // namespace kiln::detail
