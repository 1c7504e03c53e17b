#include <map>
#include <mutex>

#include "../driver_cuda.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/runtime_compile.h"

namespace kiln::detail::rtc {
namespace {

using gpu::check_driver;
using gpu::driver;

/// A library belongs to no context, so one serves every GPU that its code is for.
CUlibrary library_of(const std::string& code) {
  static auto* const mutex = new std::mutex;
  static auto* const libraries = new std::map<const std::string*, CUlibrary>;
  const std::lock_guard lock(*mutex);
  if (const auto found = libraries->find(&code); found != libraries->end()) return found->second;
  CUlibrary library = nullptr;
  check_driver(driver().load_library(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
               "loading code that NVRTC compiled");
  return (*libraries)[&code] = library;
}

int attribute_of(CUfunction function, CUfunction_attribute name) {
  int value = 0;
  check_driver(driver().get_attribute(&value, name, function), "reading a kernel's attributes");
  return value;
}

}  // namespace

Function load(const Source& source, Device device, const char* kernel) {
  const gpu::Properties& gpu = gpu::properties(device);
  const std::string& code = compile(source, gpu.compute_capability);
  const gpu::DeviceScope scope(device);
  return gpu::with_room([&]() -> Function {
    CUkernel found = nullptr;
    check_driver(driver().get_kernel(&found, library_of(code), kernel), "finding a kernel that NVRTC compiled");
    CUfunction function = nullptr;  // getting it ends the lazy loading here, and not in a launch that is being captured
    check_driver(driver().get_function(&function, found), "preparing a kernel that NVRTC compiled");
    const int declared = attribute_of(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    check_driver(driver().set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        static_cast<int>(gpu.max_shared_bytes) - declared),
                 "giving shared memory to a kernel that NVRTC compiled");
    if (gpu.compute_capability >= 90 && attribute_of(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) > 8) {
      check_driver(driver().set_attribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
                   "allowing a cluster of more than 8 blocks");
    }
    return {function, attribute_of(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK), static_cast<size_t>(declared)};
  });
}

void launch(Function function, const Grid& grid, void** arguments, const Stream& stream, bool starts_early) {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {
      grid.blocks[0],  grid.blocks[1],        grid.blocks[2],    grid.threads[0],
      grid.threads[1], grid.threads[2],       grid.shared_bytes, static_cast<CUstream>(stream.handle()),
      &early,          starts_early ? 1U : 0U};
  gpu::with_room([&] {
    check_driver(driver().launch(&config, static_cast<CUfunction>(function.handle), arguments, nullptr),
                 "launching a kernel that NVRTC compiled");
  });
}

}  // namespace kiln::detail::rtc
