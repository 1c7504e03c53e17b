#include "kiln/detail/trace.h"

#include <utility>

#include "kiln/kernel/require.h"
#include "thread_state.h"

namespace kiln::detail {

Tracer* current_tracer() { return this_thread().tracer; }

TracerScope::TracerScope(Tracer* tracer) : previous_(std::exchange(this_thread().tracer, tracer)) {}

TracerScope::~TracerScope() { this_thread().tracer = previous_; }

void forbid_in_trace(const char* function) {
  if (this_thread().tracer == nullptr) return;
  throw Error(in_context(function,
                         "cannot be used inside a compiled step, which is traced without values and whose host code a "
                         "replay does not run. Do it outside the step, on a tensor that the step returns if need be"));
}

}  // namespace kiln::detail
