#include "kiln/optim.h"

#include <memory>
#include <string>

#include "bindings.h"
#include "options.h"

namespace kiln::python {
namespace {

using namespace optim;

// Python fills in each group's options, so the optimizers' own defaults are never used.

SGDGroup sgd_group(const TensorList& parameters, const Options& o) {
  return {parameters,
          o.get<double>("lr"),
          o.get<double>("momentum"),
          o.get<double>("dampening"),
          o.get<double>("weight_decay"),
          o.get<bool>("nesterov")};
}

AdamGroup adam_group(const TensorList& parameters, const Options& o) {
  return {parameters, o.get<double>("lr"), o.get<std::array<double, 2>>("betas"), o.get<double>("eps"),
          o.get<double>("weight_decay")};
}

std::unique_ptr<Optimizer> make_optimizer(const std::string& kind, const TensorList& parameters,
                                          const py::dict& given) {
  const Options options(kind, given);
  if (kind == "SGD") return std::make_unique<SGD>(std::vector{sgd_group(parameters, options)});
  if (kind == "Adam") return std::make_unique<Adam>(std::vector{adam_group(parameters, options)});
  return std::make_unique<AdamW>(std::vector{adam_group(parameters, options)});
}

void add_group(Optimizer& optimizer, const std::string& kind, const TensorList& parameters, const py::dict& given) {
  const Options options(kind, given);
  if (auto* sgd = dynamic_cast<SGD*>(&optimizer)) return sgd->add_param_group(sgd_group(parameters, options));
  dynamic_cast<Adam&>(optimizer).add_param_group(adam_group(parameters, options));
}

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
  module.def("warmup", warmup);
  module.def("cosine", cosine);
  module.def("step_decay", step_decay);
  module.def("one_cycle", [](int64_t steps, double pct_start, double div_factor, double final_div_factor, bool linear) {
    return one_cycle(steps, {pct_start, div_factor, final_div_factor, linear});
  });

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
      .def("add_group", add_group)
      .def("step", &Optimizer::step_unless, WithoutGil())
      .def("zero_grad", &Optimizer::zero_grad, WithoutGil())
      .def("parameters", &Optimizer::parameters)
      .def("lrs", &Optimizer::lrs)
      .def("set_lrs", &Optimizer::set_lrs)
      .def("set_group_lr", &Optimizer::set_group_lr)
      .def("state_dict", &Optimizer::state_dict)
      .def("load_state_dict", &Optimizer::load_state_dict, WithoutGil());
  module.def("make_optimizer", make_optimizer);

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
