#pragma once

#include <cstdint>

#include "kiln/kernel/call.h"

namespace kiln {
namespace detail {

/// A bad index that a CUDA kernel met, in host memory that the GPU can write. A later op or synchronisation
/// throws it, or else the process fails at its exit.
struct IndexErrorRecord {
  unsigned claimed;  // the first thread to set this writes the rest, then `complete`
  unsigned complete;
  const char* op;
  const char* what;
  int64_t value, position, limit;
};

/// If the record is complete, clears it and throws its error.
void throw_if_recorded(IndexErrorRecord& record);

}  // namespace detail

/// Reports an index outside [0, limit), in the same words on every device. Pass it to a kernel by value.
class IndexError {
 public:
  /// `what` is a literal: the index's name, such as "target", or a message with {position}, {value} and {limit}.
  IndexError(const Call& call, const char* what);

  /// On the CPU this throws; in a CUDA kernel it records the error and returns, and the kernel skips the element.
  KILN_HOST_DEVICE void report(int64_t value, int64_t position, int64_t limit) const {
#ifdef __CUDA_ARCH__
    if (atomicCAS(&record_->claimed, 0U, 1U) != 0) return;
    record_->op = op_;
    record_->what = what_;
    record_->value = value;
    record_->position = position;
    record_->limit = limit;
    __threadfence_system();
    record_->complete = 1;
#else
    raise(value, position, limit);
#endif
  }

 private:
  [[noreturn]] void raise(int64_t value, int64_t position, int64_t limit) const;

  detail::IndexErrorRecord* record_;
  const char* op_;
  const char* what_;
};

}  // namespace kiln
