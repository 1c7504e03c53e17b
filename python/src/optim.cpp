#include "kiln/optim.h"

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
