#pragma once

#include <zlib.h>

#include <cstdint>
#include <memory>
#include <string>

#include "descriptor.h"

namespace kiln::detail {

/// Bytes that are read from start to end: a file, or a member of an archive.
class ByteSource {
 public:
  /// The most that compressed data may unpack to.
  static constexpr uint64_t max_unpacked_bytes = uint64_t{16} << 30;
  /// No deflate stream unpacks to more than this many times its size.
  static constexpr uint64_t best_deflate_ratio = 1032;

  virtual ~ByteSource() = default;
  /// Reads exactly this much; `what` names it for the error.
  virtual void read(void* to, size_t bytes, const char* what) = 0;
  /// Fails unless exactly this much is left. A reader asks this before it allocates what a header promises.
  void expect_remaining(uint64_t bytes);

 private:
  /// What is left, or any number above `expected` if that is more.
  virtual uint64_t remaining(uint64_t expected) = 0;
};

/// A file's content from start to end, unpacked on the way if it is gzipped. Errors leave naming it to the caller.
class InputFile final : public ByteSource {
 public:
  explicit InputFile(const std::string& path);

  const std::string& path() const { return path_; }
  const Descriptor& descriptor() const { return descriptor_; }
  /// The content's first bytes, fewer if it is short. Leaves the file at its start.
  std::string head(size_t bytes);
  void read(void* to, size_t bytes, const char* what) override;
  /// Reads less only at the end.
  size_t read_up_to(void* to, size_t bytes);
  uint64_t position() const { return position_; }
  /// Going back in a gzipped file unpacks it again from the start.
  void seek(uint64_t position);
  bool is_gzipped() const { return gzip_ != nullptr; }
  /// For content with no header that states its size: refuses, here or as it is read, a gzipped file that grows as
  /// only a bomb does. The file must be at its start.
  void limit_growth();
  /// The content's size. For a gzipped file this takes a pass over it.
  uint64_t size();
  /// Fails if anything is left, or if a gzip checksum is wrong.
  void expect_end();

 private:
  uint64_t remaining(uint64_t expected) override;
  size_t unpack(void* to, size_t bytes);
  bool skip_some();
  uint64_t count_unpacked(uint64_t enough);
  uint64_t packed_position() const { return static_cast<uint64_t>(gzoffset(gzip_.get())); }

  std::string path_;
  Descriptor descriptor_;
  uint64_t stored_bytes_ = 0;
  uint64_t position_ = 0;
  bool limits_growth_ = false;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> gzip_{nullptr, gzclose};
};

}  // namespace kiln::detail
