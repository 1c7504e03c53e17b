#include "driver_cuda.h"

#include <dlfcn.h>

#include "kiln/kernel/require.h"

namespace kiln::detail::gpu {
namespace {

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  require(library != nullptr, "the NVIDIA driver's libcuda.so.1 cannot be opened");
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    require(function != nullptr, "the NVIDIA driver has no ", name, ": kiln needs one for CUDA 12.0 or later");
  };
  Driver found{};
  find(found.error_string, "cuGetErrorString");
  find(found.get_context, "cuCtxGetCurrent");
  find(found.set_context, "cuCtxSetCurrent");
  find(found.load_library, "cuLibraryLoadData");
  find(found.get_kernel, "cuLibraryGetKernel");
  find(found.get_function, "cuKernelGetFunction");
  find(found.get_attribute, "cuFuncGetAttribute");
  find(found.set_attribute, "cuFuncSetAttribute");
  find(found.launch, "cuLaunchKernelEx");
  find(found.encode_tensor_map, "cuTensorMapEncodeTiled");
  find(found.encode_pixel_map, "cuTensorMapEncodeIm2col");
  return found;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check_driver(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  const std::string message = concat("CUDA failed while ", doing, ": ", text != nullptr ? text : "unknown error");
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Error(message);
}

}  // namespace kiln::detail::gpu
