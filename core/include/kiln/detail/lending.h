#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "kiln/detail/storage.h"

/// Storage whose memory belongs to someone else.
namespace kiln::detail {

/// Storage over memory that kiln did not allocate. `release`, if given, runs when nothing uses it, on the GPU either.
std::shared_ptr<Storage> make_foreign_storage(Device device, void* data, size_t bytes, std::function<void()> release);

/// A hash of these bytes, or of 4 KiB spread over them, by which to notice a write that raised no version. It is 0
/// unless they are on the host, and another library or a user has their address.
uint64_t fingerprint(const Storage& storage, size_t begin, size_t bytes);

/// Waits for all of a GPU's streams, other libraries' too. It is for destructors, so errors are left for the next
/// synchronisation to report.
void wait_quietly(Device gpu) noexcept;

}  // namespace kiln::detail
