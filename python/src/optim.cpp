#include "kiln/optim.h"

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
    const AcquireGil held;
    given.state =
        (*rule_)(given.group, given.parameter, given.gradient, given.lr, given.step, given.state).cast<TensorList>();
    given.parameter = given.state.at(0);
    given.state.erase(given.state.begin());
  }

  SharedObject rule_;
};

void bind_other_optimizers(py::module_& module) {
  py::class_<PythonOptimizer, Optimizer>(module, "PythonOptimizer")
      .def(py::init<const std::string&, const py::object&>())
      .def("add_group", [](PythonOptimizer& self, const TensorList& params, double lr,
                           const std::vector<std::string>& names) { self.add_group(params, lr, names); });

  py::class_<LBFGS, Optimizer>(module, "LBFGS")
      .def(py::init([](const TensorList& params, const py::dict& given) {
        const Options o("LBFGS", given);
        const std::string search = o.maybe<std::string>("line_search_fn").value_or("none");
        return std::make_unique<LBFGS>(
            params, LBFGSOptions{o.get<double>("lr"), o.get<int64_t>("max_iter"), o.maybe<int64_t>("max_eval"),
                                 o.get<double>("tolerance_grad"), o.get<double>("tolerance_change"),
                                 o.get<int64_t>("history_size"),
                                 static_cast<LineSearch>(choice(search, "line_search_fn", {"none", "strong_wolfe"}))});
      }))
      .def("step_with", [](LBFGS& self, const py::object& closure) {
        const ReleaseGil released;
        return self.step([&] {
          const AcquireGil held;
          return closure().cast<Tensor>();
        });
      });
}

void bind_schedules(py::module_& module) {
  py::class_<Schedule>(module, "Schedule").def("at", &Schedule::operator()).def("then", &Schedule::then);
  module.def("own_schedule", own_schedule);

  py::class_<Scheduler>(module, "Scheduler")
      .def(py::init<Optimizer&, Schedule>(), py::keep_alive<1, 2>())
      .def("step", &Scheduler::step)
      .def("step_count", &Scheduler::step_count)
      .def("state_dict", &Scheduler::state_dict)
      .def("load_state_dict", &Scheduler::load_state_dict);
}

}  // namespace

void bind_optim(py::module_& module) {
  py::class_<Optimizer>(module, "Optimizer")
      .def("step", &Optimizer::step_unless, WithoutGil())
      .def("zero_grad", &Optimizer::zero_grad, WithoutGil())
      .def("parameters", &Optimizer::parameters)
      .def("lrs", &Optimizer::lrs)
      .def("set_lrs", &Optimizer::set_lrs)
      .def("set_group_lr", &Optimizer::set_group_lr)
      .def("state_dict", &Optimizer::state_dict)
      .def("load_state_dict", &Optimizer::load_state_dict, WithoutGil());
  module.def("add_group", add_group, py::return_value_policy::take_ownership);

  bind_other_optimizers(module);
  bind_schedules(module);

  py::class_<GradScaler>(module, "GradScaler")
      .def("scale", &GradScaler::scale, WithoutGil())
      .def("unscale_", &GradScaler::unscale_, WithoutGil())
      .def("step", &GradScaler::step, WithoutGil())
      .def("update", &GradScaler::update, WithoutGil())
      .def("get_scale", &GradScaler::get_scale, WithoutGil())
      .def("state_dict", &GradScaler::state_dict)
      .def("load_state_dict", &GradScaler::load_state_dict, WithoutGil());
  module.def("make_scaler", [](Device device, double scale, double growth, double backoff, int64_t interval, bool on) {
    return GradScaler(device, {scale, growth, backoff, interval, on});
  });
}

}  // namespace kiln::python
