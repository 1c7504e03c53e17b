#pragma once

#include <functional>

#include "kiln/kernel/op.h"

namespace kiln::timing {

/// By the wall clock.
double seconds_of(const std::function<void()>& work);

/// The median time of one launch; on a GPU, inside a graph. The launches rotate among as many sets of operands, from
/// `make_inputs`, as it takes to miss the caches.
double seconds_per_call(const Op& op, const Kernel& kernel, const std::function<TensorList()>& make_inputs,
                        const Attrs& attrs);

}  // namespace kiln::timing
