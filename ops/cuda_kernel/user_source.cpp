#include "cuda_kernel/user_source.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "kiln/detail/functor_source.h"

namespace kiln::detail {
namespace {

/// It comes before the source. nvcc gives these names too without being asked.
constexpr const char* prelude = R"(#pragma once
#define long long long  // for int64_t, which the toolkit's headers declare again, as this
#include <elementwise/nvrtc_std.cuh>
#undef long
#undef INT32_MAX
#define INT32_MAX INT_MAX
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_PI 3.14159265358979323846
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
template <class Kernel> __global__ void kiln_signature() {}
)";

constexpr const char* float_limits = R"(#pragma once
#define FLT_EPSILON 0x1p-23F
#define FLT_MAX 0x1.fffffep127F
#define FLT_MIN 0x1p-126F
#define DBL_EPSILON 0x1p-52
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
)";

/// NVRTC has no such headers, but has built in what a kernel wants of them.
constexpr const char* needless_headers[] = {
    "assert.h", "cassert",  "climits",  "cstdio",  "cstdlib",  "cuda.h",         "limits.h",
    "math.h",   "stddef.h", "stdint.h", "stdio.h", "stdlib.h", "cuda_runtime.h", "device_launch_parameters.h"};

/// Those of "-I" options.
std::vector<std::string> include_folders(const std::vector<std::string>& options) {
  std::vector<std::string> folders;
  for (const std::string& option : options) {
    for (const std::string_view flag : {"-I=", "-I ", "-I", "--include-path="}) {
      if (!option.starts_with(flag)) continue;
      folders.push_back(option.substr(flag.size()));
      break;
    }
  }
  return folders;
}

}  // namespace

std::string read_source_file(const std::string& path) {
  std::error_code ignored;
  std::ifstream in(path, std::ios::binary);
  require(in.is_open() && std::filesystem::is_regular_file(path, ignored), "cannot read the file ", path);
  return {std::istreambuf_iterator<char>(in), {}};
}

UserSource::UserSource(std::string text, const std::string& file, const std::string& kernel,
                       const std::vector<std::string>& options)
    : headers_(device_headers().begin(), device_headers().end()) {
  require(text.find('\0') == std::string::npos, "the source holds a NUL, as UTF-16 does. Save it as UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // a byte order mark
  note_includes(text, file, include_folders(options));
  for (const auto& [name, contents] : included_) headers_.push_back({name.c_str(), contents.c_str()});
  for (const char* name : needless_headers) headers_.push_back({name, ""});
  headers_.insert(headers_.end(),
                  {{"kiln/prelude.h", prelude}, {"float.h", float_limits}, {"cfloat", "#include <float.h>\n"}});
  source_ = {std::move(text), headers_, options, file, {kernel, concat("kiln_signature<decltype(&", kernel, ")>")}};
  const std::string toolkit = "-I" + rtc::toolkit_headers();  // CUDA 13 has its C++ libraries in a subfolder
  source_.options.insert(source_.options.end(), {"--pre-include=kiln/prelude.h", toolkit, toolkit + "/cccl"});
}

// NVRTC finds the user's headers itself. But the caches know code only by what NVRTC is handed, and must miss when one
// of those changes. So they are handed over too, under names that nothing includes.
void UserSource::note_includes(const std::string& text, const std::string& file,
                               const std::vector<std::string>& folders) {
  namespace fs = std::filesystem;
  std::vector<fs::path> places(folders.begin(), folders.end());
  places.push_back(fs::path(file).parent_path());
  for (size_t at = text.find("include"); at != std::string::npos; at = text.find("include", at + 1)) {
    const size_t open = text.find_first_not_of(" \t", at + 7);
    if (open == std::string::npos || (text[open] != '"' && text[open] != '<')) continue;
    const std::string name = text.substr(open + 1, text.find_first_of("\">\n", open + 1) - open - 1);
    for (const fs::path& place : places) {
      std::error_code ignored;
      if (!fs::is_regular_file(place / name, ignored)) continue;
      const std::string key = "contents of " + fs::canonical(place / name, ignored).string();
      if (std::ranges::any_of(included_, [&](const auto& known) { return known.first == key; })) continue;
      note_includes(included_.emplace_back(key, read_source_file(place / name)).second, place / name, folders);
    }
  }
}

}  // namespace kiln::detail
