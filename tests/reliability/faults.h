#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/support.h"

namespace kiln::test {

/// Where memory comes from, and how to make one request of it fail.
struct MemorySource {
  std::string name;
  std::function<size_t(size_t nth)> fail_nth_request;
};

/// Each of kiln's allocators that work on `device` can use.
std::vector<MemorySource> allocators_of(Device device);
/// `operator new`.
MemorySource host_heap();

enum class Outcome {
  not_reached,  // the action made fewer requests
  absorbed,     // the request failed, but the action found another way
  thrown,
};

/// Runs `action` while the source's `nth` request fails. Any exception but OutOfMemory and std::bad_alloc passes.
Outcome run_with_failure(const MemorySource& source, size_t nth, const std::function<void()>& action);

/// Calls `trial(nth)`, which returns what `run_with_failure` did, for nth = 1, 1 + `stride` and so on, until that
/// request is not reached or the test has failed. Returns how many of the trials threw.
int for_each_request(const MemorySource& source, const std::function<Outcome(size_t nth)>& trial, size_t stride = 1);

/// The dtypes, layouts, devices and bits of named tensors, at one moment.
class Snapshot {
 public:
  Snapshot& add(const std::string& prefix, const StateDict& state);
  Snapshot& add_gradients(const TensorList& parameters);
  /// Leaves out state that is all zeros. A failed first step may have made some, which is the same as none.
  Snapshot& add_optimizer(const optim::Optimizer& optimizer);

  /// Names the first entry that differs.
  ::testing::AssertionResult equals(const Snapshot& wanted) const;

 private:
  struct Entry {
    DType dtype;
    Device device;
    Strides strides;
    std::vector<double> values;
  };

  std::map<std::string, Entry> entries_;
};

}  // namespace kiln::test
