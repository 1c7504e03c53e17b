#pragma once

#include <list>
#include <string>
#include <vector>

#include "kiln/detail/runtime_compile.h"

namespace kiln::detail {

/// A user's CUDA source, with what NVRTC needs to compile it as nvcc would. Its expressions are the kernel, and then a
/// template's instance whose argument is the kernel's type.
class UserSource {
 public:
  UserSource(std::string text, const std::string& file, const std::string& kernel,
             const std::vector<std::string>& options);
  UserSource(const UserSource&) = delete;
  UserSource& operator=(const UserSource&) = delete;

  const rtc::Source& get() const { return source_; }

 private:
  void note_includes(const std::string& text, const std::string& file, const std::vector<std::string>& folders);

  std::list<std::pair<std::string, std::string>> included_;  // a name and a text
  std::vector<rtc::Header> headers_;
  rtc::Source source_;
};

/// An error if it cannot be read.
std::string read_source_file(const std::string& path);

}  // namespace kiln::detail
