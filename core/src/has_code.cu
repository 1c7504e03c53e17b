// Whether this build has code that a GPU can run.
#include <algorithm>
#include <array>

#include "runtime_cuda.h"

namespace kiln::detail::gpu {
namespace {

constexpr std::array built_for = {__CUDA_ARCH_LIST__};  // 900 for 9.0

__global__ void empty_kernel() {}

}  // namespace

std::string why_no_code(Device device) {
  const Properties& gpu = properties(device);
  const int capability = gpu.compute_capability;
  const auto serves = [&](int code) { return code / 100 == capability / 10 && code / 10 <= capability; };
  if (std::any_of(built_for.begin(), built_for.end(), serves)) return {};

  // Older code runs if it is there as PTX that the driver can read. Only the driver knows, and asking makes a context.
  const DeviceScope scope(device);
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, empty_kernel);
  ignore(status);
  if (status == cudaSuccess || status == cudaErrorMemoryAllocation) return {};
  std::string codes;
  for (const int code : built_for) codes += concat(codes.empty() ? "" : ", ", code / 100, '.', code / 10 % 10);
  return concat(device, " (", gpu.name, ") has compute capability ", capability / 10, '.', capability % 10,
                ", but kiln was built for ", codes, ": ", cudaGetErrorString(status),
                capability < 75 ? ". kiln needs 7.5 or more"
                                : concat(". Configure it with -DCMAKE_CUDA_ARCHITECTURES=", capability));
}

}  // namespace kiln::detail::gpu
