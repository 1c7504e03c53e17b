#include <cublasLt.h>
#include <cuda_runtime_api.h>
#ifdef KILN_WITH_CUDNN
#include <cudnn.h>
#endif

#include <charconv>
#include <map>
#include <string_view>
#include <utility>

#include "launches.h"

namespace kiln::test {
namespace {

std::set<LaunchKind> launches;
Skipped skipped = Skipped::none;

/// It is filled before `main`.
std::map<const void*, std::string>& function_names() {
  static std::map<const void*, std::string> names;
  return names;
}

/// A mangled name opens with its namespaces and the function, each after its length. An unnamed namespace has its
/// file's name, which tells functions of one name apart.
std::string name_in_symbol(std::string_view symbol) {
  symbol.remove_prefix(symbol.find_first_of("123456789"));
  std::string name;
  while (true) {
    size_t length = 0;
    symbol.remove_prefix(std::from_chars(symbol.begin(), symbol.end(), length).ptr - symbol.begin());
    if (length == 0) return name;
    name.append(name.empty() ? "" : "::").append(symbol.substr(0, length));
    symbol.remove_prefix(length);
  }
}

void note_launch(const void* instance, dim3 blocks, dim3 threads) {
  launches.insert({instance, threads.x * threads.y * threads.z, blocks.x > 1 || blocks.y > 1 || blocks.z > 1});
}

}  // namespace

std::set<LaunchKind> take_launches() { return std::exchange(launches, {}); }

const std::string& function_name(const void* instance) { return function_names().at(instance); }

std::set<std::string> all_function_names() {
  std::set<std::string> names;
  for (const auto& [instance, name] : function_names()) names.insert(name);
  return names;
}

void skip_launches(Skipped which) { skipped = which; }

// NOLINTBEGIN(readability-identifier-naming): the linker's names
extern "C" {

/// nvcc's code calls this for each instance when the program starts.
void __wrap___cudaRegisterFunction(void** file, const char* instance, char* symbol, const char* name, int thread_limit,
                                   uint3* thread, uint3* block, dim3* threads, dim3* blocks, int* warp_size);
decltype(__wrap___cudaRegisterFunction) __real___cudaRegisterFunction;
void __wrap___cudaRegisterFunction(void** file, const char* instance, char* symbol, const char* name, int thread_limit,
                                   uint3* thread, uint3* block, dim3* threads, dim3* blocks, int* warp_size) {
  if (!std::string_view(symbol).ends_with("Ev")) function_names()[instance] = name_in_symbol(symbol);
  __real___cudaRegisterFunction(file, instance, symbol, name, thread_limit, thread, block, threads, blocks, warp_size);
}

decltype(cudaLaunchKernel) __real_cudaLaunchKernel;
cudaError_t __wrap_cudaLaunchKernel(const void* instance, dim3 blocks, dim3 threads, void** arguments,
                                    size_t shared_bytes, cudaStream_t stream) {
  note_launch(instance, blocks, threads);
  if (skipped == Skipped::all) return cudaSuccess;
  return __real_cudaLaunchKernel(instance, blocks, threads, arguments, shared_bytes, stream);
}

decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* instance, void** arguments) {
  note_launch(instance, config->gridDim, config->blockDim);
  return skipped == Skipped::all ? cudaSuccess : __real_cudaLaunchKernelExC(config, instance, arguments);
}

decltype(cublasLtMatmul) __real_cublasLtMatmul;
cublasStatus_t __wrap_cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t product, const void* alpha,
                                     const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                                     cublasLtMatrixLayout_t of_b, const void* beta, const void* c,
                                     cublasLtMatrixLayout_t of_c, void* d, cublasLtMatrixLayout_t of_d,
                                     const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                                     cudaStream_t stream) {
  if (skipped != Skipped::none) return CUBLAS_STATUS_SUCCESS;
  return __real_cublasLtMatmul(handle, product, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, algorithm, workspace,
                               workspace_bytes, stream);
}

#ifdef KILN_WITH_CUDNN
decltype(cudnnBackendExecute) __real_cudnnBackendExecute;
cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                         cudnnBackendDescriptor_t arguments) {
  return skipped != Skipped::none ? CUDNN_STATUS_SUCCESS : __real_cudnnBackendExecute(handle, plan, arguments);
}
#endif
}
// NOLINTEND(readability-identifier-naming)

}  // namespace kiln::test
