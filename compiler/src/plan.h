#pragma once

#include <optional>
#include <string>
#include <vector>

#include "executor.h"
#include "kept_copies.h"
#include "kiln/compile.h"

namespace kiln::detail {

/// A program with its schedule and memory, ready to be replayed on any binding that it was made for.
class Plan {
 public:
  /// The arena must outlive it.
  Plan(Program program, const CompileOptions& options, Arena& arena, KeptCopies& copies);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  /// Whether input `i` is loaded, or lies where the plan expects it.
  bool takes(size_t i, const Input& input) const {
    return program_.in_place[i] == nullptr || program_.in_place[i]->data() == input.address();
  }

  /// Takes all the memory that a replay needs. Gradients that are no longer wanted are best dropped before.
  void prepare(const Binding& binding);
  void replay(const Binding& binding);

  CompileStats stats() const;
  /// No other plan of its arena may have run since this one.
  std::string explain(const ExplainOptions& options);

 private:
  /// Whether the arena has grown since the plan's graph was captured.
  bool needs_capture() const { return generation_ != arena_.generation(); }
  void take_memory();

  Program program_;
  Arena& arena_;
  std::vector<std::pair<std::shared_ptr<KeptCopy>, size_t>> copies_;  // each with the input that is its weight
  std::optional<Device> gpu_;                                         // of its graph
  Blueprint blueprint_;
  Boundary boundary_;
  std::optional<Executor> executor_;
  int generation_ = -1;  // the arena's, when the plan took its memory
  int64_t settings_ = current_settings();
  /// For `explain`: each input of the last replay and, if it was used in place, where its storage began. Empty if that
  /// replay failed.
  std::optional<std::vector<std::pair<std::weak_ptr<Storage>, const std::byte*>>> last_inputs_;
};

}  // namespace kiln::detail
