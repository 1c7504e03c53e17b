#include "faults.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/src/allocator.h"
#include "heap.h"

namespace kiln::test {
namespace {

constinit std::mutex failure_mutex;
constinit const detail::CachingAllocator* failing_allocator = nullptr;
constinit size_t requests_until_failure = 0;

size_t fail_nth_request_of(const detail::CachingAllocator& allocator, size_t nth) {
  const std::lock_guard lock(failure_mutex);
  failing_allocator = &allocator;
  return std::exchange(requests_until_failure, nth);
}

bool must_fail(const detail::CachingAllocator& allocator) {
  const std::lock_guard lock(failure_mutex);
  if (&allocator != failing_allocator || requests_until_failure == 0) return false;
  return --requests_until_failure == 0;
}

}  // namespace

// This program's copy of the library calls this in place of CachingAllocator::allocate: see tests/CMakeLists.txt.
detail::Block* allocate_or_fail(detail::CachingAllocator& allocator, size_t bytes,
                                void* stream) __asm__("__wrap_" KILN_ALLOCATE_SYMBOL);

detail::Block* allocate_or_fail(detail::CachingAllocator& allocator, size_t bytes, void* stream) {
  if (must_fail(allocator)) throw OutOfMemory("out of memory: the test fails this request");
  return allocator.allocate(bytes, stream);
}

std::vector<MemorySource> allocators_of(Device device) {
  const auto source = [](std::string name, detail::CachingAllocator& allocator) {
    return MemorySource{std::move(name), [&allocator](size_t nth) { return fail_nth_request_of(allocator, nth); }};
  };
  std::vector sources = {source(to_string(device), detail::allocator_for(device))};
  if (device.is_cuda()) {
    sources.push_back(source("cpu", detail::allocator_for(Device::cpu())));
    sources.push_back(source("pinned memory", detail::pinned_allocator()));
  }
  return sources;
}

MemorySource host_heap() { return {"the heap", heap::fail_nth_request}; }

Outcome run_with_failure(const MemorySource& source, size_t nth, const std::function<void()>& action) {
  const auto thrown = [&] {
    const size_t left = source.fail_nth_request(0);
    EXPECT_EQ(left, 0U) << "memory ran out before the request that was to fail";
    return Outcome::thrown;
  };
  source.fail_nth_request(nth);
  try {
    action();
  } catch (const OutOfMemory&) {
    return thrown();
  } catch (const std::bad_alloc&) {
    return thrown();
  } catch (...) {
    source.fail_nth_request(0);
    throw;
  }
  return source.fail_nth_request(0) == 0 ? Outcome::absorbed : Outcome::not_reached;
}

int for_each_request(const MemorySource& source, const std::function<Outcome(size_t nth)>& trial, size_t stride) {
  int thrown = 0;
  for (size_t nth = 1; !::testing::Test::HasFailure(); nth += stride) {
    SCOPED_TRACE("when request " + std::to_string(nth) + " of " + source.name + " fails");
    Outcome outcome = Outcome::not_reached;
    EXPECT_NO_THROW(outcome = trial(nth));
    if (outcome == Outcome::not_reached) break;
    thrown += outcome == Outcome::thrown ? 1 : 0;
  }
  return thrown;
}

Snapshot& Snapshot::add(const std::string& prefix, const StateDict& state) {
  for (const auto& [name, tensor] : state)
    entries_[prefix + name] = {tensor.dtype(), tensor.device(), tensor.strides(), tensor.to_vector<double>()};
  return *this;
}

Snapshot& Snapshot::add_gradients(const TensorList& parameters) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].grad().defined()) add("gradient ", {{std::to_string(i), parameters[i].grad()}});
  }
  return *this;
}

Snapshot& Snapshot::add_optimizer(const optim::Optimizer& optimizer) {
  add("optimizer.", optimizer.state_dict());
  std::erase_if(entries_, [](const auto& entry) {
    return entry.first.starts_with("optimizer.state.") &&
           std::ranges::all_of(entry.second.values, [](double value) { return value == 0; });
  });
  return *this;
}

::testing::AssertionResult Snapshot::equals(const Snapshot& wanted) const {
  for (const auto& [name, entry] : entries_) {
    if (!wanted.entries_.contains(name)) return ::testing::AssertionFailure() << name << " should not exist";
  }
  for (const auto& [name, other] : wanted.entries_) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return ::testing::AssertionFailure() << name << " is missing";
    const Entry& entry = found->second;
    if (entry.dtype != other.dtype || entry.device != other.device || entry.strides != other.strides)
      return ::testing::AssertionFailure() << name << " has another dtype, device or layout";
    if (entry.values.size() != other.values.size() ||
        std::memcmp(entry.values.data(), other.values.data(), entry.values.size() * sizeof(double)) != 0) {
      return ::testing::AssertionFailure() << name << " is " << ::testing::PrintToString(entry.values) << ", not "
                                           << ::testing::PrintToString(other.values);
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace kiln::test
