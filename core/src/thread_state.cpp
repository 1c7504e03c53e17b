#include "thread_state.h"

#include "kiln/detail/recycling.h"
#include "raw_allocators.h"
#include "spares.h"

namespace kiln::detail {
namespace {

constinit thread_local ThreadState state;

[[gnu::noinline]] void* make_record(size_t bytes) {
  struct Owner {
    Spares spares;
    Owner() { state.spares = &spares; }
    ~Owner() { state.spares = nullptr; }
  };
  if (!std::exchange(state.has_made_spares, true) && is_caching_enabled()) {
    thread_local const auto owner = std::make_unique<Owner>();
  }
  return ::operator new(Spares::rounded(bytes));
}

}  // namespace

ThreadState& this_thread() { return state; }

void* take_record(size_t bytes) {
  Spares* const spares = state.spares;
  void* const record = spares != nullptr ? spares->take_record(bytes) : nullptr;
  return record != nullptr ? record : make_record(bytes);
}

void recycle_record(void* record, size_t bytes) noexcept {
  Spares* const spares = state.spares;
  if (spares == nullptr || !spares->keep_record(record, bytes)) ::operator delete(record);
}

TensorList take_list() {
  Spares* const spares = state.spares;
  return spares != nullptr ? spares->take_list() : TensorList();
}

}  // namespace kiln::detail
