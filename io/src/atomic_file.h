#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "descriptor.h"

namespace kiln::detail {

/// New content for a path. It takes the old content's place in one step at `commit`, or else never.
/// Where the file system allows, it has no name until then, so that a killed process leaves nothing behind.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  uint64_t size() const { return size_ + pending_.size(); }
  /// Adds to the end. Small pieces are gathered, and go to the system together.
  void write(const void* data, size_t bytes);
  void write(std::string_view bytes) { write(bytes.data(), bytes.size()); }
  void write_at(uint64_t offset, const void* data, size_t bytes);
  /// When this returns, the content and its name are both on the disk.
  void commit();

 private:
  template <class Create>
  void take_temporary_name(const Create& create);

  Descriptor folder_;
  Descriptor file_;
  uint64_t size_ = 0;
  std::string pending_;  // what follows those bytes
  std::string name_;
  std::string temporary_name_;
};

/// Gives a path this content in that way.
void replace_file(const std::string& path, std::string_view content);

}  // namespace kiln::detail
