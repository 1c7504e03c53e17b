#pragma once

#include <memory>
#include <string>
#include <vector>

#include "src/input_file.h"

namespace kiln::detail {

/// A member of a zip archive, as the directory lists it.
struct ZipEntry {
  std::string name;
  uint64_t header_offset, packed_size, size;
  uint32_t crc;
  uint16_t method;
  bool is_encrypted;

  bool is_deflated() const { return method == Z_DEFLATED; }
};

/// Reads a zip archive's members, which are stored or deflated.
class ZipReader {
 public:
  static constexpr size_t max_entries = 1'000'000;

  /// Reads the directory.
  explicit ZipReader(InputFile& file);

  uint64_t size() const { return size_; }
  const std::vector<ZipEntry>& entries() const { return entries_; }
  /// Fails unless these members can be unpacked, and the file can hold all that they promise.
  void check(const std::vector<ZipEntry>& members) const;
  /// A checked member's content. Reading its last byte checks its CRC.
  std::unique_ptr<ByteSource> open(const ZipEntry& entry);
  /// Reads less only at the end of the archive.
  size_t read_at(uint64_t offset, void* to, size_t bytes);

 private:
  template <class Number>
  Number number_at(uint64_t offset);
  void read_directory();
  ZipEntry current_entry(void* directory, uint64_t& end);

  InputFile& file_;
  uint64_t size_;
  /// The bytes at `window_offset_`, for minizip's many small reads. A gzipped archive is in it whole.
  std::string window_;
  uint64_t window_offset_ = 0;
  std::vector<ZipEntry> entries_;
};

}  // namespace kiln::detail
