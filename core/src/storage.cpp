#include "kiln/detail/storage.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "allocator.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/lending.h"
#include "kiln/detail/memory_source.h"
#include "kiln/kernel/require.h"
#include "sanitizers.h"
#include "thread_state.h"

namespace kiln::detail {
namespace {

/// Marks a storage that has no memory itself, but stands for a foreign buffer as the owner that another borrows from.
struct ForeignBuffer {
  std::byte* data;
  std::function<void()> release = {};

  void operator()(Storage* storage) const {
    const std::unique_ptr<Storage> owned(storage);
    if (!release) return;
    // The buffer's owner knows nothing of kiln's streams, and may reuse it at once.
    if (storage->device().is_cuda() && storage->bytes() > 0) wait_quietly(storage->device());
    release();
  }
};

}  // namespace

std::shared_ptr<Storage> make_foreign_storage(Device device, void* data, size_t bytes, std::function<void()> release) {
  const std::shared_ptr<Storage> owner(new Storage(device, bytes), ForeignBuffer{static_cast<std::byte*>(data)});
  auto storage = std::make_shared<Storage>(device, bytes);
  storage->borrow(owner, 0);
  storage->mark_shared();
  std::get_deleter<ForeignBuffer>(owner)->release = std::move(release);  // last, so that a failure releases nothing
  return storage;
}

uint64_t fingerprint(const Storage& storage, size_t begin, size_t bytes) {
  if (!storage.is_shared() || !storage.device().is_cpu() || storage.data() == nullptr) return 0;
  constexpr size_t pieces = 16, piece_bytes = 256;
  const std::string_view all(reinterpret_cast<const char*>(storage.data()) + begin, bytes);
  uint64_t hash = 0;
  for (size_t at = 0; at < bytes; at += std::max(piece_bytes, bytes / pieces))
    hash = hash * 31 + std::hash<std::string_view>()(all.substr(at, piece_bytes));
  return hash | uint64_t{1} << 63;
}

void copy_bytes(const Storage& to, size_t to_begin, const Storage& from, size_t from_begin, size_t bytes) {
  if (bytes == 0) return;
  if (from.device().is_cpu()) {
    std::memcpy(to.data() + to_begin, from.data() + from_begin, bytes);
    return;
  }
  const Stream stream = Stream::current(from.device());
  to.record_use(stream);
  from.record_use(stream);
  gpu::copy_on_device(to.data() + to_begin, from.data() + from_begin, bytes, stream);
}

Storage::~Storage() {
  const HiddenAllocator hidden;
  if (block_ != nullptr) allocator_for(device_).free(block_);
}

MemorySourceScope::MemorySourceScope(MemorySource* source)
    : previous_(std::exchange(this_thread().memory_source, source)) {}

MemorySourceScope::~MemorySourceScope() { this_thread().memory_source = previous_; }

MemorySource* current_memory_source() { return this_thread().memory_source; }

void Storage::allocate() {
  if (has_memory()) return;
  if (MemorySource* const source = current_memory_source()) return source->provide(*this);
  const HiddenAllocator hidden;
  block_ = allocator_for(device_).allocate(bytes_, device_.is_cpu() ? nullptr : Stream::current(device_).handle());
  data_ = static_cast<std::byte*>(CachingAllocator::address(block_));
}

void Storage::borrow(std::shared_ptr<Storage> owner, size_t offset) {
  if (bytes_ == 0) return;
  const ForeignBuffer* foreign = std::get_deleter<ForeignBuffer>(owner);
  std::byte* const start = foreign != nullptr ? foreign->data : owner->data_;
  require(owner->device_ == device_ && start != nullptr && offset + bytes_ <= owner->bytes_, "cannot place ", bytes_,
          " bytes on ", device_, " at offset ", offset, " of ", owner->bytes_, " bytes on ", owner->device_);
  if (block_ != nullptr) allocator_for(device_).free(std::exchange(block_, nullptr));
  data_ = start + offset;
  is_foreign_ = foreign != nullptr;
  owner_ = std::move(owner);
}

void Storage::borrow_for_now(std::shared_ptr<Storage> owner) {
  borrow(std::move(owner), 0);
  is_loan_ = true;
}

void Storage::end_loan() {
  if (!is_loan_) return;
  Storage own(device_, bytes_);
  own.allocate();
  copy_bytes(own, 0, *this, 0, bytes_);
  swap_memory(own);
}

void Storage::swap_memory(Storage& other) {
  require(device_ == other.device_ && bytes_ == other.bytes_, "cannot exchange ", bytes_, " bytes on ", device_,
          " with ", other.bytes_, " bytes on ", other.device_);
  std::swap(data_, other.data_);
  std::swap(block_, other.block_);
  std::swap(owner_, other.owner_);
  std::swap(is_loan_, other.is_loan_);
}

void Storage::record_use(const Stream& stream) const {
  // No stream touches the memory of another device: copies between GPUs pass through the host.
  if (device_.is_cpu() || stream.device() != device_) return;
  const Storage* holder = this;
  while (holder->owner_ != nullptr) holder = holder->owner_.get();
  if (holder->block_ != nullptr) allocator_for(device_).record_use(holder->block_, stream.handle());
}

}  // namespace kiln::detail
