#include "kiln/detail/observer.h"

#include <utility>

#include "kiln/detail/gpu_timing.h"
#include "thread_state.h"

namespace kiln::detail {
namespace {

struct OriginState {
  Phase phase = Phase::forward;
  const Op* backward_of = nullptr;
  ThreadStack<Ranges::value_type> traced_ranges;
};

constinit thread_local OriginState state;

bool has_observer_of(LaunchObserver::Interest interest) {
  const LaunchObserver* observer = this_thread().first_observer;
  while (observer != nullptr && observer->interest() != interest) observer = observer->next();
  return observer != nullptr;
}

void observe_from(LaunchObserver* observer, const Launch& launch, const std::function<void()>& run) {
  if (observer == nullptr) return run();
  observer->observe(launch, [&] { observe_from(observer->next(), launch, run); });
}

}  // namespace

Origin Origin::current() {
  const Ranges* const ranges = state.traced_ranges.get();
  return {current_module(), state.phase, state.backward_of, ranges != nullptr ? *ranges : Ranges()};
}

bool Origin::is_current() const {
  const Ranges* const open = state.traced_ranges.get();
  return backward_of == state.backward_of && phase == state.phase && module == current_module() &&
         (open != nullptr ? ranges == *open : ranges.empty());
}

PhaseScope::PhaseScope(Phase phase, const Op* backward_of)
    : previous_phase_(std::exchange(state.phase, phase)), previous_op_(std::exchange(state.backward_of, backward_of)) {}

PhaseScope::~PhaseScope() {
  state.phase = previous_phase_;
  state.backward_of = previous_op_;
}

LaunchObserver::LaunchObserver(Interest interest) : interest_(interest) {
  LaunchObserver** link = &this_thread().first_observer;
  while (*link != nullptr && (*link)->interest_ <= interest) link = &(*link)->next_;
  next_ = std::exchange(*link, this);
}

LaunchObserver::~LaunchObserver() {
  LaunchObserver** link = &this_thread().first_observer;
  while (*link != nullptr && *link != this) link = &(*link)->next_;
  if (*link == this) *link = next_;
}

bool is_observed() { return this_thread().is_observed(); }

bool is_observing() { return this_thread().is_observing; }

bool needs_single_launches() { return are_values_observed() || has_observer_of(LaunchObserver::Interest::time); }

bool are_values_observed() { return has_observer_of(LaunchObserver::Interest::values); }

void observe(const Launch& launch, const std::function<void()>& run) {
  struct Observing {
    bool previous = std::exchange(this_thread().is_observing, true);
    ~Observing() { this_thread().is_observing = previous; }
  } const observing;
  observe_from(this_thread().first_observer, launch, run);
}

void begin_range(const std::string& name) {
  for (LaunchObserver* observer = this_thread().first_observer; observer != nullptr; observer = observer->next())
    observer->range_begins(name);
  gpu::push_nvtx_range(name.c_str());
}

void end_range() noexcept {
  gpu::pop_nvtx_range();
  for (LaunchObserver* observer = this_thread().first_observer; observer != nullptr; observer = observer->next())
    observer->range_ends();
}

void begin_traced_range(const std::string& name) {
  state.traced_ranges.push(std::make_shared<const std::string>(name));
}

void end_traced_range() noexcept { state.traced_ranges.pop(); }

}  // namespace kiln::detail
