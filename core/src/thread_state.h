#pragma once

#include "kiln/detail/dispatch.h"
#include "thread_stack.h"

namespace kiln::detail {

class LaunchObserver;
class MemorySource;
class Spares;
class Tracer;

/// What dispatch asks of the calling thread. It is one object because, in a shared library, each use of a thread-local
/// variable is a call. It has no destructor, so that ops still run while statics are destroyed.
struct ThreadState {
  bool grad_enabled = true;
  bool guards_pointers = false;
  bool is_in_kernel = false;
  bool is_observing = false;
  bool has_made_spares = false;
  Tracer* tracer = nullptr;
  LaunchObserver* first_observer = nullptr;
  MemorySource* memory_source = nullptr;
  ThreadStack<ForcedKernels::value_type> forced;
  Spares* spares = nullptr;  // null before the first op, once the thread is ending, and without caching

  bool is_observed() const { return first_observer != nullptr && !is_observing; }
};

ThreadState& this_thread();

/// As the function of `kiln/detail/dispatch.h`, for a caller that has the thread's state.
const Kernel& choose_kernel(const ThreadState& thread, const Call& call);

}  // namespace kiln::detail
