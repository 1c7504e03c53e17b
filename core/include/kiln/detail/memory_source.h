#pragma once

#include "kiln/detail/storage.h"

namespace kiln::detail {

/// Gives new storages their memory in place of the allocator, as a check does to put guards round them.
class MemorySource {
 public:
  /// Must make the storage `borrow` memory.
  virtual void provide(Storage& storage) = 0;

 protected:
  ~MemorySource() = default;
};

/// Makes this thread's storages take their memory from `source`, or with null from the allocator, until the scope ends.
class MemorySourceScope {
 public:
  explicit MemorySourceScope(MemorySource* source);
  ~MemorySourceScope();
  MemorySourceScope(const MemorySourceScope&) = delete;
  MemorySourceScope& operator=(const MemorySourceScope&) = delete;

 private:
  MemorySource* previous_;
};

MemorySource* current_memory_source();

}  // namespace kiln::detail
