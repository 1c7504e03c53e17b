#pragma once

#include <string>
#include <vector>

#include "kiln/detail/runtime_compile.h"

namespace kiln::detail::rtc {

/// The NVRTC library. It is opened, not linked, so that kiln runs without it; and it is never closed.
class Nvrtc {
 public:
  /// Opens the first of these files that it can; an error if there is none.
  explicit Nvrtc(const std::vector<std::string>& files);

  /// The file that KILN_NVRTC names, or else the usual ones.
  static std::vector<std::string> usual_files();

  /// Differs between releases.
  const std::string& version() const { return version_; }
  /// The toolkit's folder of headers.
  const std::string& headers() const { return headers_; }
  /// The option that gives code for this compute capability.
  std::string architecture_option(int compute_capability) const;
  /// Machine code for a real architecture, PTX for a virtual one. After it, each behind a NUL, come the symbols of the
  /// source's expressions, which so are cached with it.
  std::string compile(const Source& source, int compute_capability) const;

 private:
  template <class... Arguments>
  int try_call(const char* function, Arguments... arguments) const;
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const;
  std::string read(void* program, const char* get_size, const char* get_bytes) const;

  void* library_ = nullptr;
  std::string version_, headers_;
  std::vector<int> architectures_;
};

}  // namespace kiln::detail::rtc
