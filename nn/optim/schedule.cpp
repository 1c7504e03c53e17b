#include "kiln/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "kiln/detail/trace.h"
#include "kiln/ops/factory.h"
#include "optim/options.h"
#include "state_loading.h"

namespace kiln::optim {
namespace {

/// The share of `length` that `done` is, from 0 to 1. Nothing is left of a phase that has no length.
double share_of(double done, double length) { return length > 0 ? std::clamp(done / length, 0.0, 1.0) : 1; }

double half_cosine(double from, double to, double share) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * share)) / 2;
}

void check_steps(const char* function, const char* name, int64_t steps, int64_t least) {
  require_in(function, steps >= least, name, " must be at least ", least, " but is ", steps);
}

}  // namespace

Schedule::Schedule(std::function<double(int64_t)> factor, std::optional<int64_t> length)
    : factor_(std::move(factor)), length_(length) {
  require_in("Schedule", factor_ != nullptr, "the function is empty");
  check_steps("Schedule", "the length", length.value_or(0), 0);
}

double Schedule::operator()(int64_t step) const {
  check_steps("Schedule", "the step", step, 0);
  const double factor = factor_(step);
  require_in("Schedule", is_valid_option(factor), "a factor must be finite and not negative, but that of step ", step,
             " is ", factor);
  return factor;
}

Schedule Schedule::then(const Schedule& next) const {
  if (!length_) fail("Schedule::then: the first schedule has no end. Give it one: Schedule(first, length)");
  const int64_t start = *length_;
  std::optional<int64_t> length;
  if (next.length_ && *next.length_ <= INT64_MAX - start) length = start + *next.length_;
  return Schedule(
      [first = *this, next, start](int64_t step) { return step < start ? first(step) : next(step - start); }, length);
}

Schedule warmup(int64_t steps, std::optional<double> start_factor) {
  check_steps("warmup", "steps", steps, 0);
  const double start = start_factor.value_or(1 / (static_cast<double>(steps) + 1));
  check_option("warmup", "start_factor", start);
  return Schedule([=](int64_t step) { return std::lerp(start, 1.0, share_of(step, steps)); }, steps);
}

Schedule cosine(int64_t steps, double end_factor) {
  check_steps("cosine", "steps", steps, 0);
  check_option("cosine", "end_factor", end_factor);
  return Schedule([=](int64_t step) { return half_cosine(1, end_factor, share_of(step, steps)); }, steps);
}

Schedule step_decay(int64_t step_size, double gamma) {
  check_steps("step_decay", "step_size", step_size, 1);
  check_option("step_decay", "gamma", gamma);
  return Schedule([=](int64_t step) {
    const int64_t drops = step / step_size;
    return std::pow(gamma, static_cast<double>(drops));
  });
}

Schedule one_cycle(int64_t total_steps, const OneCycleOptions& options) {
  check_steps("one_cycle", "total_steps", total_steps, 1);
  require_in("one_cycle", options.pct_start >= 0 && options.pct_start <= 1, "pct_start must be in [0, 1] but is ",
             options.pct_start);
  require_in("one_cycle", options.div_factor > 0 && options.final_div_factor > 0,
             "div_factor and final_div_factor must be positive, but are ", options.div_factor, " and ",
             options.final_div_factor);
  const double first = 1 / options.div_factor, last = first / options.final_div_factor;
  const double peak = options.pct_start * static_cast<double>(total_steps) - 1;
  const auto end = static_cast<double>(total_steps - 1);
  const auto between = [linear = options.linear](double from, double to, double share) {
    return linear ? std::lerp(from, to, share) : half_cosine(from, to, share);
  };
  const auto factor = [=](int64_t step) {
    const double now = std::min(static_cast<double>(step), end);
    return now <= peak ? between(first, 1, share_of(now, peak)) : between(1, last, share_of(now - peak, end - peak));
  };
  return Schedule(factor, total_steps);
}

Scheduler::Scheduler(Optimizer& optimizer, Schedule schedule) : optimizer_(&optimizer), schedule_(std::move(schedule)) {
  detail::forbid_in_trace("Scheduler");
  go_to(0);
}

void Scheduler::step() { go_to(step_count_ + 1); }

/// A group that was added since the last step has the base rate that it was given.
std::vector<double> Scheduler::base_lrs() const {
  std::vector<double> lrs = optimizer_->initial_lrs_;
  std::copy_n(base_lrs_.begin(), std::min(base_lrs_.size(), lrs.size()), lrs.begin());
  return lrs;
}

void Scheduler::go_to(int64_t step) {
  detail::forbid_if_fixed("Scheduler::step");
  if (detail::Tracer* tracer = detail::current_tracer())
    tracer->on_failure([this, old = step_count_] { step_count_ = old; });
  const double factor = schedule_(step);
  base_lrs_ = base_lrs();
  std::vector<double> lrs = base_lrs_;
  for (double& lr : lrs) lr *= factor;
  optimizer_->set_lrs(lrs);
  optimizer_->initial_lrs_ = base_lrs_;
  optimizer_->is_scheduled_ = true;
  step_count_ = step;
}

StateDict Scheduler::state_dict() const {
  detail::forbid_in_trace("Scheduler::state_dict");
  return {{"step", full({}, step_count_)}, {"base_lrs", tensor(base_lrs())}};
}

void Scheduler::load_state_dict(const StateDict& state) {
  detail::forbid_in_trace("Scheduler::load_state_dict");
  detail::load_part(*this, state);
}

/// An optimizer that is loaded too keeps its saved rates, which `set_lr` or another scheduler may have set.
void Scheduler::stage(detail::StateLoader& loader) {
  const int64_t step = loader.integer("step", 0, INT64_MAX - 1);
  std::vector<double> lrs = loader.copy("base_lrs", tensor(base_lrs())).to_vector<double>();
  for (const double lr : lrs) {
    if (!is_valid_option(lr)) loader.reject("base_lrs", detail::concat("holds ", lr, ", which is no learning rate"));
  }
  if (const auto groups = loader.saved_groups.find(optimizer_); groups != loader.saved_groups.end()) {
    const std::vector<double> saved = lrs;
    std::ranges::transform(groups->second, lrs.begin(), [&](size_t group) { return saved[group]; });
    loader.then([optimizer = optimizer_, lrs]() mutable {
      if (!optimizer->is_scheduled_) optimizer->initial_lrs_.swap(lrs);  // format 1 has them only here
    });
  } else {
    const double factor = schedule_(step);
    std::vector<double> scaled = lrs;
    for (double& lr : scaled) {
      if (std::isfinite(lr) && std::isinf(lr * factor))
        loader.reject("base_lrs", detail::concat("holds ", lr, ", which overflows"));
      lr *= factor;
    }
    optimizer_->stage_lrs(loader, std::move(scaled), lrs, true);
  }
  loader.then([this, step, lrs]() mutable {
    step_count_ = step;
    base_lrs_.swap(lrs);
  });
}

}  // namespace kiln::optim
