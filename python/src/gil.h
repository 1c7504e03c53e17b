#pragma once

#include <Python.h>

namespace kiln::python {

/// Lets other Python threads run until the scope ends. Unlike pybind11's own guard, it is safe in a daemon thread
/// that is still at work when the interpreter exits.
class ReleaseGil {
 public:
  ReleaseGil();
  ~ReleaseGil();
  ReleaseGil(const ReleaseGil&) = delete;
  ReleaseGil& operator=(const ReleaseGil&) = delete;

 private:
  PyThreadState* state_;
};

/// Holds the GIL until the scope ends, whether or not this thread had it.
class AcquireGil {
 public:
  AcquireGil();
  ~AcquireGil();
  AcquireGil(const AcquireGil&) = delete;
  AcquireGil& operator=(const AcquireGil&) = delete;

 private:
  bool was_released_;
  PyGILState_STATE state_;
};

/// Makes the process wait, before it destroys kiln's statics, for daemon threads that are inside the library.
void wait_for_calls_at_exit();

}  // namespace kiln::python
