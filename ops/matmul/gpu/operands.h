#pragma once

#include "matmul/gemm.h"
#include "matmul/gpu/arguments.h"

/// How the host describes a product to kiln's own CUDA kernels.
namespace kiln::detail::product {

/// Whether it is one product, with a contiguous c, in which an int holds each offset.
bool fits_arguments(const Gemm& gemm);

/// Whether it is an f32 product whose time is mostly latency.
bool is_small(const Gemm& gemm);

Loads loads_of_a(const Gemm& gemm);
Loads loads_of_b(const Gemm& gemm);

/// Those of a call whose terms are not split.
Arguments arguments_of(const Call& call, const Gemm& gemm);

}  // namespace kiln::detail::product
