#pragma once

#include <cstdint>

#include "kiln/detail/host_device.h"

namespace kiln::recurrent {

/// What a kernel of either op gets. `T` is the gates' element, and `S` the state's. What a call lacks is null.
template <class T, class S>
struct Arguments {
  const T *weight, *bias;
  const uint8_t* is_within;
  T *sums, *h_before;  // saved by the forward op
  S* c_before;
  // The gradient's kernel finds or puts the gradients of these here.
  T *gates, *products;
  S *outputs, *first_h, *first_c, *last_h, *last_c;

  int steps, batch;  // their product fits too
  int first_place, step_stride, row_stride;

  /// Of the steps in the order in which the kernel takes them: where a row's values lie, counted in such rows.
  KILN_HOST_DEVICE int64_t place(int step, int row) const {
    return first_place + step * step_stride + row * row_stride;
  }
};

}  // namespace kiln::recurrent
