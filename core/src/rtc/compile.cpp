#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "disk_cache.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/kernel/require.h"
#include "nvrtc.h"

namespace kiln::detail::rtc {
namespace {

std::atomic<int64_t> compilations = 0;

/// If opening fails, the next call tries again.
const Nvrtc& nvrtc() {
  static const auto* const instance = new Nvrtc(Nvrtc::usual_files());
  return *instance;
}

/// Each has its own lock, so that different sources compile side by side, and the same one only once.
struct Entry {
  std::mutex mutex;
  std::optional<std::string> code;
};

Entry& entry_for(const std::string& key) {
  static auto* const mutex = new std::mutex;
  static auto* const entries = new std::map<std::string, Entry>;
  const std::lock_guard lock(*mutex);
  return (*entries)[key];
}

/// All that the code depends on. No part holds a NUL.
std::string key_of(const Source& source, int compute_capability) {
  std::string key = concat(nvrtc().version(), '\0', nvrtc().architecture_option(compute_capability), '\0', source.file,
                           '\0', source.text);
  for (const std::string& option : source.options) key += concat('\0', "option ", option);
  for (const Header& header : source.headers) key += concat('\0', "header ", header.name, '\0', header.text);
  for (const std::string& expression : source.expressions) key += concat('\0', "expression ", expression);
  return key;
}

}  // namespace

std::string why_unavailable() {
  try {
    nvrtc();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

const std::string& compile(const Source& source, int compute_capability) {
  Source whole = source;
  whole.options.insert(whole.options.begin(), {"-std=c++20", "-default-device", "-device-int128"});
  const std::string key = key_of(whole, compute_capability);
  Entry& entry = entry_for(key);
  const std::lock_guard lock(entry.mutex);
  if (entry.code) return *entry.code;
  const DiskCache disk(DiskCache::usual_folder());
  entry.code = disk.read(key);
  if (entry.code) return *entry.code;
  ++compilations;
  const std::string& code = entry.code.emplace(nvrtc().compile(whole, compute_capability));
  disk.write(key, code);
  return code;
}

std::vector<std::string> symbols_of(const Source& source, int compute_capability) {
  std::string_view code = compile(source, compute_capability);
  std::vector<std::string> symbols(source.expressions.size());
  for (auto symbol = symbols.rbegin(); symbol != symbols.rend(); ++symbol) {
    *symbol = code.substr(code.rfind('\0') + 1);
    code.remove_suffix(symbol->size() + 1);
  }
  return symbols;
}

std::string toolkit_headers() { return nvrtc().headers(); }

int64_t compilation_count() { return compilations; }

}  // namespace kiln::detail::rtc
