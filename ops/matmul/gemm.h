#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kiln/detail/epilogue.h"
#include "kiln/kernel/op.h"

namespace kiln::detail {

/// How a batch of matrices lies in memory, in the terms that BLAS libraries take. Strides count elements.
struct MatrixLayout {
  int64_t leading = 1;  // from row to row; if transposed, from column to column
  int64_t batch_stride = 0;
  bool transposed = false;
  int alignment = 16;  // of the first element in bytes, up to 16
};

/// A batch of products c = a b, with a [m, k], b [k, n] and c [m, n], where c is never transposed.
struct Gemm {
  DType dtype;
  int64_t batch, m, n, k;
  MatrixLayout a, b, c;
  /// Of the contiguous [n] that is added to each row of c; 0 without one.
  int bias_alignment = 0;
};

struct GemmOperands {
  const void* a;
  const void* b;
  void* c;
  const void* bias = nullptr;
};

/// The layout of [..., rows, columns] as a batch of matrices, if its strides allow that.
std::optional<MatrixLayout> batch_layout(const Tensor& tensor);
/// The layout of [..., columns] as one matrix, if its strides allow that.
std::optional<MatrixLayout> rows_layout(const Tensor& tensor);

/// The ops that are one product. The inputs of each are a, b and perhaps a bias; `linear` takes b transposed.
inline constexpr const char* product_ops[] = {"matmul", "matmul_wide", "linear"};

/// The product that a call of one of them is, if its strides allow one.
std::optional<Gemm> gemm_of(const Call& call);
GemmOperands operands_of(const Call& call);

/// A library that multiplies matrices on one type of device.
struct GemmLibrary {
  const char* name;
  DeviceType device;
  size_t (*scratch)(const Call&, const Gemm&);
  void (*run)(const Call&, const Gemm&, const GemmOperands&);
};

/// Gives each of the `product_ops` two kernels: one of the library's name that reads operands where they lie, and one
/// with "_copying" after it for strides that no library takes.
bool add_gemm_kernels(const GemmLibrary& library);

/// Lets `linear` and `matmul` take an epilogue on a type of device, and `matmul` also sum each row of a.
bool add_product_host(DeviceType device, EpilogueHost host);

}  // namespace kiln::detail
