#pragma once

#include <functional>
#include <memory>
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
};

/// What `explain` reports.
struct ExplainOptions {
  bool measure = false;  ///< Time each call, and the whole step. No tensor is changed, nor the random sequence.
};

/// What a compiled step holds.
struct CompileStats {
  int plans = 0;             ///< Kept now.
  int traces = 0;            ///< Made so far.
  int calls = 0;             ///< Op calls in the plan that ran last.
  size_t planned_bytes = 0;  ///< That plan's memory, most of which it shares with the others.
  bool is_graph = false;     ///< Whether it replays as one CUDA graph.
  int lanes = 0;             ///< How many of its calls can run at once.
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

  /// Replays the plan that fits the arguments and the framework's state, tracing `function` first if there is none.
  TensorList run(const TensorList& arguments, const Function& function);
  CompileStats stats() const;
  std::string explain(const ExplainOptions& options) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

template <class T>
concept TupleLike = requires {
  std::tuple_size<T>::value;
};

}  // namespace detail

/// The result of `compile`. One thread at a time may call it.
template <class Step>
class Compiled {
 public:
  explicit Compiled(Step step, const CompileOptions& options = {}) : step_(std::move(step)), plans_(options) {}

  /// Runs the step. Its results are detached, and later calls do not overwrite them.
  template <class... Tensors>
  auto operator()(const Tensors&... arguments) {
    static_assert((std::is_same_v<Tensors, Tensor> && ...), "a compiled step takes tensors only");
    using Result = std::decay_t<std::invoke_result_t<Step&, const Tensors&...>>;
    const auto traced = [this](const TensorList& list) {
      return trace<Result>(list, std::index_sequence_for<Tensors...>());
    };
    return from_list<Result>(plans_.run({arguments...}, traced));
  }

  /// How many plans there are, and the size of the one that ran last.
  CompileStats stats() const { return plans_.stats(); }

  /// A table of the plan that ran last: its kernels in order, with their lanes, shapes and modules, what was fused
  /// into each, and its memory. An error before the first call.
  std::string explain(const ExplainOptions& options = {}) const { return plans_.explain(options); }

 private:
  template <class Result, size_t... I>
  TensorList trace([[maybe_unused]] const TensorList& list, std::index_sequence<I...> /*unused*/) {
    if constexpr (std::is_void_v<Result>) {
      step_(list[I]...);
      return {};
    } else if constexpr (detail::TupleLike<Result>) {
      return std::apply([](const auto&... parts) { return TensorList{parts...}; }, step_(list[I]...));
    } else {
      return TensorList{step_(list[I]...)};
    }
  }

  template <class Result>
  static Result from_list([[maybe_unused]] TensorList&& list) {
    if constexpr (std::is_same_v<Result, Tensor>) {
      return std::move(list[0]);
    } else if constexpr (detail::TupleLike<Result>) {
      return [&]<size_t... I>(std::index_sequence<I...>) { return Result{list[I]...}; }
      (std::make_index_sequence<std::tuple_size_v<Result>>());
    } else if constexpr (!std::is_void_v<Result>) {
      return std::move(list);
    }
  }

  Step step_;
  detail::PlanCache plans_;
};

/// Makes `step` fast: it is traced once for each signature of its arguments, and then replayed with planned memory,
/// on a GPU as one CUDA graph. It takes tensors, and returns nothing, a Tensor, a TensorList, or a pair, tuple or array
/// of tensors.
///
/// Training mode, grad mode, frozen or moved parameters, gradients, the learning rate and the random sequence behave
/// as in an eager step. Any other host value that `step` reads is frozen at its trace, and its host code does not run
/// again. Reading a tensor on the host inside it is an error.
template <class Step>
Compiled<Step> compile(Step step, const CompileOptions& options = {}) {
  return Compiled<Step>(std::move(step), options);
}

}  // namespace kiln
