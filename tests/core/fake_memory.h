#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "core/src/allocator.h"

namespace kiln::test {

/// A device whose addresses are only numbers, and whose streams do their work, in order, when the test says so.
struct FakeDevice {
  /// A piece of work, by its number on its stream. An event is one too.
  struct Work {
    void* stream;
    int64_t number;
  };
  struct Progress {
    int64_t queued = 0, done = 0;
  };

  size_t capacity = SIZE_MAX;
  size_t held = 0, most_held = 0;
  int64_t allocations = 0, frees = 0;
  uintptr_t next_address = uintptr_t{1} << 32;
  std::map<uintptr_t, size_t> segments;
  std::map<void*, Progress> streams;
  std::map<void*, std::unique_ptr<Work>> events;
  int refusals = 0;  // how many of the next allocations fail, though there is room
  bool events_fail = false, is_capturing = false;
  int waits = 0;

  Work queue(void* stream) { return {stream, ++streams[stream].queued}; }
  bool is_done(const Work& work) { return streams[work.stream].done >= work.number; }
  void run_to(const Work& work) {
    Progress& progress = streams[work.stream];
    progress.done = std::clamp(work.number, progress.done, progress.queued);
  }
  void finish(void* stream) { run_to({stream, INT64_MAX}); }
};

class FakeMemory final : public detail::RawAllocator {
 public:
  explicit FakeMemory(FakeDevice& device) : device_(device) {}

  // Segments follow each other closely, so that a merge across two of them would go unnoticed by addresses alone.
  void* allocate(size_t bytes) override {
    if (device_.refusals > 0) {
      --device_.refusals;
      return nullptr;
    }
    if (bytes > device_.capacity - device_.held) return nullptr;
    const uintptr_t address = device_.next_address;
    device_.next_address += (bytes + 255) / 256 * 256;
    device_.held += bytes;
    device_.most_held = std::max(device_.most_held, device_.held);
    ++device_.allocations;
    device_.segments[address] = bytes;
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void free(void* data, size_t bytes) override {
    const auto segment = device_.segments.find(reinterpret_cast<uintptr_t>(data));
    ASSERT_NE(segment, device_.segments.end());
    EXPECT_EQ(segment->second, bytes);
    device_.held -= bytes;
    ++device_.frees;
    device_.segments.erase(segment);
  }
  bool can_free() const override { return !device_.is_capturing; }
  void* record_event(void* stream) override {
    if (device_.events_fail) throw std::runtime_error("the driver is shutting down");
    auto event = std::make_unique<FakeDevice::Work>(device_.queue(stream));
    void* handle = event.get();
    device_.events[handle] = std::move(event);
    return handle;
  }
  bool is_complete(void* event) override { return device_.is_done(*device_.events.at(event)); }
  void wait_for(void* event) override {
    ++device_.waits;
    device_.run_to(*device_.events.at(event));
  }
  void release_event(void* event) override { EXPECT_EQ(device_.events.erase(event), 1U); }

 private:
  FakeDevice& device_;
};

}  // namespace kiln::test
