#include "results.h"

#include <unordered_set>

#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {
namespace {

using Seen = std::unordered_set<const TapeEntry*>;

/// Visits the call's entries that a result depends on and that are not yet `seen`, until `visit` returns true.
template <class Visit>
bool any_entry(const Tensor& result, uint64_t first_entry, Seen& seen, const Visit& visit) {
  if (!result.defined() || result.is_leaf()) return false;
  std::vector<const TapeEntry*> waiting = {impl_of(result).entry.get()};
  while (!waiting.empty()) {
    const TapeEntry* const entry = waiting.back();
    waiting.pop_back();
    if (entry == nullptr || entry->number() < first_entry || !seen.insert(entry).second) continue;
    if (visit(*entry)) return true;
    for (const Edge& edge : entry->edges()) waiting.push_back(edge.entry.get());
  }
  return false;
}

}  // namespace

void detach_spent(const TensorList& results, uint64_t first_entry) {
  Seen seen;
  for (const Tensor& result : results) {
    const auto ends_the_pass = [&](const TapeEntry& entry) {
      return &entry == impl_of(result).entry.get() ? entry.is_spent() : entry.is_released();
    };
    if (!any_entry(result, first_entry, seen, ends_the_pass)) continue;
    seen.clear();  // it may hold entries that lead to a released one
    impl_of(result).entry.reset();
    impl_of(result).requires_grad = false;
    impl_of(result).leave_base();
  }
}

TensorList kept_for(const TensorList& results, uint64_t first_entry) {
  Seen seen;
  TensorList found;
  for (const Tensor& result : results) {
    any_entry(result, first_entry, seen, [&](const TapeEntry& entry) {
      for (const TapeEntry::Kept& kept : entry.all_kept()) found.push_back(kept.tensor);
      return false;
    });
  }
  return found;
}

}  // namespace kiln::detail
