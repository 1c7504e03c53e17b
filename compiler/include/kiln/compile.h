#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "kiln/tensor.h"

namespace kiln {

/// What `compile` may do beyond replaying a step's calls as they were traced.
struct CompileOptions {
  bool rewrite = true;  ///< Drop needless calls and fuse others, which may round differently from the eager step.
  bool overlap = true;  ///< On a GPU, run small calls beside those that they do not depend on. It changes no result.
  bool fixed = false;   ///< Your promise that the step's host code would do the same at each call, so it is skipped.
  bool regions = true;  ///< Run a small network as one generated kernel, which adds a second or two to the first call.
};

/// What `explain` reports.
struct ExplainOptions {
  bool measure = false;  ///< Time each call, and the whole step. No tensor is changed, nor the random sequence.
};

/// What a compiled step holds.
struct CompileStats {
  int plans = 0;             ///< Kept now.
  int traces = 0;            ///< Plans made so far.
  int calls = 0;             ///< Op calls in the plan that ran last.
  size_t planned_bytes = 0;  ///< That plan's memory, most of which it shares with the others.
  bool is_graph = false;     ///< Whether it replays as one CUDA graph.
  int lanes = 0;             ///< How many of its calls can run at once.
  int unplanned_calls = 0;   ///< Calls of the step that ran op by op, because it kept changing.
};

namespace detail {

/// The plans of one function of tensors.
class PlanCache {
 public:
  using Function = std::function<TensorList(const TensorList&)>;

  explicit PlanCache(const CompileOptions& options = {});
  ~PlanCache();
  PlanCache(PlanCache&&) noexcept;
  PlanCache& operator=(PlanCache&&) noexcept;

  /// Whether `run` may skip the function, or give it stand-ins. If not, it calls it once, with the arguments.
  bool is_fixed() const;
  TensorList run(const TensorList& arguments, const Function& function);
  CompileStats stats() const;
  std::string explain(const ExplainOptions& options) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

[[noreturn]] void fail_fixed_types();

template <class T>
concept TupleLike = requires {
  std::tuple_size<T>::value;
};

/// Appends the tensors in a value, which may be one, or an optional, a tuple or a container of such values.
template <class T>
void find_tensors([[maybe_unused]] const T& value, [[maybe_unused]] TensorList& found) {
  if constexpr (std::is_same_v<T, Tensor>) {
    found.push_back(value);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... parts) { (find_tensors(parts, found), ...); }, value);
  } else if constexpr (requires { typename T::value_type; }) {
    using Part = typename T::value_type;
    if constexpr (std::is_same_v<T, std::optional<Part>>) {
      if (value) find_tensors(*value, found);
    } else if constexpr (std::is_class_v<Part> && !std::is_same_v<Part, T> && requires { value.begin(); }) {
      for (const auto& part : value) find_tensors(part, found);
    }
  }
}

/// Whether a result can be made again from the list of its tensors.
template <class T>
constexpr bool is_flat_result() {
  if constexpr (TupleLike<T>) {
    return []<size_t... I>(std::index_sequence<I...>) {
      return (std::is_same_v<std::tuple_element_t<I, T>, Tensor> && ...);
    }
    (std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return std::is_void_v<T> || std::is_same_v<T, Tensor> || std::is_same_v<T, TensorList>;
  }
}

template <class T>
concept ModuleLike = !std::is_final_v<T> && requires(T layer) {
  layer.named_parameters();
};

/// Holds a step. If that is a module, so is this, with the same parameters under the same names.
template <class Step>
class StepHolder {
 protected:
  explicit StepHolder(Step&& step) : step_(std::move(step)) {}
  Step& held_step() { return step_; }

 private:
  Step step_;
};

template <ModuleLike Step>
class StepHolder<Step> : public Step {
 protected:
  explicit StepHolder(Step&& step) : Step(std::move(step)) {}
  Step& held_step() { return *this; }
};

}  // namespace detail

/// The result of `compile`. One thread at a time may call it. A compiled module is that module too.
template <class Step>
class Compiled : public detail::StepHolder<Step> {
 public:
  explicit Compiled(Step step, const CompileOptions& options = {})
      : detail::StepHolder<Step>(std::move(step)), plans_(options) {}

  /// Runs the step. A result whose backward pass has run inside the step comes back detached.
  template <class... Arguments, class Result = std::decay_t<std::invoke_result_t<Step&, Arguments...>>>
  Result operator()(Arguments&&... arguments) {
    TensorList tensors;
    (detail::find_tensors(arguments, tensors), ...);
    if (plans_.is_fixed()) return run_fixed<Result, Arguments...>(tensors, std::index_sequence_for<Arguments...>());
    std::optional<std::conditional_t<std::is_void_v<Result>, bool, Result>> result;
    plans_.run(tensors, [&](const TensorList& /*tensors*/) {
      TensorList results;
      if constexpr (std::is_void_v<Result>) {
        this->held_step()(std::forward<Arguments>(arguments)...);
      } else {
        detail::find_tensors(result.emplace(this->held_step()(std::forward<Arguments>(arguments)...)), results);
      }
      return results;
    });
    if constexpr (!std::is_void_v<Result>) return std::move(*result);
  }

  /// How many plans there are, and the size of the one that ran last.
  CompileStats stats() const { return plans_.stats(); }

  /// A table of the plan that ran last: its kernels in order, with their lanes, shapes and modules, what was fused
  /// into each, and its memory. An error before the first call.
  std::string explain(const ExplainOptions& options = {}) const { return plans_.explain(options); }

 private:
  template <class Result, class... Arguments, size_t... I>
  Result run_fixed([[maybe_unused]] const TensorList& arguments, std::index_sequence<I...> /*unused*/) {
    if constexpr (!(std::is_same_v<std::decay_t<Arguments>, Tensor> && ...) || !detail::is_flat_result<Result>()) {
      detail::fail_fixed_types();
    } else if constexpr (!std::is_invocable_v<Step&, const std::decay_t<Arguments>&...>) {
      detail::fail_fixed_types();
    } else {
      [[maybe_unused]] TensorList list = plans_.run(arguments, [this]([[maybe_unused]] const TensorList& stand_ins) {
        TensorList results;
        if constexpr (std::is_void_v<Result>) {
          this->held_step()(stand_ins[I]...);
        } else {
          detail::find_tensors(this->held_step()(stand_ins[I]...), results);
        }
        return results;
      });
      if constexpr (std::is_same_v<Result, Tensor>) {
        return std::move(list[0]);
      } else if constexpr (detail::TupleLike<Result>) {
        return [&]<size_t... J>(std::index_sequence<J...>) { return Result{list[J]...}; }
        (std::make_index_sequence<std::tuple_size_v<Result>>());
      } else if constexpr (!std::is_void_v<Result>) {
        return list;
      }
    }
  }

  detail::PlanCache plans_;
};

/// Makes `step`, a function or a module, fast, and changes nothing else but its rounding. Each call runs the step's
/// host code and lists its ops. Those then run by a plan that is made once: fused, with planned memory, and on a GPU as
/// one CUDA graph. Reading a tensor on the host inside the step is an error.
template <class Step>
Compiled<Step> compile(Step step, const CompileOptions& options = {}) {
  return Compiled<Step>(std::move(step), options);
}

}  // namespace kiln
