#pragma once

#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// How `Muon` scales the rate of a matrix: by the root of rows / columns if that is above 1, or by 0.2 times the root
/// of its longer side, with which AdamW's rate and weight decay suit it.
enum class AdjustLr : uint8_t { original, match_rms_adamw };

/// Options of `Muon`.
struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;  ///< Each step shrinks a parameter by lr times this.
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};  ///< Of the Newton-Schulz iteration's polynomial.
  double eps = 1e-7;                                                 ///< The least norm by which an update is divided.
  int64_t ns_steps = 5;                                              ///< Rounds of that iteration.
  optim::AdjustLr adjust_lr_fn = AdjustLr::original;
};

/// Parameters of a `Muon`, and the options in which they differ from the optimizer's.
struct MuonGroup {
  TensorList params;
  std::optional<double> lr = {};
  std::optional<double> weight_decay = {};
  std::optional<double> momentum = {};
  std::optional<bool> nesterov = {};
  std::optional<std::array<double, 3>> ns_coefficients = {};
  std::optional<double> eps = {};
  std::optional<int64_t> ns_steps = {};
  std::optional<AdjustLr> adjust_lr_fn = {};
};

/// Momentum whose update of each matrix is made nearly orthogonal, in bf16, as in PyTorch. It takes only matrices,
/// and filters as matrices with a row for each output. Give embeddings, the last layer and all other parameters to an
/// AdamW.
class Muon : public Optimizer {
 public:
  explicit Muon(const TensorList& parameters, const MuonOptions& options = {});
  /// With groups: `Muon({{.params = attention}, {.params = others, .lr = 0.01}}, {.lr = 0.02})`.
  explicit Muon(const std::vector<MuonGroup>& groups, const MuonOptions& options = {});
  Muon(std::initializer_list<MuonGroup> groups, const MuonOptions& options = {}) : Muon(std::vector(groups), options) {}

  /// Adds a group later. Compiled steps are traced again.
  void add_param_group(const MuonGroup& group);

 private:
  void update(Update& given) const final { Optimizer::update(given); }  // a subclass's would never run
  void update_each(std::vector<Update>& all) const override;

  MuonOptions defaults_;
  std::vector<MuonOptions> options_;
};

}  // namespace kiln::optim
