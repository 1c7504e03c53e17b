#pragma once

#include "kiln/tensor.h"

/// All the steps of one direction of an LSTM's or a GRU's layer, as one op, and their gradient as another:
///
///   recurrent_steps       (gates, weight, bias, is_within, h, c)
///                           -> (outputs, sums, h_before, last_h, c_before, last_c)
///   recurrent_steps_grad  (sums, weight, memory_before, is_within, doutputs, dlast_h, dlast_c)
///                           -> (dgates, dh, and an LSTM's dc or a GRU's dproducts)
///
/// `gates` is the input's part of the 4 gates of an LSTM or the 3 of a GRU, [steps, batch, gates * hidden]. Each step
/// adds the product of `weight` and the last h, and for a GRU the optional `bias`. Only an LSTM has a c. Where the
/// optional `is_within` [steps, batch] is false, the state stays as it is. The state may be f32 beside 16-bit gates.
///
/// The gradient reads each step's four `sums` (see ops/recurrent/cell.h) and the memory before it, which is an LSTM's c
/// or a GRU's h. The weight's gradient is then one product for all steps, with `h_before`.
namespace kiln::detail {

struct RecurrentAttrs {
  bool batch_first = false;  ///< Whether the batch comes before the steps, in every tensor that has both.
  bool from_end = false;
  bool saves = true;  ///< If not, `sums`, `h_before` and `c_before` are empty.
};

/// Whether the op takes these operands, and is faster than the steps in other ops. `state` is {h, c} or {h}.
bool suits_recurrent_steps(const Tensor& gates, const Tensor& weight, const TensorList& state, bool batch_first);

/// Calls `recurrent_steps`. It gives each step's output, and replaces `state` by the last one.
Tensor recurrent_steps(const Tensor& gates, const Tensor& weight, const Tensor& bias, const Tensor& is_within,
                       RecurrentAttrs attrs, TensorList& state);

}  // namespace kiln::detail
