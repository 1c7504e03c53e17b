#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "kiln/detail/gpu.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/kernel/cuda_error.h"

namespace kiln::detail::rtc {

#if CUDART_VERSION >= 12080
Function load(const Source& source, Device device, const char* kernel) {
  const std::string& code = compile(source, gpu::properties(device).compute_capability);
  gpu::activate(device);

  // A library belongs to no context, so one serves every GPU that its code is for.
  static auto* const mutex = new std::mutex;
  static auto* const libraries = new std::map<const std::string*, cudaLibrary_t>;
  const std::lock_guard lock(*mutex);
  if (!libraries->contains(&code)) {
    cudaLibrary_t library = nullptr;
    cuda::check(cudaLibraryLoadData(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
                "loading code that NVRTC compiled");
    libraries->emplace(&code, library);
  }
  cudaKernel_t handle = nullptr;
  cuda::check(cudaLibraryGetKernel(&handle, libraries->at(&code), kernel), "finding a kernel that NVRTC compiled");
  // Loading is lazy. Asking about the kernel finishes it here, and not in a launch that is being captured.
  cudaFuncAttributes attributes{};
  cuda::check(cudaFuncGetAttributes(&attributes, static_cast<const void*>(handle)),
              "preparing a kernel that NVRTC compiled");
  return {handle, attributes.maxThreadsPerBlock, attributes.sharedSizeBytes};
}
#else
Function load(const Source& /*source*/, Device /*device*/, const char* /*kernel*/) {
  fail("loading code that NVRTC compiled needs a kiln built with CUDA 12.8 or later");
}
#endif

void launch(Function function, unsigned blocks, unsigned threads, void** arguments, const Stream& stream) {
  launch(function, {{blocks, 1, 1}, {threads, 1, 1}, 0}, arguments, stream);
}

void launch(Function function, const Grid& grid, void** arguments, const Stream& stream) {
  const dim3 blocks(grid.blocks[0], grid.blocks[1], grid.blocks[2]);
  const dim3 threads(grid.threads[0], grid.threads[1], grid.threads[2]);
  cuda::check(cudaLaunchKernel(function.handle, blocks, threads, arguments, grid.shared_bytes,
                               static_cast<cudaStream_t>(stream.handle())),
              "launching a kernel that NVRTC compiled");
}

void allow_shared_bytes(Function function, Device device, size_t bytes) {
  gpu::activate(device);
  cuda::check(
      cudaFuncSetAttribute(function.handle, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
      "giving shared memory to a kernel that NVRTC compiled");
}

}  // namespace kiln::detail::rtc
