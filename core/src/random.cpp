#include "kiln/random.h"

#include <mutex>
#include <utility>

#include "kiln/detail/draw_log.h"
#include "kiln/detail/trace.h"
#include "kiln/detail/worker_thread.h"
#include "kiln/kernel/philox.h"

namespace kiln {
namespace {

std::mutex state_mutex;
RandomState process_state;
constinit thread_local RandomState* own_state = nullptr;

RandomState& state_of_this_thread() { return own_state != nullptr ? *own_state : process_state; }

}  // namespace

detail::OwnRandomSequence::OwnRandomSequence(RandomState start)
    : state_(start), previous_(std::exchange(own_state, &state_)) {}

detail::OwnRandomSequence::~OwnRandomSequence() { own_state = previous_; }

RandomState detail::take_draws(uint64_t count) {
  const std::lock_guard lock(state_mutex);
  RandomState& state = state_of_this_thread();
  const RandomState before = state;
  state.draw += count;
  return before;
}

Draw next_draw(Device device) {
  detail::DrawLog* const log = detail::DrawLog::current();
  if (log != nullptr && log->is_repeating()) return log->repeat();
  detail::Tracer* const tracer = detail::current_tracer();
  Draw draw = tracer != nullptr ? tracer->next_draw(device) : Draw{detail::take_draws(1), {}};
  if (log != nullptr) log->add(draw);
  return draw;
}

void manual_seed(uint64_t seed) {
  detail::forbid_in_trace("manual_seed");
  set_random_state({.seed = seed, .draw = 0});
}

RandomState random_state() {
  detail::forbid_in_trace("random_state");
  return detail::take_draws(0);
}

void set_random_state(RandomState state) {
  detail::forbid_in_trace("set_random_state");
  const std::lock_guard lock(state_mutex);
  state_of_this_thread() = state;
}

}  // namespace kiln
