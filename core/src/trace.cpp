#include "kiln/detail/trace.h"

#include <utility>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"
#include "thread_state.h"

namespace kiln::detail {

Tensor Tracer::read_grad(const Tensor& leaf) { return TensorAccess::wrap(impl_of(leaf).grad); }

void Tracer::write_grad(const Tensor& leaf, const Tensor& gradient) {
  impl_of(leaf).grad = TensorAccess::handle(gradient);
}

Tracer* current_tracer() { return this_thread().tracer; }

Tracer* fixed_tracer() {
  Tracer* const tracer = current_tracer();
  return tracer != nullptr && tracer->is_fixed() ? tracer : nullptr;
}

ExportTracer* export_tracer() {
  Tracer* const tracer = current_tracer();
  return tracer != nullptr && tracer->is_export() ? static_cast<ExportTracer*>(tracer) : nullptr;
}

TracerScope::TracerScope(Tracer* tracer) : previous_(std::exchange(this_thread().tracer, tracer)) {}

TracerScope::~TracerScope() { this_thread().tracer = previous_; }

void forbid_in_trace(const char* function) {
  if (current_tracer() == nullptr) return;
  if (ExportTracer* tracer = export_tracer()) tracer->forbid(function);
  throw Error(in_context(function,
                         "cannot be used inside a compiled step, whose ops run only once it has returned. Do it "
                         "outside the step, on a tensor that the step returns if need be"));
}

void forbid_if_fixed(const char* function) {
  if (fixed_tracer() == nullptr) return;
  throw Error(in_context(function,
                         "cannot be used inside a compiled step that is fixed, whose host code later calls skip. Do "
                         "it outside the step, or compile without `fixed`"));
}

}  // namespace kiln::detail
