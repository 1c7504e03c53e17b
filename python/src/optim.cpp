#include <set>

#include "bindings.h"
#include "generated.h"

namespace kiln::python {
namespace {

using namespace optim;

/// The Python `Schedule` owns `factor`, so that the garbage collector sees cycles through it. A checkpoint's load
/// calls it without the GIL.
Schedule own_schedule(py::handle factor, std::optional<int64_t> length) {
  return Schedule(
      [factor](int64_t step) -> double {
        const AcquireGil held;
        return py::float_(factor(step));
      },
      length);
}

/// An optimizer whose rule is in Python.
class PythonOptimizer final : public Optimizer {
 public:
  PythonOptimizer(const std::string& kind, const py::object& rule) : Optimizer(interned(kind)), rule_(share(rule)) {}

  using Optimizer::add_group;

 private:
  /// The caller holds the GIL.
  static const char* interned(const std::string& name) {
    static auto* const names = new std::set<std::string>;
    return names->insert(name).first->c_str();
  }

  // The rule gives back the parameter and then its state.
  void update(Update& given) const override {
    given.state = call_with_gil<TensorList>(*rule_, given.group, given.parameter, given.gradient, given.lr, given.step,
                                            given.state);
    given.parameter = given.state.at(0);
    given.state.erase(given.state.begin());
  }

  SharedObject rule_;
};

}  // namespace

void bind_optim(py::module_& module) {
  module.def("add_group", add_group, py::return_value_policy::take_ownership);
  py::class_<PythonOptimizer, Optimizer>(module, "PythonOptimizer")
      .def(py::init<const std::string&, const py::object&>())
      .def("add_group", [](PythonOptimizer& self, const TensorList& params, double lr,
                           const std::vector<std::string>& names) { self.add_group(params, lr, names); });

  py::class_<LBFGS, Optimizer>(module, "LBFGS")
      .def(py::init([](const TensorList& params, const py::dict& given) {
        const Options o("LBFGS", given);
        const std::string search = o.get<std::optional<std::string>>("line_search_fn").value_or("none");
        return std::make_unique<LBFGS>(
            params, LBFGSOptions{o.get<double>("lr"), o.get<int64_t>("max_iter"),
                                 o.get<std::optional<int64_t>>("max_eval"), o.get<double>("tolerance_grad"),
                                 o.get<double>("tolerance_change"), o.get<int64_t>("history_size"),
                                 static_cast<LineSearch>(choice(search, "line_search_fn", {"none", "strong_wolfe"}))});
      }))
      .def("step_with", [](LBFGS& self, const py::object& closure) {
        const ReleaseGil released;
        return self.step([&] { return call_with_gil<Tensor>(closure); });
      });

  py::class_<Schedule>(module, "Schedule").def("at", &Schedule::operator()).def("then", &Schedule::then);
  module.def("own_schedule", own_schedule);
}

}  // namespace kiln::python
