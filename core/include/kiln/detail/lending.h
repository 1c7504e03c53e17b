#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "kiln/detail/storage.h"

/// Storage whose memory belongs to someone else. Such a storage is marked by its shared pointer's deleter, so that
/// ordinary ones pay nothing for it.
namespace kiln::detail {

/// Storage over memory that kiln did not allocate. `release`, if given, runs when nothing uses it, on the GPU either.
std::shared_ptr<Storage> make_foreign_storage(Device device, void* data, size_t bytes, std::function<void()> release);

/// Marks a storage that borrows memory which its lender will want back.
struct Loan {
  void (*move_out)(Storage& storage);  // gives it memory of its own; null once that is done

  void operator()(Storage* storage) const { delete storage; }
};

/// Ends the loan, if `storage` is one. From then on its address never changes.
void end_loan(const std::shared_ptr<Storage>& storage);

/// Waits for all of a GPU's streams, other libraries' too. It is for destructors, so errors are left for the next
/// synchronisation to report.
void wait_quietly(Device gpu) noexcept;

}  // namespace kiln::detail
