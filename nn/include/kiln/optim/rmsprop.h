#pragma once

#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// Options of `RMSprop`.
struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;  ///< How much stays of the average of the gradient's square.
  double eps = 1e-8;
  double weight_decay = 0;  ///< Times the parameter, added to the gradient.
  double momentum = 0;
  bool centered = false;  ///< Whether to divide by the gradient's deviation from its average.
};

/// Parameters of an `RMSprop`, and the options in which they differ from the optimizer's.
struct RMSpropGroup {
  TensorList params;
  std::optional<double> lr = {};
  std::optional<double> alpha = {};
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
  std::optional<double> momentum = {};
  std::optional<bool> centered = {};
};

/// Divides each gradient by the root of a moving average of its square, as in PyTorch.
class RMSprop : public Optimizer {
 public:
  explicit RMSprop(const TensorList& parameters, const RMSpropOptions& options = {});
  /// With groups: `RMSprop({{.params = body}, {.params = head, .lr = 1e-2}}, {.lr = 1e-4})`.
  explicit RMSprop(const std::vector<RMSpropGroup>& groups, const RMSpropOptions& options = {});
  RMSprop(std::initializer_list<RMSpropGroup> groups, const RMSpropOptions& options = {})
      : RMSprop(std::vector(groups), options) {}

  /// Adds a group later. Compiled steps are traced again.
  void add_param_group(const RMSpropGroup& group);

 private:
  void update(Update& given) const override;

  RMSpropOptions defaults_;
  std::vector<RMSpropOptions> options_;
};

}  // namespace kiln::optim
