#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/input_file.h"
#include "zip_archive.h"

namespace kiln::detail {

/// Reads a zip archive's members, which are stored or deflated.
class ZipReader {
 public:
  static constexpr size_t max_entries = 1'000'000;

  /// Reads the directory.
  explicit ZipReader(InputFile& file);

  uint64_t size() const { return size_; }
  /// The members, as the directory lists them.
  std::vector<zip_stat_t> entries() const;
  /// Fails unless these members can be unpacked, and the file can hold all that they promise.
  void check(const std::vector<zip_stat_t>& members) const;
  /// A checked member's content. Reading its last byte checks its CRC, if it has one.
  std::unique_ptr<ByteSource> open(const zip_stat_t& entry, bool has_crc = true);

 private:
  int64_t answer(zip_source_cmd_t command, void* data, uint64_t bytes);
  size_t read_at(uint64_t offset, void* to, size_t bytes);

  InputFile& file_;
  uint64_t size_, position_ = 0;
  /// The bytes at `window_offset_`, for libzip's many small reads. A gzipped archive is in it whole.
  std::string window_;
  uint64_t window_offset_ = 0;
  std::optional<uint64_t> first_read_;  // where libzip began to read, since this was last reset
  ZipArchive archive_;
};

}  // namespace kiln::detail
