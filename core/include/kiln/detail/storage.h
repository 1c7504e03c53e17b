#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kiln/stream.h"

namespace kiln::detail {

class CachingAllocator;
struct Block;

/// The bytes behind a tensor and its views, with their shared version counter.
class Storage {
 public:
  /// Has no memory until `allocate` or `borrow`. A tensor made while tracing stays so until its plan is laid out.
  Storage(Device device, size_t bytes) : device_(device), bytes_(bytes) {}
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// Takes memory from the device's caching allocator, for the current stream.
  void allocate();
  /// Uses memory at `offset` inside `owner`, and keeps that alive.
  void borrow(std::shared_ptr<Storage> owner, size_t offset);
  /// Uses memory that it does not keep alive.
  void point_at(std::byte* data) { data_ = data; }
  /// Borrows all of `owner`'s memory, until `end_loan` copies it into memory of its own.
  void borrow_for_now(std::shared_ptr<Storage> owner);
  void end_loan();
  bool is_loan() const { return is_loan_; }
  /// Exchanges memory with a storage of the same size; versions stay.
  void swap_memory(Storage& other);
  void drop_memory() { Storage(device_, bytes_).swap_memory(*this); }
  /// Keeps the memory from reuse, once freed, until `stream` has finished what was queued by then.
  void record_use(const Stream& stream) const;

  Device device() const { return device_; }
  size_t bytes() const { return bytes_; }
  bool has_memory() const { return data_ != nullptr || bytes_ == 0; }
  std::byte* data() const { return data_; }

  uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void raise_version() { version_.fetch_add(1, std::memory_order_relaxed); }

  /// Whether a user or another library has had its address, and so may write it without raising the version.
  bool is_shared() const { return is_shared_.load(std::memory_order_relaxed); }
  void mark_shared() { is_shared_.store(true, std::memory_order_relaxed); }
  /// Whether kiln did not allocate its memory, which other storages may then cover too.
  bool is_foreign() const { return is_foreign_; }

  /// Its place in the list of the tracer that adopted it.
  int trace_index = -1;

 private:
  Device device_;
  std::atomic<bool> is_shared_ = false;
  bool is_foreign_ = false;
  bool is_loan_ = false;
  size_t bytes_;
  std::byte* data_ = nullptr;
  Block* block_ = nullptr;
  std::shared_ptr<Storage> owner_;
  std::atomic<uint64_t> version_ = 0;
};

/// Queues a copy within a device, on its current stream. No observer sees it, and no version changes.
void copy_bytes(const Storage& to, size_t to_begin, const Storage& from, size_t from_begin, size_t bytes);

}  // namespace kiln::detail
