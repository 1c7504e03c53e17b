#include "gil.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace kiln::python {
namespace {

using namespace std::chrono_literals;

std::atomic<int> threads_in_library = 0;
thread_local bool in_library = false;

// Returns the previous value.
bool set_in_library(bool value) {
  threads_in_library += static_cast<int>(value) - static_cast<int>(in_library);
  return std::exchange(in_library, value);
}

// Before 3.14, an exiting interpreter ends a thread that asks for the GIL by unwinding its stack, which aborts the
// process at the first destructor. Such a thread sleeps instead, as it does in later versions.
template <class Function>
auto take_gil(Function take) {
  try {
    return take();
  } catch (...) {
    for (;;) std::this_thread::sleep_for(1h);
  }
}

}  // namespace

ReleaseGil::ReleaseGil() {
  set_in_library(true);
  state_ = PyEval_SaveThread();
}

ReleaseGil::~ReleaseGil() {
  set_in_library(false);
  take_gil([this] { PyEval_RestoreThread(state_); });
}

AcquireGil::AcquireGil() : was_released_(set_in_library(false)), state_(take_gil(PyGILState_Ensure)) {}

AcquireGil::~AcquireGil() {
  set_in_library(was_released_);
  PyGILState_Release(state_);
}

void wait_for_calls_at_exit() {
  Py_AtExit([] {
    const auto limit = std::chrono::steady_clock::now() + 10s;  // a call may be blocked for good, as on a pipe
    while (threads_in_library > 0 && std::chrono::steady_clock::now() < limit) std::this_thread::sleep_for(1ms);
  });
}

}  // namespace kiln::python
