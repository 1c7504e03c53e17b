#include "kiln/detail/draw_log.h"

#include <utility>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

thread_local DrawLog* innermost_log = nullptr;

}  // namespace

DrawLog::DrawLog(std::vector<Draw>& draws, bool is_repeating)
    : draws_(draws), is_repeating_(is_repeating), previous_(std::exchange(innermost_log, this)) {}

DrawLog::~DrawLog() { innermost_log = previous_; }

DrawLog* DrawLog::current() { return innermost_log; }

Draw DrawLog::repeat() {
  require_in("checkpoint", repeated_ < draws_.size(), "the function made ", draws_.size(),
             " random draws in the forward pass, and more in the backward pass. It must do the same both times");
  return draws_[repeated_++];
}

}  // namespace kiln::detail
