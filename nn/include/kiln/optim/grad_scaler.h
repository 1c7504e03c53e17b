#pragma once

#include <cstdint>
#include <map>

#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// Options of `GradScaler`.
struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;     ///< Multiplies the scale after `growth_interval` finite steps in a row.
  double backoff_factor = 0.5;  ///< Multiplies it after a step with an infinite or NaN gradient.
  int64_t growth_interval = 2000;
  bool enabled = true;  ///< If not, `step` only steps the optimizer, so that one loop serves f16 and the other dtypes.
};

/// Scales the loss so that small gradients survive f16, as PyTorch's GradScaler does. All of its state is on the
/// device, so no call but `get_scale` waits, and the others work inside a compiled step.
///
///     scaler.scale(loss).backward();
///     scaler.unscale_(optimizer);  // only if the gradients are to be clipped or read
///     clip_grad_norm_(model.parameters(), 1.0);
///     scaler.step(optimizer);
///     scaler.update();
class GradScaler {
 public:
  /// For losses and parameters on `device`.
  explicit GradScaler(Device device, const GradScalerOptions& options = {});
  GradScaler(GradScaler&&) noexcept = default;
  GradScaler& operator=(GradScaler&&) noexcept = default;

  /// The loss times the scale, in at least f32.
  Tensor scale(const Tensor& loss) const;
  /// Divides the optimizer's gradients by the scale, unless that was done since the last `scale` or step, and notes
  /// whether all are finite.
  void unscale_(const Optimizer& optimizer);
  /// Unscales likewise, and steps the optimizer. If a gradient was not finite, its parameters, state and step counts
  /// stay as they are.
  void step(Optimizer& optimizer);
  /// Grows the scale or backs it off. Call it once an iteration, after every optimizer's step. The scale never grows
  /// past 2^32. It falls below 1, or below a smaller `init_scale`, only while finite losses overflow, and soon returns.
  void update();

  /// The scale, or 1 if scaling is not enabled. It waits for the GPU.
  double get_scale() const;

  /// "scale" and "growth_tracker", which counts finite steps in a row towards `growth_interval`.
  StateDict state_dict() const;
  /// Copies `state` in, in place. After an error nothing has changed.
  void load_state_dict(const StateDict& state);

 private:
  friend class detail::StateLoader;

  Tensor divide_gradients(const char* function, const Optimizer& optimizer);
  void stage(detail::StateLoader& loader);

  GradScalerOptions options_;
  Tensor scale_, growth_tracker_;
  Tensor overflowed_;                         // whether a gradient was not finite since the last update
  Tensor losses_;                             // the sum of those scaled since then
  std::map<const Optimizer*, Tensor> marks_;  // bools that say what has happened to its gradients
};

}  // namespace kiln::optim
