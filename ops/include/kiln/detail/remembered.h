#pragma once

#include <map>
#include <mutex>

namespace kiln::detail {

/// What `make` gave when it was first called for this key. Each place that calls this has a table of its own.
template <class Key, class Make>
const auto& remembered(const Key& key, const Make& make) {
  static constinit std::mutex mutex;
  static auto* const known = new std::map<Key, decltype(make())>;
  std::unique_lock lock(mutex);
  if (const auto found = known->find(key); found != known->end()) return found->second;
  lock.unlock();
  const auto made = make();
  lock.lock();
  return known->emplace(key, made).first->second;
}

}  // namespace kiln::detail
