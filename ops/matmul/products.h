#pragma once

#include "matmul/gemm.h"

/// The ops that are one matrix product, as their kernels see them.
namespace kiln::detail {

struct ProductOp {
  const char* name;
  bool is_linear;  // its inputs are x, a weight and perhaps a bias, and not a and b
  Epilogue epilogue;

  /// The call's product, if its strides allow one.
  std::optional<Gemm> gemm_of(const Call& call) const;
  GemmOperands operands_of(const Call& call) const;
};

inline constexpr ProductOp product_ops[] = {
    {"matmul", false, Epilogue::none},
    {"matmul_wide", false, Epilogue::none},
    {"matmul_relu_grad", false, Epilogue::relu_grad},
    {"matmul_row_sums", false, Epilogue::row_sums},
    {"linear", true, Epilogue::none},
    {"linear_relu", true, Epilogue::relu},
};

/// Runs the epilogue by itself, after a library's product.
void run_epilogue(const Call& call, const Gemm& gemm, Epilogue epilogue);
void run_epilogue_on_cuda(const Call& call, const Gemm& gemm, Epilogue epilogue);

/// The side of the square of c that each block of the CUDA kernel for small products makes.
inline constexpr int small_product_tile = 32;

/// Whether it is one f32 product whose time is mostly latency.
bool is_small(const Gemm& gemm);

}  // namespace kiln::detail
