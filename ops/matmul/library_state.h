#pragma once

#include <map>
#include <mutex>

#include "kiln/detail/gpu.h"

namespace kiln::detail {

/// This thread's own `State` for a GPU: a library's handle and plans, which threads must not share. A thread that
/// ends leaves it to the next. It is never destroyed, since a captured graph may run kernels that a plan owns.
template <class State>
State& library_state(Device device) {
  struct Spares {
    std::mutex mutex;
    std::multimap<int, State*> by_device;
  };
  static Spares& spares = *new Spares;

  struct Held {
    std::map<int, State*> by_device;

    ~Held() {
      const std::lock_guard lock(spares.mutex);
      spares.by_device.merge(by_device);
    }
  };
  thread_local Held held;

  if (!held.by_device.contains(device.index())) {
    const gpu::DeviceScope scope(device);
    const std::lock_guard lock(spares.mutex);
    if (auto spare = spares.by_device.extract(device.index())) {
      held.by_device.insert(std::move(spare));
    } else {
      held.by_device.emplace(device.index(), new State);
    }
  }
  return *held.by_device[device.index()];
}

}  // namespace kiln::detail
