#pragma once

#include <optional>

#include "kiln/kernel/elementwise.h"

namespace kiln::detail {

inline constexpr const char* nvrtc_kernel_name = "nvrtc";

/// Runs a loop on the CPU through one functor.
using LoopFunction = void (*)(const ElementwiseLoop&);

/// Notes the functor of a new op, and gives it a kernel through NVRTC unless it has a precompiled one.
void attach_functor(const Op& op, const FunctorText& functor, LoopFunction run);

/// For an op that has a functor.
LoopFunction loop_function_of(const Op& op);

/// The CUDA kernel that compiles the functor at first use; none in a build without CUDA.
std::optional<Kernel> nvrtc_kernel(const FunctorText& functor);

}  // namespace kiln::detail
