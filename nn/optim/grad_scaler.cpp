#include "kiln/optim/grad_scaler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "kiln/detail/gradient_ops.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/reduce.h"
#include "optim/whole_step.h"
#include "state_loading.h"

namespace kiln::optim {
namespace {

// An optimizer's marks. They are on the device too, so that its calls may be split among compiled steps in any way.
// A scaled loss clears the second, so that an iteration which starts again after a failure unscales its new gradients.
constexpr int is_unscaled = 0, is_unscaled_since_loss = 1, has_overflow = 2;

Tensor make_marks(Device device) {
  const detail::TracerScope untraced(nullptr);
  return zeros({3}, {DType::boolean, device});
}

/// The first optimizer takes the marks that wait under null.
const Tensor& marks_of(const Optimizer& optimizer, std::map<const Optimizer*, Tensor>& marks, Device device) {
  if (auto unclaimed = marks.extract(nullptr)) {
    unclaimed.key() = &optimizer;
    marks.insert(std::move(unclaimed));
  }
  if (!marks.contains(&optimizer)) marks.emplace(&optimizer, make_marks(device));
  return marks.at(&optimizer);
}

bool is_valid_scale(double scale) { return scale >= FLT_MIN && scale <= FLT_MAX; }

}  // namespace

GradScaler::GradScaler(Device device, const GradScalerOptions& options) : options_(options) {
  constexpr const char* name = "GradScaler";
  detail::forbid_in_trace(name);
  require_in(name, is_valid_scale(options.init_scale), "init_scale must be a positive f32 but is ", options.init_scale);
  require_in(name, options.growth_factor > 1 && std::isfinite(options.growth_factor),
             "growth_factor must be finite and above 1, but is ", options.growth_factor);
  require_in(name, options.backoff_factor > 0 && options.backoff_factor < 1, "backoff_factor must be in (0, 1) but is ",
             options.backoff_factor);
  require_in(name, options.growth_interval > 0, "growth_interval must be positive but is ", options.growth_interval);
  scale_ = full({}, options.init_scale, {DType::f32, device});
  growth_tracker_ = zeros({}, {DType::i64, device});
  overflowed_ = zeros({}, {DType::boolean, device});
  losses_ = zeros_like(scale_);
  marks_.emplace(nullptr, make_marks(device));  // now, since `scale` may be traced before any optimizer is seen
}

Tensor GradScaler::scale(const Tensor& loss) const {
  if (!options_.enabled) return loss;
  require_in("GradScaler::scale", is_floating(loss.dtype()), "needs a floating loss but got ", loss.dtype());
  require_in("GradScaler::scale", loss.device() == scale_.device(), "the loss is on ", loss.device(),
             " but the scaler on ", scale_.device());
  for (const auto& entry : marks_) entry.second[is_unscaled_since_loss].fill_(false);
  const Tensor values = loss.detach().to(DType::f32);
  losses_ += values.rank() == 0 ? values : sum(values);
  const DType dtype = compute_dtype(loss.dtype());
  return loss.to(dtype) * scale_.to(dtype);
}

/// Returns the optimizer's marks.
Tensor GradScaler::divide_gradients(const char* function, const Optimizer& optimizer) {
  std::vector<TensorList> lists = gradients_by_kind(function, optimizer.parameters());
  for (const TensorList& list : lists) {
    require_in(function, list[0].device() == scale_.device(), "a parameter is on ", list[0].device(),
               " but the scaler on ", scale_.device());
    require_in(function, list[0].dtype() != DType::f16,
               "a parameter is f16, in which unscaled gradients would underflow. Keep it in f32, and use Autocast");
  }
  const Tensor& marks = marks_of(optimizer, marks_, scale_.device());
  for (TensorList& list : lists) {
    list.insert(list.begin(), {scale_, marks[is_unscaled], marks[has_overflow], overflowed_});
    gradients::run(gradients::Unscale{}, std::move(list));
  }
  return marks;
}

void GradScaler::unscale_(const Optimizer& optimizer) {
  if (!options_.enabled) return;
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  const Tensor& marks = marks_of(optimizer, marks_, scale_.device());
  detail::run_all_or_none([&] {
    marks[is_unscaled].copy_(marks[is_unscaled_since_loss]);
    divide_gradients("GradScaler::unscale_", optimizer);
    marks.slice(0, is_unscaled, has_overflow).fill_(true);
  });
}

void GradScaler::step(Optimizer& optimizer) {
  if (!options_.enabled) return optimizer.step();
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  run_whole_step(optimizer, [&] {
    const Tensor marks = divide_gradients("GradScaler::step", optimizer);
    optimizer.step_unless(marks[has_overflow]);
    marks.fill_(false);
  });
}

void GradScaler::update() {
  if (!options_.enabled) return;
  const detail::PhaseScope phase(Phase::update);
  detail::run_all_or_none([&] {
    gradients::run(gradients::UpdateScale{options_.growth_factor, options_.backoff_factor, options_.growth_interval,
                                          std::min(options_.init_scale, 1.0)},
                   {scale_, growth_tracker_, overflowed_, losses_});
    for (const auto& entry : marks_) entry.second.fill_(false);  // of an optimizer that was unscaled, but not stepped
  });
}

double GradScaler::get_scale() const { return options_.enabled ? scale_.item<double>() : 1; }

StateDict GradScaler::state_dict() const { return {{"scale", scale_}, {"growth_tracker", growth_tracker_}}; }

void GradScaler::load_state_dict(const StateDict& state) {
  detail::forbid_in_trace("GradScaler::load_state_dict");
  detail::load_part(*this, state);
}

void GradScaler::stage(detail::StateLoader& loader) {
  const double scale = loader.number("scale");
  if (!is_valid_scale(scale)) loader.reject("scale", detail::concat("is ", scale, " but must be a positive f32"));
  loader.write(scale_, full_like(scale_, scale));
  loader.write(growth_tracker_, full_like(growth_tracker_, loader.integer("growth_tracker")));
  loader.write(overflowed_, zeros_like(overflowed_));
  loader.write(losses_, zeros_like(losses_));
  for (const auto& entry : marks_) loader.write(entry.second, zeros_like(entry.second));
}

}  // namespace kiln::optim
