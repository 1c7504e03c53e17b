// Matrix products on cuBLASLt. It is column-major, so it is asked for c' = b' a': each matrix is then read as it lies.
#include "matmul/cublas.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>
#include <numeric>

#include "kiln/kernel/cuda_error.h"
#include "kiln/kernel/dtypes.h"
#include "matmul/library_state.h"

namespace kiln::detail {
namespace {

constexpr uint64_t max_workspace_bytes = uint64_t{32} << 20;
constexpr int epilogue_alignment = 16;  // some kernels assume it of the bias, whatever the heuristics are told

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  gpu::fail_in_library(concat("cuBLAS failed while ", doing, ": ", cublasLtGetStatusString(status)),
                       status == CUBLAS_STATUS_ALLOC_FAILED);
}

/// Owns one of the library's descriptors.
template <class Pointer, auto Create, auto Set, auto Destroy>
class Descriptor {
 public:
  template <class... Args>
  explicit Descriptor(Args... args) {
    Pointer created = nullptr;
    check(Create(&created, args...), "describing a product");
    pointer_.reset(created);
  }

  template <class Attribute, class Value>
  void set(Attribute attribute, const Value& value) {
    check(Set(get(), attribute, static_cast<const void*>(&value), sizeof(Value)), "describing a product");
  }
  Pointer get() const { return pointer_.get(); }

 private:
  struct Deleter {
    void operator()(Pointer pointer) const { Destroy(pointer); }
  };
  std::unique_ptr<std::remove_pointer_t<Pointer>, Deleter> pointer_;
};

using Operation = Descriptor<cublasLtMatmulDesc_t, cublasLtMatmulDescCreate, cublasLtMatmulDescSetAttribute,
                             cublasLtMatmulDescDestroy>;
using Layout = Descriptor<cublasLtMatrixLayout_t, cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutSetAttribute,
                          cublasLtMatrixLayoutDestroy>;
using Preference = Descriptor<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceCreate,
                              cublasLtMatmulPreferenceSetAttribute, cublasLtMatmulPreferenceDestroy>;

cudaDataType_t cuda_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    default: return CUDA_R_32F;
  }
}

cublasComputeType_t compute_type(DType dtype) {
  if (dtype == DType::f64) return CUBLAS_COMPUTE_64F;
  return dtype == DType::f32 && allow_tf32() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

DType result_dtype(const Gemm& gemm, GemmResult result) {
  return result == GemmResult::overwrite ? gemm.dtype : compute_dtype(gemm.dtype);
}

Operation describe_operation(const Gemm& gemm, bool with_bias) {
  Operation operation(compute_type(gemm.dtype), cuda_type(compute_dtype(gemm.dtype)));
  operation.set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (with_bias) {
    operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The heuristics read only the alignment of this address, and the bias may have no memory yet.
    operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{epilogue_alignment});
  }
  return operation;
}

Layout describe_matrix(const MatrixLayout& matrix, DType dtype, int64_t batch, int64_t rows, int64_t columns) {
  Layout layout(cuda_type(dtype), static_cast<uint64_t>(matrix.transposed ? rows : columns),
                static_cast<uint64_t>(matrix.transposed ? columns : rows), matrix.leading);
  if (batch > 1) {
    require(batch <= INT32_MAX, "a batch of ", batch, " matrices is more than cuBLAS takes");
    layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

/// What every matrix of the batch is aligned to.
uint32_t batch_alignment(const MatrixLayout& matrix, DType dtype) {
  return static_cast<uint32_t>(std::gcd(matrix.alignment, matrix.batch_stride * static_cast<int64_t>(size_of(dtype))));
}

/// A product that fills the GPU with short sums gains nothing from splitting them. Offered a workspace, cuBLASLt would
/// keep a counter of tiles there, and clearing that takes a launch which no neighbour can overlap.
uint64_t workspace_limit(const Gemm& gemm) {
  constexpr int64_t filling_elements = int64_t{1} << 22, short_sum = 2048;
  return gemm.batch * gemm.m * gemm.n >= filling_elements && gemm.k <= short_sum ? 0 : max_workspace_bytes;
}

Preference describe_limits(const Gemm& gemm, DType c_dtype) {
  Preference preference;
  preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit(gemm));
  // A split sum goes through the workspace, in the compute type and in a fixed order.
  preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, batch_alignment(gemm.b, gemm.dtype));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, batch_alignment(gemm.a, gemm.dtype));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, batch_alignment(gemm.c, c_dtype));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, batch_alignment(gemm.c, c_dtype));
  return preference;
}

/// Before version 12.1 the bias epilogue fails on long matrices, and on rows that lie far apart.
bool can_add_bias(const Gemm& gemm) {
  return gemm.bias_alignment >= epilogue_alignment && gemm.dtype != DType::f64 && gemm.m > 1 && gemm.n > 1 &&
         cublasLtGetVersion() >= 120100;
}

struct Plan {
  bool adds_bias;
  Operation operation;
  Layout a, b, c;
  cublasLtMatmulHeuristicResult_t choice = {};
};

class Cublas {
 public:
  Cublas() { check(cublasLtCreate(&handle_), "starting"); }

  cublasLtHandle_t handle() const { return handle_; }

  Plan& plan_for(const Gemm& gemm, DType c_dtype) {
    const Key key = key_of(gemm, c_dtype);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;

    std::optional<Plan> plan;
    if (can_add_bias(gemm)) plan = try_plan(gemm, c_dtype, true);
    if (!plan) plan = try_plan(gemm, c_dtype, false);
    if (!plan) {
      gpu::fail_in_library(concat("cuBLAS has no algorithm for ", gemm.batch, " products of [", gemm.m, ", ", gemm.k,
                                  "] by [", gemm.k, ", ", gemm.n, "] in ", gemm.dtype),
                           false);
    }
    return plans_.emplace(key, std::move(*plan)).first->second;
  }

 private:
  using Key = std::array<int64_t, 20>;

  static Key key_of(const Gemm& gemm, DType c_dtype) {
    Key key{gemm.batch,
            gemm.m,
            gemm.n,
            gemm.k,
            gemm.bias_alignment,
            cuda_type(gemm.dtype),
            cuda_type(c_dtype),
            compute_type(gemm.dtype)};
    size_t next = 8;
    for (const MatrixLayout& matrix : {gemm.a, gemm.b, gemm.c}) {
      key[next++] = matrix.leading;
      key[next++] = matrix.batch_stride;
      key[next++] = static_cast<int64_t>(matrix.transposed);
      key[next++] = matrix.alignment;
    }
    return key;
  }

  std::optional<Plan> try_plan(const Gemm& gemm, DType c_dtype, bool with_bias) const {
    Plan plan{with_bias, describe_operation(gemm, with_bias),
              describe_matrix(gemm.a, gemm.dtype, gemm.batch, gemm.m, gemm.k),
              describe_matrix(gemm.b, gemm.dtype, gemm.batch, gemm.k, gemm.n),
              describe_matrix(gemm.c, c_dtype, gemm.batch, gemm.m, gemm.n)};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, plan.operation.get(), plan.b.get(), plan.a.get(), plan.c.get(),
                                       plan.c.get(), describe_limits(gemm, c_dtype).get(), 1, &plan.choice, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choosing an algorithm");
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return {};
    return plan;
  }

  cublasLtHandle_t handle_ = nullptr;
  std::map<Key, Plan> plans_;
};

Plan& find_plan(Device device, const Gemm& gemm, DType c_dtype) {
  const gpu::DeviceScope scope(device);
  return gpu::with_room([&]() -> Plan& { return library_state<Cublas>(device).plan_for(gemm, c_dtype); });
}

bool has_terms(const Gemm& gemm) { return gemm.batch > 0 && gemm.m > 0 && gemm.n > 0 && gemm.k > 0; }

GemmResult result_of(const Call& call, const Gemm& gemm) {
  return call.output().dtype() == gemm.dtype ? GemmResult::overwrite : GemmResult::overwrite_wide;
}

const bool registered = add_gemm_kernels({
    "cublas",
    DeviceType::cuda,
    [](const Call& call, const Gemm& gemm) { return cublas_workspace(call, gemm, result_of(call, gemm)); },
    [](const Call& call, const Gemm& gemm, const GemmOperands& operands) {
      cublas_multiply(call, gemm, result_of(call, gemm), operands, 0);
    },
});

}  // namespace

size_t cublas_workspace(const Call& call, const Gemm& gemm, GemmResult result) {
  if (!has_terms(gemm)) return 0;
  return find_plan(call.device(), gemm, result_dtype(gemm, result)).choice.workspaceSize;
}

void cublas_multiply(const Call& call, const Gemm& gemm, GemmResult result, const GemmOperands& operands,
                     size_t workspace_offset) {
  const DType c_dtype = result_dtype(gemm, result);
  bool adds_to_c = result == GemmResult::add_wide;
  if (!has_terms(gemm)) {
    if (!adds_to_c) fill_with_bias(call, gemm, c_dtype, operands);
    return;
  }

  Plan& plan = find_plan(call.device(), gemm, c_dtype);
  const Cublas& cublas = library_state<Cublas>(call.device());
  if (plan.adds_bias) {
    plan.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
  } else if (operands.bias != nullptr) {
    fill_with_bias(call, gemm, c_dtype, operands);
    adds_to_c = true;
  }

  const auto queue = [&]<class Scale>(Scale alpha) {
    const Scale beta = adds_to_c ? 1 : 0;
    check(cublasLtMatmul(cublas.handle(), plan.operation.get(), &alpha, operands.b, plan.b.get(), operands.a,
                         plan.a.get(), &beta, operands.c, plan.c.get(), operands.c, plan.c.get(), &plan.choice.algo,
                         call.scratch() + workspace_offset, call.scratch_bytes() - workspace_offset,
                         cuda::stream_of(call)),
          "multiplying");
  };
  const auto multiply = [&] { gemm.dtype == DType::f64 ? queue(1.0) : queue(1.0F); };
  if (!adds_to_c) return gpu::with_room(multiply);
  try {
    multiply();
  } catch (const OutOfMemory&) {  // part of the product may have been added, so this call cannot be tried again
    gpu::release_cached_memory();
    throw;
  }
}

}  // namespace kiln::detail
