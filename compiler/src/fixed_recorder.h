#pragma once

#include <unordered_map>

#include "fixed_step.h"
#include "kiln/compile.h"
#include "recorder.h"

namespace kiln::detail {

/// Records a fixed step, and with it all that its host code depends on and does. That code gets stand-ins for the
/// arguments and the gradients, so that these can be told from captured tensors.
class FixedRecorder final : public Recorder {
 public:
  FixedRecorder(std::shared_ptr<RuleCompiler> rule_compiler, const TensorList& arguments);

  std::unique_ptr<FixedStep> record(const PlanCache::Function& function);

  Tensor read_grad(const Tensor& leaf) override;
  void write_grad(const Tensor& leaf, const Tensor& gradient) override;
  void add_constant(const Tensor& tensor) override;
  void observe(const Tensor& tensor) override;
  void note_new_history(const Tensor& tensor) override;
  void guard(const std::function<bool()>& holds) override { step_->guards_.push_back(holds); }

 private:
  /// A guard that a tensor from outside the step stays what it was.
  class Unchanged {
   public:
    explicit Unchanged(const Tensor& tensor);
    bool is_gone() const { return impl_.expired(); }
    bool operator()() const;

   private:
    std::weak_ptr<TensorImpl> impl_;
    Layout layout_;
    const Storage* storage_;
    const std::byte* data_;
    bool requires_grad_;
    std::vector<uint64_t> hooks_;
  };
  struct Gradient {
    Tensor before, after;
  };

  void settle(TensorList& results) override;
  Tensor stand_in_for(const Tensor& tensor, FixedStep::Source source);
  /// The place of a leaf among the step's gradients. None for one that the step made, whose gradient is its own affair.
  std::optional<size_t> use_of(const Tensor& leaf);
  Tensor with_own_storage(Tensor tensor, const char* what);
  void describe(const TensorList& results);

  const TensorList& arguments_;
  TensorList stand_ins_;
  std::unique_ptr<FixedStep> step_ = std::make_unique<FixedStep>();
  std::vector<Gradient> gradients_;  // as the step's
  std::unordered_map<const TensorImpl*, size_t> use_of_;
  /// By a stand-in's storage. `begin` is where its first element lies.
  std::unordered_map<std::shared_ptr<Storage>, FixedStep::Source> sources_;
  std::unordered_map<const TensorImpl*, Unchanged> observed_;
  /// For each captured storage, the first tensor through which the step reached it.
  std::unordered_map<const Storage*, std::pair<std::weak_ptr<TensorImpl>, Shape>> captured_;
  /// The tensors in memory from outside the step into which the tape recorded a write.
  std::vector<std::weak_ptr<TensorImpl>> rewritten_;
};

}  // namespace kiln::detail
