#include <mutex>

#include "bindings.h"

namespace kiln::python {
namespace {

/// The plans of one function. It holds no Python object: the function comes with each call. Threads take turns. They
/// wait without the GIL, which the one whose turn it is needs for the step.
class Plans {
 public:
  Plans(bool rewrite, bool overlap, bool fixed, bool regions) : cache_({rewrite, overlap, fixed, regions}) {}

  /// `function` takes a list of tensors and gives one. A fixed step calls it only to trace.
  TensorList run(const TensorList& arguments, py::handle function) {
    const std::lock_guard turn(mutex_);
    return cache_.run(arguments,
                      [function](const TensorList& given) { return call_with_gil<TensorList>(function, given); });
  }

  std::string explain(bool measure) {
    const std::lock_guard turn(mutex_);
    return cache_.explain({measure});
  }

  CompileStats stats() {
    const std::lock_guard turn(mutex_);
    return cache_.stats();
  }

 private:
  detail::PlanCache cache_;
  std::recursive_mutex mutex_;
};

}  // namespace

void bind_compile(py::module_& module) {
  py::class_<Plans>(module, "Plans")
      .def(py::init<bool, bool, bool, bool>())
      .def("run", &Plans::run, WithoutGil())
      .def("explain", &Plans::explain, WithoutGil())
      .def("stats", &Plans::stats, WithoutGil());
}

}  // namespace kiln::python
