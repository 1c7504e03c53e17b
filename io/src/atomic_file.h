#pragma once

#include <cstdint>
#include <string>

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

  uint64_t size() const { return size_; }
  /// Adds to the end.
  void write(const void* data, size_t bytes) { write_at(size_, data, bytes); }
  void write_at(uint64_t offset, const void* data, size_t bytes);
  /// When this returns, the content and its name are both on the disk.
  void commit();

 private:
  template <class Create>
  void take_temporary_name(const Create& create);

  Descriptor folder_;
  Descriptor file_;
  uint64_t size_ = 0;
  std::string name_;
  std::string temporary_name_;
};

}  // namespace kiln::detail
