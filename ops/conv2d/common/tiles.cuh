#pragma once

#include "conv2d/common/cells.cuh"
#include "conv2d/common/tiles.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail::conv {

/// As `with_floating`, for kernels that sum in f32 and so do not take f64.
template <class Body>
void with_f32_sums(DType dtype, const Body& body) {
  with_floating(dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) body.template operator()<T>();
  });
}

}  // namespace kiln::detail::conv
