#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kiln/state_dict.h"
#include "kiln/tensor.h"

namespace kiln {
class Checkpoint;
}

namespace kiln::detail {
class StateLoader;
class TensorNames;
}  // namespace kiln::detail

namespace kiln::optim {

/// One parameter's step, as an optimizer's rule sees it. Its tensors have one device and one dtype: for a 16-bit
/// parameter that is f32, and `parameter` is the master copy.
struct Update {
  size_t group;
  Tensor parameter;  ///< Assign it its new value, or write it in place.
  Tensor gradient;
  Tensor lr;         ///< A scalar.
  Tensor step;       ///< A scalar: 1 at this parameter's first step, and so on.
  TensorList state;  ///< One for each name that `add_group` was given, zeros at first. Assign or write these too.
};

/// Updates parameters from their gradients. For one of your own, call `add_group` and override `update`. The
/// learning rates and the step counts live beside the parameters, so a compiled step sees them change. A parameter's
/// state is made at its first step and follows its device and layout; that of a 16-bit parameter is f32, and
/// includes a master copy: the parameter in f32, in which steps that are too small for 16 bits add up.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Updates each parameter that has a gradient. The others, such as frozen ones, and their state stay as they are.
  void step() { step_unless({}); }
  /// The same, but changes nothing if `skip`, a bool scalar on the parameters' device, is true. It does not wait.
  virtual void step_unless(const Tensor& skip);
  /// Drops the parameters' gradients.
  void zero_grad();

  /// The parameters, group after group.
  TensorList parameters() const;

  /// A group's learning rate.
  double lr(size_t group = 0) const;
  /// Every group's.
  const std::vector<double>& lrs() const { return lrs_; }
  /// Gives all groups this rate in later steps, compiled ones too, with one launch and no wait for a GPU. An error
  /// inside a fixed step.
  void set_lr(double lr);
  /// Likewise, with a rate for each group.
  void set_lrs(const std::vector<double>& lrs);
  /// Likewise, for one group.
  void set_group_lr(size_t group, double lr);

  /// "param_groups.g.lr" for each group g, and for each parameter i that has been stepped "state.i.step" and its other
  /// state by PyTorch's names, such as "state.i.exp_avg". The state's tensors share the optimizer's elements. Once
  /// there is a Scheduler, "param_groups.g.initial_lr" is the rate that it multiplies. An optimizer knows no names, so
  /// i counts through `parameters()`; a Checkpoint uses the model's names.
  StateDict state_dict() const;
  /// Copies `state` in, in place, so that compiled steps stay valid; a parameter that it leaves out starts afresh.
  /// If entries are missing, unexpected or misshapen, the error lists them, and nothing changes.
  void load_state_dict(const StateDict& state);

 protected:
  /// Errors start with `name`, which must outlive the optimizer.
  explicit Optimizer(const char* name);
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  const char* name() const { return name_; }

  /// Adds floating leaves that are in no other group; a repeated one counts once. Each gets a zeroed tensor in its own
  /// shape for each of `moment_names`, under which checkpoints hold them.
  void add_group(const TensorList& parameters, double lr, std::vector<std::string> moment_names = {});

  /// The rule, which `step` calls under NoGrad for each parameter that has a gradient. It need not count steps, nor
  /// care whether the step is skipped. What it assigns is written once every parameter's call has returned.
  virtual void update(Update& given) const;

  /// Values that a step has found, each after the tensor that it is for.
  using Writes = std::vector<std::pair<Tensor, Tensor>>;

 private:
  friend class Scheduler;
  friend class kiln::Checkpoint;
  friend class detail::StateLoader;

  struct Slot {
    Tensor parameter;
    size_t group;
    TensorList state = {};  // the step count, the moments and any master copy; empty before the first step
  };

  /// Steps parameters of one group, device and dtype, by default with `update`. `inputs` holds the learning rate; then
  /// for each parameter itself, its gradient and its slot's state; and last the `skip` of `step_unless`, if any.
  virtual void update_together(size_t group, TensorList inputs, Writes& writes) const;
  /// Calls `update` for each of those parameters. A rule that gains by taking them together overrides it.
  virtual void update_each(std::vector<Update>& all) const;
  Update update_of(size_t group, const Tensor& lr, const TensorList& own, const Tensor& count,
                   const Tensor& skip) const;
  void add_writes(const Update& given, const TensorList& own, const Tensor& count, const Tensor& skip,
                  Writes& writes) const;

  /// For state that is not a moment. `labels` has what the entries of each parameter start with.
  virtual void add_other_state(StateDict& /*state*/, const std::vector<std::string>& /*labels*/) const {}
  virtual void stage_other_state(detail::StateLoader& /*loader*/, const std::vector<std::string>& /*labels*/) {}

  size_t state_size(const Slot& slot) const;
  TensorList completed_state(const Slot& slot, TensorList state) const;
  void prepare_state(Slot& slot) const;
  Tensor lr_for(const Slot& slot);
  void guard_groups() const;

  std::string state_key(const std::string& label, const Slot& slot, size_t entry) const;
  StateDict state_under(const detail::TensorNames* names) const;
  void stage(detail::StateLoader& loader);
  void stage_groups(detail::StateLoader& loader, const std::vector<std::string>& labels);
  void stage_lrs(detail::StateLoader& loader, std::vector<double> lrs, std::vector<double> initial_lrs,
                 bool is_scheduled);
  void stage_slot(detail::StateLoader& loader, const std::string& label, Slot& slot) const;

  const char* name_;
  std::vector<Slot> slots_;
  std::vector<std::vector<std::string>> moment_names_;  // for each group
  std::vector<double> lrs_;
  std::vector<double> initial_lrs_;        // as the caller last gave them, before a scheduler's factor
  bool is_scheduled_ = false;              // if so, those are part of the state
  TensorList lr_copies_;                   // of `lrs_`, for each device and dtype in use
  std::shared_ptr<bool> has_same_groups_;  // shared with fixed steps; false once a group is added
};

/// Options of `SGD`.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;     ///< After the first step, the momentum takes in 1 - dampening of each gradient.
  double weight_decay = 0;  ///< Times the parameter, added to the gradient.
  bool nesterov = false;    ///< Needs momentum, and no dampening.
};

/// Parameters of an `SGD`, and the options in which they differ from the optimizer's.
struct SGDGroup {
  TensorList params;
  std::optional<double> lr = {};
  std::optional<double> momentum = {};
  std::optional<double> dampening = {};
  std::optional<double> weight_decay = {};
  std::optional<bool> nesterov = {};
};

/// Stochastic gradient descent, as in PyTorch, with one launch for all parameters of a group, a device and a dtype.
class SGD : public Optimizer {
 public:
  explicit SGD(const TensorList& parameters, const SGDOptions& options = {});
  /// With groups: `SGD({{.params = body}, {.params = head, .lr = 0.1}}, {.lr = 0.01, .momentum = 0.9})`.
  explicit SGD(const std::vector<SGDGroup>& groups, const SGDOptions& options = {});
  SGD(std::initializer_list<SGDGroup> groups, const SGDOptions& options = {}) : SGD(std::vector(groups), options) {}

  /// Adds a group later. Compiled steps are traced again.
  void add_param_group(const SGDGroup& group);

 private:
  void update(Update& given) const final { Optimizer::update(given); }  // a subclass's would never run
  void update_together(size_t group, TensorList inputs, Writes& writes) const override;

  SGDOptions defaults_;
  std::vector<SGDOptions> options_;
};

/// Options of `Adam`.
struct AdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};  ///< How much stays of the averages of the gradient and of its square.
  double eps = 1e-8;
  double weight_decay = 0;  ///< Times the parameter, added to the gradient.
};

/// Options of `AdamW`.
struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};  ///< How much stays of the averages of the gradient and of its square.
  double eps = 1e-8;
  double weight_decay = 1e-2;  ///< Each step shrinks a parameter by lr times this.
};

/// Parameters of an `Adam` or `AdamW`, and the options in which they differ from the optimizer's.
struct AdamGroup {
  TensorList params;
  std::optional<double> lr = {};
  std::optional<std::array<double, 2>> betas = {};  ///< In two pairs of braces: `{{0.9, 0.95}}`.
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
};

/// Adam, as in PyTorch, with one launch for all parameters of a group, a device and a dtype.
class Adam : public Optimizer {
 public:
  explicit Adam(const TensorList& parameters, const AdamOptions& options = {});
  /// With groups: `Adam({{.params = body}, {.params = head, .lr = 1e-2}}, {.lr = 1e-4})`.
  explicit Adam(const std::vector<AdamGroup>& groups, const AdamOptions& options = {});
  Adam(std::initializer_list<AdamGroup> groups, const AdamOptions& options = {}) : Adam(std::vector(groups), options) {}

  /// Adds a group later. Compiled steps are traced again.
  void add_param_group(const AdamGroup& group);

 private:
  friend class AdamW;

  Adam(const std::vector<AdamGroup>& groups, const AdamOptions& options, bool is_decoupled);
  void update(Update& given) const final { Optimizer::update(given); }  // a subclass's would never run
  void update_together(size_t group, TensorList inputs, Writes& writes) const override;

  AdamOptions defaults_;
  std::vector<AdamOptions> options_;
  bool is_decoupled_;
};

/// Adam with decoupled weight decay, as in PyTorch.
class AdamW : public Adam {
 public:
  explicit AdamW(const TensorList& parameters, const AdamWOptions& options = {});
  /// With groups: `AdamW({{.params = weights}, {.params = biases, .weight_decay = 0}}, {.weight_decay = 0.1})`.
  explicit AdamW(const std::vector<AdamGroup>& groups, const AdamWOptions& options = {});
  AdamW(std::initializer_list<AdamGroup> groups, const AdamWOptions& options = {})
      : AdamW(std::vector(groups), options) {}
};

}  // namespace kiln::optim
