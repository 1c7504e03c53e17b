#include "nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "kiln/kernel/require.h"

#ifdef KILN_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace kiln::detail::rtc {
namespace {

std::filesystem::path file_of(void* library) {
  Dl_info info{};
  std::error_code ignored;
  return dladdr(dlsym(library, "nvrtcVersion"), &info) != 0 ? std::filesystem::canonical(info.dli_fname, ignored) : "";
}

}  // namespace

// NVRTC's functions take only pointers and ints, and return 0 for success. Calling them so needs no CUDA header, and
// lets a build without CUDA test the code that it would generate.
template <class... Arguments>
int Nvrtc::try_call(const char* function, Arguments... arguments) const {
  void* const address = dlsym(library_, function);
  require(address != nullptr, "the library that was opened as NVRTC has no function ", function);
  return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
}

template <class... Arguments>
void Nvrtc::call(const char* function, Arguments... arguments) const {
  const int status = try_call(function, arguments...);
  require(status == 0, function, " failed with status ", status);
}

std::vector<std::string> Nvrtc::usual_files() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): kiln never changes the environment
  if (const char* chosen = std::getenv("KILN_NVRTC"); chosen != nullptr && *chosen != '\0') return {chosen};
#ifdef KILN_WITH_CUDA
  return {concat("libnvrtc.so.", CUDART_VERSION / 1000)};  // the driver may not load the code of a later one
#else
  return {"libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"};
#endif
}

Nvrtc::Nvrtc(const std::vector<std::string>& files) {
  std::string reasons;
  for (const std::string& file : files) {
    library_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library_ != nullptr) break;
    reasons += concat(reasons.empty() ? "" : "; ", dlerror());  // NOLINT(concurrency-mt-unsafe): per thread
  }
  require(library_ != nullptr, "NVRTC, the CUDA Toolkit's run-time compiler, cannot be opened (", reasons,
          "). Install it, or set KILN_NVRTC to the path of libnvrtc.so");

  int major = 0, minor = 0, count = 0;
  call("nvrtcVersion", &major, &minor);
  call("nvrtcGetNumSupportedArchs", &count);
  architectures_.resize(count);
  call("nvrtcGetSupportedArchs", architectures_.data());
  std::sort(architectures_.begin(), architectures_.end());

  const std::filesystem::path file = file_of(library_);
  version_ = concat(major, '.', minor, ' ', file.filename().string());  // only the file's name has the patch level
  headers_ = file.parent_path().parent_path() / "include";
  // NVRTC opens this by name, and would not look beside itself.
  dlopen((file.parent_path() / concat("libnvrtc-builtins.so.", major, '.', minor)).c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::string Nvrtc::architecture_option(int compute_capability) const {
  const auto above = std::upper_bound(architectures_.begin(), architectures_.end(), compute_capability);
  require(above != architectures_.begin(), "NVRTC ", version_, " cannot compile for sm_", compute_capability);
  if (above[-1] == 90 && compute_capability == 90) return "-arch=sm_90a";  // with the instructions that only it has
  return concat(above[-1] == compute_capability ? "-arch=sm_" : "-arch=compute_", above[-1]);
}

std::string Nvrtc::read(void* program, const char* get_size, const char* get_bytes) const {
  size_t size = 0;
  call(get_size, program, &size);
  std::string bytes(size, '\0');
  if (size > 0) call(get_bytes, program, bytes.data());
  return bytes;
}

std::string Nvrtc::compile(const Source& source, int compute_capability) const {
  const std::string architecture = architecture_option(compute_capability);
  std::vector<const char*> names, texts, options{architecture.c_str()};
  for (const Header& header : source.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  for (const std::string& option : source.options) options.push_back(option.c_str());

  void* program = nullptr;
  call("nvrtcCreateProgram", &program, source.text.c_str(), source.file.c_str(), static_cast<int>(names.size()),
       texts.data(), names.data());
  const auto destroy = [this](void** made) { try_call("nvrtcDestroyProgram", made); };
  const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);
  for (const std::string& expression : source.expressions) call("nvrtcAddNameExpression", program, expression.c_str());

  if (const int status = try_call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data())) {
    const std::string log = read(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
    fail("NVRTC failed with status ", status, " and this log:\n", log.substr(0, log.find('\0')));
  }
  std::string code = architecture.starts_with("-arch=sm_") ? read(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN")
                                                           : read(program, "nvrtcGetPTXSize", "nvrtcGetPTX");
  for (const std::string& expression : source.expressions) {
    const char* symbol = nullptr;
    call("nvrtcGetLoweredName", program, expression.c_str(), &symbol);
    code.append(1, '\0').append(symbol);
  }
  return code;
}

}  // namespace kiln::detail::rtc
