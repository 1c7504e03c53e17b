#include "arena.h"

#include <algorithm>

namespace kiln::detail {

Arena::Region& Arena::region_on(Device device) {
  const auto found = std::ranges::find(regions_, device, [](const Region& region) { return region.stream.device(); });
  return found != regions_.end() ? *found : regions_.emplace_back(Region{Stream::current(device), {}, {}});
}

void Arena::vacate(Region& region) {
  end_loans();
  ++generation_;
  for (const std::weak_ptr<Storage>& tenant : std::exchange(region.tenants, {})) {
    if (const std::shared_ptr<Storage> storage = tenant.lock()) storage->drop_memory();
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

void Arena::lend(const std::shared_ptr<Storage>& temporary, const std::shared_ptr<Storage>& borrower) {
  borrower->borrow_for_now(temporary);
  loans_.push_back(borrower);
}

bool Arena::has_lent(const Storage& storage) const {
  return storage.is_loan() && std::ranges::any_of(regions_, [&](const Region& region) {
           const std::shared_ptr<Storage> memory = region.memory.lock();
           return memory != nullptr && std::less_equal()(memory->data(), storage.data()) &&
                  std::less()(storage.data(), memory->data() + memory->bytes());
         });
}

void Arena::end_loans() {
  for (const std::weak_ptr<Storage>& loan : loans_) {
    if (const std::shared_ptr<Storage> held = loan.lock()) held->end_loan();
  }
  loans_.clear();
}

}  // namespace kiln::detail
