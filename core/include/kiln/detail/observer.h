#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kiln/kernel/call.h"
#include "kiln/phase.h"

namespace kiln::detail {

/// Named ranges, from the outermost in. Two of one name are told apart by their addresses.
using Ranges = std::vector<std::shared_ptr<const std::string>>;

/// Where in the program a call was made. A compiled step keeps one for each of its calls.
struct Origin {
  std::string module;
  Phase phase = Phase::forward;
  const Op* backward_of = nullptr;    // the op whose rule made the call
  Ranges ranges;                      // those that were begun inside the trace
  std::vector<const Op*> fused = {};  // the ops that `compile` replaced by this call; empty if it is as traced

  static Origin current();
  bool is_current() const;
};

/// The name in this thread's innermost ErrorScope, or an empty one.
const std::string& current_module();

/// Sets the phase of this thread's calls until the scope ends.
class PhaseScope {
 public:
  explicit PhaseScope(Phase phase, const Op* backward_of = nullptr);
  ~PhaseScope();
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;

 private:
  Phase previous_phase_;
  const Op* previous_op_;
};

/// A call whose kernel is chosen and whose tensors have memory.
struct Launch {
  const Call& call;
  const Origin& origin;
  const Stream& stream;
};

/// Sees each launch of the thread that made it, for as long as it lives. It must end on that thread.
class LaunchObserver {
 public:
  /// What it looks at. Later ones stand nearer to the kernel, so that no other observer's work is timed.
  enum class Interest { names, values, time };

  explicit LaunchObserver(Interest interest);
  virtual ~LaunchObserver();
  LaunchObserver(const LaunchObserver&) = delete;
  LaunchObserver& operator=(const LaunchObserver&) = delete;

  /// Must launch the kernel once, which `run` does. It may call ops itself: they are not observed, nor forced.
  virtual void observe(const Launch& launch, const std::function<void()>& run) = 0;
  virtual void range_begins(const std::string& /*name*/) {}
  /// The innermost range ends. It may have begun before this observer did.
  virtual void range_ends() noexcept {}

  Interest interest() const { return interest_; }
  /// The thread's observers are a list by interest, and within one from the oldest to the newest.
  LaunchObserver* next() const { return next_; }

 private:
  Interest interest_;
  LaunchObserver* next_ = nullptr;
};

/// Whether this thread's launches must go through `observe`: all that dispatch pays while nobody looks.
bool is_observed();
/// Whether an observer needs more than names, and so a launch of each kernel on its own, outside any graph.
bool needs_single_launches();
/// Whether an observer looks at what kernels write.
bool are_values_observed();
/// Whether this thread is inside `observe`.
bool is_observing();
/// Calls `run` inside each of this thread's observers.
void observe(const Launch& launch, const std::function<void()>& run);

/// Tells this thread's observers, and NVTX, of a range.
void begin_range(const std::string& name);
void end_range() noexcept;
/// The same inside a trace, where a range only goes into the origins of calls.
void begin_traced_range(const std::string& name);
void end_traced_range() noexcept;

}  // namespace kiln::detail
