// Lowers what kiln learns of the GPU. kiln asks the driver for no more shared memory than it believes a block can have,
// so a launch that would not fit on the smaller GPU fails on this one too.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

struct Limits {
  int compute_capability, multiprocessors;
  size_t shared_kib;
};
constexpr Limits limits = {KILN_SMALLER_GPU};

// The user's cache may hold machine code for the smaller GPU, which this one cannot run.
// NOLINTNEXTLINE(concurrency-mt-unsafe): it runs while the library is loaded
[[maybe_unused]] const int has_own_cache = setenv("KILN_CACHE_DIR", KILN_BUILD_CACHE, 0);

}  // namespace

// CUDA 12's header renames the function with a macro, which has to be expanded before the prefix is added.
#define KILN_JOINED(prefix, name) prefix##name
#define KILN_PREFIXED(prefix, name) KILN_JOINED(prefix, name)

// NOLINTBEGIN(readability-identifier-naming): the linker's names
extern "C" {

cudaError_t KILN_PREFIXED(__real_, cudaGetDeviceProperties)(cudaDeviceProp* gpu, int index);
cudaError_t KILN_PREFIXED(__wrap_, cudaGetDeviceProperties)(cudaDeviceProp* gpu, int index) {
  const cudaError_t status = KILN_PREFIXED(__real_, cudaGetDeviceProperties)(gpu, index);
  if (status != cudaSuccess) return status;
  const int capability = std::min(gpu->major * 10 + gpu->minor, limits.compute_capability);
  gpu->major = capability / 10;
  gpu->minor = capability % 10;
  gpu->multiProcessorCount = std::min(gpu->multiProcessorCount, limits.multiprocessors);
  gpu->sharedMemPerBlockOptin = std::min(gpu->sharedMemPerBlockOptin, limits.shared_kib * 1024);
  const std::string name = gpu->name;
  std::snprintf(gpu->name, sizeof(gpu->name), "%s, held to %d.%d", name.c_str(), gpu->major, gpu->minor);
  return status;
}

/// NVRTC still makes machine code for the smaller GPU, and so refuses what that lacks. But kiln is given the PTX, which
/// the driver compiles for the real one.
void* __real_dlsym(void* library, const char* name);
void* __wrap_dlsym(void* library, const char* name) {
  if (std::string_view(name) == "nvrtcGetCUBIN") name = "nvrtcGetPTX";
  if (std::string_view(name) == "nvrtcGetCUBINSize") name = "nvrtcGetPTXSize";
  return __real_dlsym(library, name);
}
}
// NOLINTEND(readability-identifier-naming)
