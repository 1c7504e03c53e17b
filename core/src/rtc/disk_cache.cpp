// An entry is a line with the sizes and a checksum, then the whole key, so that equal hashes do no harm, then the
// bytes. It is written under a name of its own and renamed, so a reader sees all of one writer's work or none.
// Eviction only unlinks, which a reader that has the file open does not notice, so processes need no lock.
#include "disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <vector>

#include "kiln/kernel/require.h"

namespace kiln::detail::rtc {
namespace {

namespace fs = std::filesystem;

constexpr std::streamoff max_entry_bytes = 256 << 20;
constexpr std::string_view partial_pattern = "kiln-partial-XXXXXX";

/// FNV-1a, which unlike std::hash is the same in every build.
uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3U;
  return hash;
}

std::string entry_of(const std::string& key, std::string_view bytes) {
  return concat("kiln ", std::to_string(key.size()), ' ', std::to_string(hash_of(bytes)), '\n', key, bytes);
}

// The folder may be one that the user chose, with other files in it.
bool is_entry(const fs::path& file) {
  const std::string stem = file.stem();
  if (file.extension() != ".code" || stem.find_first_not_of("0123456789") != std::string::npos) return false;
  std::string mark(5, '\0');
  return std::ifstream(file, std::ios::binary).read(mark.data(), std::ssize(mark)) && mark == "kiln ";
}

/// Whether a process died while it wrote this file.
bool is_abandoned(const fs::path& file, fs::file_time_type written) {
  const std::string name = file.filename();
  return name.size() == partial_pattern.size() &&
         name.starts_with(partial_pattern.substr(0, partial_pattern.find('X'))) &&
         written < fs::file_time_type::clock::now() - std::chrono::hours(1);
}

fs::path absolute_path_in(const char* variable) {
  const char* const value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && *value == '/' ? value : "";
}

}  // namespace

fs::path DiskCache::usual_folder() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): kiln never changes the environment
  if (const char* chosen = std::getenv("KILN_CACHE_DIR")) return chosen;
  if (const fs::path caches = absolute_path_in("XDG_CACHE_HOME"); !caches.empty()) return caches / "kiln";
  const fs::path home = absolute_path_in("HOME");
  return home.empty() ? home : home / ".cache" / "kiln";
}

fs::path DiskCache::file_of(const std::string& key) const { return folder_ / (std::to_string(hash_of(key)) + ".code"); }

std::optional<std::string> DiskCache::read(const std::string& key) const {
  std::error_code error;
  if (folder_.empty() || !fs::is_regular_file(file_of(key), error)) return {};
  std::ifstream file(file_of(key), std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();  // of the open file, since another may take its name at any time
  if (size < 0 || size > max_entry_bytes) return {};
  std::string entry(size, '\0');
  if (!file.seekg(0).read(entry.data(), size)) return {};
  const size_t line_end = entry.find('\n');
  if (line_end == std::string::npos || entry.size() - line_end - 1 < key.size()) return {};
  std::string bytes = entry.substr(line_end + 1 + key.size());
  if (entry != entry_of(key, bytes)) return {};
  fs::last_write_time(file_of(key), fs::file_time_type::clock::now(), error);  // marks it as used
  return bytes;
}

void DiskCache::write(const std::string& key, const std::string& bytes) const {
  if (folder_.empty()) return;
  std::error_code error;
  if (fs::create_directories(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);  // it holds code
  std::string temporary = folder_ / partial_pattern;
  const int file = mkstemp(temporary.data());
  if (file < 0) return;
  const std::string entry = entry_of(key, bytes);
  const bool written = ::write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || std::rename(temporary.c_str(), file_of(key).c_str()) != 0)
    unlink(temporary.c_str());
  evict();
}

void DiskCache::evict() const {
  struct Entry {
    fs::path file;
    fs::file_time_type used;
    uintmax_t bytes;
  };
  std::vector<Entry> entries;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder_, error); !error && next != fs::directory_iterator(); next.increment(error)) {
    std::error_code has_no_time, has_no_size;  // another process may delete it at any moment
    Entry entry{next->path(), next->last_write_time(has_no_time), next->file_size(has_no_size)};
    if (has_no_time || has_no_size) continue;
    if (is_abandoned(entry.file, entry.used)) unlink(entry.file.c_str());
    if (is_entry(entry.file)) total += entries.emplace_back(std::move(entry)).bytes;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (auto oldest = entries.begin(); total > most_bytes_; ++oldest) {
    unlink(oldest->file.c_str());
    total -= oldest->bytes;
  }
}

}  // namespace kiln::detail::rtc
