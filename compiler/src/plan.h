#pragma once

#include <optional>
#include <string>
#include <vector>

#include "executor.h"
#include "kept_copies.h"

namespace kiln::detail {

/// A program with its schedule and memory, and all that a replay must do around its calls to look like the eager step.
class Plan {
 public:
  /// The arena must outlive it.
  Plan(Program program, const CompileOptions& options, Arena& arena, KeptCopies& copies);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  bool fits(const std::vector<ArgumentSignature>& signature, const TensorList& arguments) const;
  TensorList run(const TensorList& arguments);
  CompileStats stats() const;
  /// No other plan of its arena may have run since this one.
  std::string explain(const ExplainOptions& options);

 private:
  void take_memory();
  bool guards_hold() const;
  void check_aliasing(const TensorList& arguments) const;
  TensorList find_inputs(const TensorList& arguments) const;
  TensorList find_outputs(const TensorList& inputs, const TensorList& results) const;
  void recall_gradients(const TensorList& arguments);
  void replay(const TensorList& inputs, TensorList outputs);

  Program program_;
  Arena& arena_;
  std::vector<std::shared_ptr<KeptCopy>> copies_;
  std::optional<Device> gpu_;  // of its graph
  Blueprint blueprint_;
  Boundary boundary_;
  Executor executor_;
  int generation_ = -1;  // the arena's, when the plan took its memory
  bool holds_arguments_ = false;
};

}  // namespace kiln::detail
