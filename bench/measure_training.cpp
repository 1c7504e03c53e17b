#include <chrono>
#include <cmath>

#include "measure.h"
#include "timing.h"
#include "workloads.h"

namespace bench {
namespace {

enum class Mode { eager, compiled, fixed };

/// A model that learns one random batch. Each starts from the same seed.
class Training {
 public:
  Training(const Case& source, Device device, Mode mode) {
    manual_seed(1);
    workload_ = make_workload(source, device);
    if (device.is_cuda() && source.flag("bf16")) precision_ = DType::bf16;
    optimizer_ = std::make_unique<optim::AdamW>(workload_.model->parameters());
    if (mode != Mode::eager) compiled_.emplace([this] { eager_step(); }, CompileOptions{.fixed = mode == Mode::fixed});
  }
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;

  /// The time of one step.
  Time time(Device device, const Timing& timing) {
    const auto steps = [&] {
      for (int i = 0; i < timing.steps; ++i) step();
    };
    // A second of heavy steps takes a GPU to its power limit, which lowers its clock. Both sides are timed after that.
    const auto warm = std::chrono::steady_clock::now() + std::chrono::seconds(device.is_cuda() ? 2 : 0);
    do {
      steps();
      synchronize();
    } while (std::chrono::steady_clock::now() < warm);
    return summarise(wall_clock_us(steps, timing.replays), timing.steps);
  }

  void step() { compiled_ ? (*compiled_)() : eager_step(); }

  std::string explain() const { return compiled_ ? compiled_->explain({.measure = true}) : ""; }

  Losses losses_of_steps(size_t count) {
    Losses losses(count);
    for (double& loss : losses) {
      step();
      loss = loss_.item<double>();
    }
    return losses;
  }

  /// The batch is read, and each parameter and its two moments are read and written.
  double least_bytes() const {
    size_t bytes = workload_.x.nbytes();
    for (const Tensor& parameter : workload_.model->parameters()) bytes += 6 * parameter.nbytes();
    return static_cast<double>(bytes);
  }

  /// The floor divides them by the f32 peak, which does not limit products in bf16, so those count for nothing.
  double least_operations() const { return precision_ ? 0 : workload_.operations; }

  /// The loss of a model that gives each class the same probability.
  double chance() const { return std::log(static_cast<double>(workload_.classes)); }

 private:
  Tensor forward() const {
    const Autocast autocast(precision_);
    return cross_entropy(workload_.logits(workload_.x), workload_.y);
  }

  void eager_step() {
    optimizer_->zero_grad();
    const Tensor loss = forward();
    loss.backward();
    optimizer_->step();
    loss_ = loss.detach();
  }

  Workload workload_;
  std::optional<DType> precision_;
  std::unique_ptr<optim::AdamW> optimizer_;
  Tensor loss_;
  std::optional<Compiled<std::function<void()>>> compiled_;
};

/// Nothing else is alive meanwhile, and nothing is subtracted from the peak, so what the libraries keep counts too.
StepFigures run_compiled(const Case& source, Device device, const Losses& eager, const Timing& timing) {
  reset_peak_memory(device);
  Training training(source, device, Mode::compiled);
  StepFigures step{training.losses_of_steps(eager.size()), eager, training.chance()};
  step.peak_mib = static_cast<double>(memory_stats(device).peak_allocated_bytes) / (1 << 20);
  step.default_us = training.time(device, timing).median;
  return step;
}

}  // namespace

double first_call_seconds(const Case& source, Device device) {
  Training training(source, device, Mode::compiled);
  return wall_clock_us([&] { training.step(); }, 1).front() / 1e6;
}

void measure_training(Result& result, Device device, const Timing& timing, bool explains) {
  const bool is_compiled = result.source.flag("compiled");
  const int checked_steps = is_compiled ? timing.checked_steps : close_steps;
  const Losses eager = Training(result.source, device, Mode::eager).losses_of_steps(checked_steps);
  std::optional<StepFigures> first_run;
  if (is_compiled) first_run = run_compiled(result.source, device, eager, timing);

  // The peer's graph skips its host code, so the step that is set beside it does too.
  Training training(result.source, device, is_compiled ? Mode::fixed : Mode::eager);
  const Losses losses = training.losses_of_steps(checked_steps);
  check_losses(losses, eager, training.chance());
  check_repeat(first_run ? first_run->losses : eager, losses);
  result.step = std::move(first_run);
  {
    const KernelLog log;
    training.step();
    result.kernels = log.entries();
  }
  result.time = training.time(device, timing);
  result.calls = timing.steps;
  result.bytes = training.least_bytes();
  result.operations = training.least_operations();
  if (explains) result.plan = training.explain();
}

}  // namespace bench
