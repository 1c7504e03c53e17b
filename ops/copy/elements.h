#pragma once

#include <vector>

#include "kiln/kernel/elementwise.h"

namespace kiln {
namespace functors {
KILN_FUNCTOR(Identity, numeric, (T x), { return x; });
}

namespace detail {

/// For kernels that only move data: copies `source`, a tensor or a number, into `out` on the call's device, with
/// broadcasting, any strides and conversion.
void copy_elements(const Call& call, const Tensor& out, const Operand& source);
void copy_elements_on_cuda(const Call& call, const ElementwiseLoop& loop);
/// Launches a tiled copy, if the loop transposes its innermost dimension and keeps its dtype.
bool try_transposing_on_cuda(const Call& call, const ElementwiseLoop& loop);

/// A kernel for each device from one function that calls `copy_elements`.
std::vector<Kernel> copying_kernels(void (*run)(const Call&));

}  // namespace detail
}  // namespace kiln
