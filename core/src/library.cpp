#include "kiln/library.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

#include "kiln/kernel/require.h"
#include "registration.h"

namespace kiln {
namespace {

using detail::Registration;

constexpr const char* landmark = "_ZN4kiln7all_opsEv";  // every libkiln has it

/// The loaded file that holds `address`.
Dl_info file_of(const void* address) {
  Dl_info file{};
  dladdr(address, &file);
  return file;
}

Dl_info own_file() { return file_of(landmark); }

void* open_library(const std::string& function, const std::string& path, Registration& registration) {
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(path, error);  // dlopen would search for a bare name
  require_in(function, !error, error.message());
  Registration* const outer = std::exchange(Registration::current(), &registration);
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  Registration::current() = outer;
  if (handle != nullptr) return handle;
  const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
  const bool is_about_kiln = reason.find("libkiln") != std::string::npos || reason.find("4kiln") != std::string::npos;
  fail(function, ": ", reason, is_about_kiln ? detail::concat(". Build it against ", own_file().dli_fname) : "");
}

/// Another libkiln has its own registry and allocators, and maybe another layout of Tensor.
void check_link(void* handle, Registration& registration) {
  const void* const found = dlsym(handle, landmark);
  if (found != nullptr && file_of(found).dli_fbase == own_file().dli_fbase) return;
  registration.errors.push_back(detail::concat("it is linked to ",
                                               found != nullptr ? file_of(found).dli_fname : "no libkiln",
                                               ", but this process uses ", own_file().dli_fname));
}

}  // namespace

std::vector<const Op*> load_library(const std::string& path) {
  static std::recursive_mutex mutex;
  static std::map<void*, Registration> loaded;  // a library's initialisers run only once
  const std::lock_guard lock(mutex);
  const std::string function = "load_library: " + path;
  Registration fresh;
  void* const handle = open_library(function, path, fresh);
  const auto [entry, is_new] = loaded.emplace(handle, std::move(fresh));
  Registration& registration = entry->second;
  if (is_new) {
    check_link(handle, registration);
    registration.check_kernels();
    if (!registration.errors.empty()) registration.undo();
    std::ranges::sort(registration.ops, {}, &Op::name);
  }
  std::string errors;
  for (const std::string& error : registration.errors) errors += "\n  " + error;
  require_in(function, errors.empty(), "nothing was registered. Rebuild it, and load it in a new process", errors);
  return registration.ops;
}

}  // namespace kiln
