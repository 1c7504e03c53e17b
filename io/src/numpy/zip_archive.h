#pragma once

#include <zip.h>

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <string>

namespace kiln::detail {

/// A zip archive that libzip has open. It reads and writes only through sources: functions of ours that answer its
/// commands, as `man zip_source_function` describes. They may throw, and give 0 for a command that needs no work.
class ZipArchive {
 public:
  using Source = std::function<int64_t(zip_source_cmd_t command, void* data, uint64_t bytes)>;

  /// `flags` is ZIP_RDONLY, or ZIP_TRUNCATE for a new archive. `fault` starts the message of libzip's errors.
  ZipArchive(Source file, int flags, const char* fault);
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;

  zip_t* get() const { return archive_.get(); }
  /// Adds a stored member, whose name is UTF-8. Its content is read at `close`.
  void add(const std::string& name, Source content);
  /// Writes the archive.
  void close();
  /// Follows each call of libzip. Throws what a source threw, or else `error`, which is by default the archive's.
  void check(bool succeeded, zip_error_t* error = nullptr) const;

  /// The answer to ZIP_SOURCE_STAT.
  static int64_t state_size(void* data, uint64_t size);
  /// The answer to ZIP_SOURCE_SEEK and ZIP_SOURCE_SEEK_WRITE, which moves `position` within `size` bytes.
  static int64_t seek(uint64_t& position, uint64_t size, void* data, uint64_t bytes);

 private:
  struct Callback {
    Source source;
    int64_t commands;
    std::exception_ptr* thrown;
  };
  using SourceHandle = std::unique_ptr<zip_source_t, void (*)(zip_source_t*)>;

  static zip_int64_t call(void* callback, void* data, zip_uint64_t bytes, zip_source_cmd_t command) noexcept;
  SourceHandle wrap(Source source, int64_t commands);

  const char* fault_;
  std::exception_ptr thrown_;  // waits here, since it must not pass through libzip's C
  std::deque<Callback> callbacks_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_{nullptr, zip_discard};
};

}  // namespace kiln::detail
