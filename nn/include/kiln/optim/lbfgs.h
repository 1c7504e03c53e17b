#pragma once

#include <functional>

#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// How far `LBFGS` goes along its direction: by the learning rate, or until the loss has fallen and the slope has
/// flattened enough, which are the strong Wolfe conditions.
enum class LineSearch : uint8_t { none, strong_wolfe };

/// Options of `LBFGS`.
struct LBFGSOptions {
  double lr = 1;
  int64_t max_iter = 20;                 ///< Iterations in one step.
  std::optional<int64_t> max_eval = {};  ///< Calls of the closure in one step; by default 1.25 times `max_iter`.
  double tolerance_grad = 1e-7;          ///< A step ends once no element of the gradient is larger.
  double tolerance_change = 1e-9;        ///< Or once the loss or the parameters change by less.
  int64_t history_size = 100;            ///< How many iterations it remembers, at twice the parameters' memory each.
  LineSearch line_search_fn = LineSearch::none;
};

/// Limited-memory BFGS, as in PyTorch, for a loss that is the same function at each call. It has one group, whose
/// parameters are all f32 or all f64, on one device. It reads the loss on the host, so its step cannot be compiled; the
/// closure can.
class LBFGS : public Optimizer {
 public:
  explicit LBFGS(const TensorList& parameters, const LBFGSOptions& options = {});

  /// Runs up to `max_iter` iterations, and returns the first loss. `closure` drops the gradients, finds the loss, calls
  /// `backward` and returns the loss. After an error the parameters and the state are as they were.
  Tensor step(const std::function<Tensor()>& closure);
  /// An error, since a step needs the closure.
  void step_unless(const Tensor& skip) override;

 private:
  /// Each tensor has all the parameters' elements in a row.
  struct History {
    int64_t iterations = 0;
    Tensor gradient, move;           // where the last iteration began, and what it added to the parameters
    TensorList moves, changes;       // of earlier iterations, and how each changed the gradient
    std::vector<double> curvatures;  // the dot product of each such pair
  };

  Tensor iterate(const std::function<Tensor()>& closure, const Tensor& start, History& history) const;
  Tensor direction_from(const Tensor& gradient, History& history) const;
  void add_other_state(StateDict& state, const std::vector<std::string>& labels) const override;
  void stage_other_state(detail::StateLoader& loader, const std::vector<std::string>& labels) override;

  LBFGSOptions options_;
  History history_;
};

}  // namespace kiln::optim
