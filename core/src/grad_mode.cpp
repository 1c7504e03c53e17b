#include "kiln/grad_mode.h"

#include <utility>

#include "thread_state.h"

namespace kiln {

bool is_grad_enabled() { return detail::this_thread().grad_enabled; }

GradMode::GradMode(bool enabled) : previous_(std::exchange(detail::this_thread().grad_enabled, enabled)) {}

GradMode::~GradMode() { detail::this_thread().grad_enabled = previous_; }

}  // namespace kiln
