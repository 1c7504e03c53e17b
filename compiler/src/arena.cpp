#include "arena.h"

#include <algorithm>
#include <cstring>

#include "kiln/detail/gpu.h"
#include "kiln/detail/lending.h"

namespace kiln::detail {
namespace {

void move_to_own_memory(Storage& loan) {
  Storage own(loan.device(), loan.bytes());
  own.allocate();
  copy_bytes(own, loan);
  loan.swap_memory(own);
}

}  // namespace

void copy_bytes(const Storage& to, const Storage& from) {
  if (from.bytes() == 0) return;
  if (from.device().is_cpu()) {
    std::memcpy(to.data(), from.data(), from.bytes());
    return;
  }
  const Stream stream = Stream::current(from.device());
  to.record_use(stream);
  from.record_use(stream);
  gpu::copy_on_device(to.data(), from.data(), from.bytes(), stream);
}

Arena::Region& Arena::region_on(Device device) {
  const auto found = std::ranges::find(regions_, device, [](const Region& region) { return region.stream.device(); });
  return found != regions_.end() ? *found : regions_.emplace_back(Region{Stream::current(device), {}, {}});
}

void Arena::vacate(Region& region) {
  recall();
  ++generation_;
  for (const std::weak_ptr<Storage>& tenant : std::exchange(region.tenants, {})) {
    if (const std::shared_ptr<Storage> storage = tenant.lock())
      Storage(storage->device(), storage->bytes()).swap_memory(*storage);
  }
  region.memory.reset();
}

void Arena::place(const Placement& placement) {
  Region& region = region_on(placement.device);
  std::shared_ptr<Storage> memory = region.memory.lock();
  if (memory != nullptr && memory->bytes() < placement.bytes) {
    memory.reset();
    vacate(region);  // first, so that the old memory and the new are never held together
  }
  if (memory == nullptr) {
    memory = std::make_shared<Storage>(placement.device, placement.bytes);
    memory->allocate();
    region.memory = memory;
  }
  std::erase_if(region.tenants, [](const std::weak_ptr<Storage>& tenant) { return tenant.expired(); });
  for (const auto& [storage, offset] : placement.offsets) {
    if (!storage->has_memory()) region.tenants.push_back(storage);
    storage->borrow(memory, offset);
  }
}

void Arena::take_current_streams() {
  for (Region& region : regions_) {
    const Stream now = Stream::current(region.stream.device());
    if (now == region.stream) continue;
    now.wait(region.stream);
    if (const std::shared_ptr<Storage> memory = region.memory.lock()) memory->record_use(now);
    region.stream = now;
  }
}

Tensor Arena::lend(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const std::shared_ptr<Storage>& storage = impl_of(tensor).storage;
  std::shared_ptr<Storage> loan(new Storage(storage->device(), storage->bytes()), Loan{move_to_own_memory});
  loan->borrow(storage, 0);
  loans_.push_back(loan);
  return make_tensor(impl_of(tensor), std::move(loan));
}

void Arena::recall_if(const std::function<bool(const Storage&)>& is_wanted) {
  for (std::weak_ptr<Storage>& loan : loans_) {
    const std::shared_ptr<Storage> held = loan.lock();
    if (held == nullptr || !is_wanted(*held)) continue;
    end_loan(held);
    loan.reset();
  }
}

void Arena::recall() {
  recall_if([](const Storage&) { return true; });
  loans_.clear();
}

}  // namespace kiln::detail
