#pragma once

#include <cstdint>

#include "kiln/tensor.h"

/// What the tape holds of a call's results. `first_entry` is the number that the tape had reached when the call began.
namespace kiln::detail {

/// Detaches each result whose backward pass has run already.
void detach_spent(const TensorList& results, uint64_t first_entry);

/// The tensors that the call's entries keep for the results' backward pass.
TensorList kept_for(const TensorList& results, uint64_t first_entry);

}  // namespace kiln::detail
