#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "kiln/memory.h"

namespace kiln::detail {

/// The memory and the stream ordering that a CachingAllocator stands on. Streams and events are opaque handles.
class RawAllocator {
 public:
  virtual ~RawAllocator() = default;

  /// Null if there is not enough memory.
  virtual void* allocate(size_t bytes) = 0;
  /// Safe even while queued work still uses the memory, as cudaFree is.
  virtual void free(void* data, size_t bytes) = 0;
  /// False while this thread must not call `free`, as when it is capturing a CUDA graph.
  virtual bool can_free() const { return true; }

  /// An event that completes when `stream` has done what is queued on it now.
  virtual void* record_event(void* stream) = 0;
  virtual bool is_complete(void* event) = 0;
  virtual void wait_for(void* event) = 0;
  virtual void release_event(void* event) = 0;
};

struct Block;

/// Keeps freed memory for reuse, up to about twice the most that has been in use. Safe to use from several threads.
class CachingAllocator {
 public:
  /// `name` appears in errors. Every block's address and size are multiples of `alignment`, a power of two.
  /// Without `caching`, each block is a raw allocation of its exact size, so that memory checkers see its bounds.
  CachingAllocator(std::string name, std::unique_ptr<RawAllocator> raw, size_t alignment, bool caching = true);
  ~CachingAllocator();

  /// A block of at least `bytes` (not 0) for work on `stream`; throws OutOfMemory.
  Block* allocate(size_t bytes, void* stream);
  /// Later work on the block's own stream may reuse it at once, unless other streams used it.
  void free(Block* block) noexcept;
  /// Notes that `stream` uses the block too. Takes no lock for the block's own stream.
  void record_use(Block* block, void* stream);
  static void* address(const Block* block);

  void empty_cache();
  void set_limit(std::optional<size_t> bytes);
  MemoryStats stats() const;
  void reset_peaks();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The process's allocators, made on first use and never destroyed, so that they outlive static tensors.
/// Host blocks are aligned to 64 bytes, GPU blocks to 256 or more.
CachingAllocator& allocator_for(Device device);
CachingAllocator& pinned_allocator();

}  // namespace kiln::detail
