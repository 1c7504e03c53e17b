#pragma once

#include <new>
#include <string>

#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {

/// Runs `action`, and puts the parts in front of the message of any Error that it throws.
template <class Action, class... Parts>
auto with_prefix(const Action& action, const Parts&... parts) {
  try {
    return action();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(concat(parts..., error.what()));
  } catch (const Error& error) {
    fail(parts..., error.what());
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(concat(parts..., "out of memory"));
  }
}

/// Runs a public function's work on a file, so that its errors name both.
template <class Action>
auto on_file(const char* function, const std::string& path, const Action& action) {
  forbid_in_trace(function);
  require(path.find('\0') == std::string::npos, function, ": the path holds a zero byte");
  return with_prefix(action, function, ": \"", path, "\": ");
}

/// Returns `index`; an error in a dataset's name if it has no such sample.
inline int64_t checked_sample_index(const char* dataset, int64_t index, int64_t size) {
  require_in(dataset, index >= 0 && index < size, "there is no sample ", index, " among ", size);
  return index;
}

}  // namespace kiln::detail
