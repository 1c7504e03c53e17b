#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kiln/gradcheck.h"
#include "kiln/random.h"
#include "module_state.h"
#include "src/tensor_lists.h"

namespace kiln::detail::gradients {

using Values = std::vector<double>;
using Report = GradcheckReport;

/// What is to be checked. For second derivatives, the functions are gradients.
struct Problem {
  int order = 1;
  GradcheckFunction function = {};
  /// Gives the same values, for the differences. It need not record them on the tape.
  GradcheckFunction unrecorded = {};
  GradcheckFunction reference = {};
  const nn::Module* module = nullptr;
  TensorList inputs = {};
  /// The names of the last inputs, which are upstream gradients.
  std::vector<std::string> upstream_names = {};
  std::vector<std::string> input_names = {};  // of the others; a list may be short
  std::vector<std::string> output_names = {};

  const char* caller() const { return order == 1 ? "gradcheck" : "gradgradcheck"; }
};

/// A variable or an output. The elements of all variables lie end to end in one list, as do those of all outputs.
struct Part {
  size_t place;  // among the subject's tensors, or the function's results
  int number;    // in the report
  std::string name;
  Shape shape;
  TensorOptions options;
  int64_t offset;

  int64_t size() const { return shape.numel(); }
  Shape index(int64_t flat) const;
  /// This part's share of the whole list.
  template <class List>
  auto of(List& all) const {
    return std::span(all).subspan(offset, size());
  }
};

/// A backward rule failed. That is a finding, whereas a failure of the function is the caller's.
class BackwardError : public Error {
 public:
  using Error::Error;
};

/// `grad` of the outputs that have an upstream gradient and are tracked. It throws a BackwardError.
TensorList pull(const TensorList& outputs, const TensorList& upstream, const TensorList& leaves, bool create_graph);

/// Runs the function on private copies, always from the same random state. Results come to the host in batches.
class Subject {
 public:
  /// New values for some of the variables.
  using Point = std::vector<std::pair<size_t, Values>>;
  /// One recorded forward pass.
  struct Run {
    TensorList tensors;
    TensorList leaves;   // one for each variable
    TensorList results;  // as the function gave them
    std::vector<bool> reaches;
    Point point;
  };

  /// With `in_f64`, the gradient too is taken of f64 copies.
  Subject(const Problem& problem, bool in_f64);

  const std::vector<Part>& variables() const { return variables_; }
  const std::vector<Part>& outputs() const { return outputs_; }
  const Values& variable_values() const { return variable_values_; }
  const Values& output_values() const { return output_values_; }
  /// The names of the floating outputs that are left out, since they need no gradient while others do.
  const std::vector<std::string>& constant_outputs() const { return constant_outputs_; }
  /// The coarsest of the variables and outputs.
  DType dtype() const;
  /// Whether the tape led from an output to this variable.
  bool reaches(size_t variable) const { return first_.reaches[variable]; }

  /// The point at which each element has the value that `move` gives for its variable, and its place among all.
  Point moved(const std::function<double(const Part&, size_t)>& move) const;

  const Run& first_run() const { return first_; }
  Run run(const Point& point = {}) const;
  Values values_of(const Run& run) const;
  /// What the variables hold after that run, and any backward passes over it.
  Values variables_of(const Run& run) const;
  /// Makes `pull_back` record each tape anew, for a backward pass that overwrites what it has kept.
  void use_tapes_once() { uses_tapes_once_ = true; }
  bool is_parameter(const Part& variable) const { return variable.place >= problem_.inputs.size(); }
  /// The gradients of all variables, for each of `count` lists of upstream gradients. A list has a place for each of
  /// `outputs()`, which may be undefined.
  std::vector<Values> pull_back(const Run& run, size_t count, const std::function<TensorList(size_t)>& upstream) const;
  /// One backward pass over this very run.
  Values pull_back_once(const Run& run, const TensorList& upstream) const {
    return pull_back_on(run, 0, 1, [&](size_t) { return upstream; })[0];
  }
  /// A list for `pull_back` that feeds one output.
  TensorList upstream_for(size_t output, const Values& values) const;

  /// Chooses what `evaluate` runs.
  void use(Report::Method method);
  /// The outputs at each of `count` points. With `may_refuse`, they are NaN where the function throws an Error.
  std::vector<Values> evaluate(size_t count, const std::function<Point(size_t)>& point, bool may_refuse = false) const;
  /// The last such error.
  const std::string& refusal() const { return refusal_; }

 private:
  std::vector<Values> pull_back_on(const Run& run, size_t first, size_t count,
                                   const std::function<TensorList(size_t)>& upstream) const;
  TensorList call(const GradcheckFunction& function, const TensorList& tensors) const;
  void check_results(const TensorList& results, bool must_be_f64) const;
  std::span<const Tensor> module_share(const TensorList& tensors) const;

  const Problem& problem_;
  ModuleState module_;
  RandomState random_ = random_state();
  Report::Method method_ = Report::Method::f64;
  TensorList tensors_;  // detached: the inputs, then the module's
  TensorList centre_;   // the same, in the dtypes that `evaluate` uses
  std::vector<bool> is_tracked_;
  std::vector<Part> variables_, outputs_;
  Values variable_values_, output_values_;
  std::vector<std::string> constant_outputs_;
  Run first_;
  bool uses_tapes_once_ = false;
  mutable std::string refusal_;
};

}  // namespace kiln::detail::gradients
