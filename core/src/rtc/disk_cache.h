#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace kiln::detail::rtc {

/// Bytes kept under a key, in a folder that many processes share. A cache is never a reason to fail: an entry that is
/// damaged counts as missing, and one that cannot be written is not kept.
class DiskCache {
 public:
  /// With an empty path it keeps nothing. A write that takes it past `most_bytes` deletes the entries that were used
  /// longest ago.
  explicit DiskCache(std::filesystem::path folder, uintmax_t most_bytes = uintmax_t{256} << 20)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  /// KILN_CACHE_DIR if that is set, else kiln/ in XDG_CACHE_HOME or in ~/.cache.
  static std::filesystem::path usual_folder();

  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& bytes) const;

 private:
  std::filesystem::path file_of(const std::string& key) const;
  void evict() const;

  std::filesystem::path folder_;
  uintmax_t most_bytes_;
};

}  // namespace kiln::detail::rtc
