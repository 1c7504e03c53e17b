#pragma once

#include <cuda.h>

namespace kiln::detail::gpu {

/// The driver's functions for which the runtime of CUDA 12.0 has no twin. They are found by name, since a program that
/// linked to the driver would not start where there is none.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuCtxGetCurrent) get_context;
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuLibraryLoadData) load_library;
  decltype(&cuLibraryGetKernel) get_kernel;
  decltype(&cuKernelGetFunction) get_function;
  decltype(&cuFuncGetAttribute) get_attribute;
  decltype(&cuFuncSetAttribute) set_attribute;
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuTensorMapEncodeIm2col) encode_pixel_map;
};

/// Only where there is a GPU.
const Driver& driver();

/// As `cuda::check`, for the driver's statuses.
void check_driver(CUresult status, const char* doing);

}  // namespace kiln::detail::gpu
