#pragma once

#include <optional>

#include "kiln/detail/functor_source.h"

namespace kiln::detail {

inline constexpr const char* nvrtc_kernel_name = "nvrtc";

/// Notes the functor of a new op, and gives it a kernel through NVRTC unless it has a precompiled one.
void attach_functor(const Op& op, const DefinedFunctor& functor);

/// Adds what every elementwise op has: inference, the CPU's kernel, and the sum of gradients over what was broadcast.
OpRecord elementwise_record(OpRecord record, const DefinedFunctor& functor);

/// An op with such a record that lives as long as the process, and that `find_op` does not know.
const Op& define_unlisted(OpRecord record, const DefinedFunctor& functor);

/// The CUDA kernel that compiles the functor at first use; none in a build without CUDA.
std::optional<Kernel> nvrtc_kernel(const FunctorText& functor);

}  // namespace kiln::detail
