#pragma once

#include <vector>

#include "kiln/kernel/philox.h"

namespace kiln::detail {

/// Until the scope ends, this thread runs a function under `nn::checkpoint`. The first run notes its random draws, and
/// the second gets those in place of new ones.
class DrawLog {
 public:
  DrawLog(std::vector<Draw>& draws, bool is_repeating);
  ~DrawLog();
  DrawLog(const DrawLog&) = delete;
  DrawLog& operator=(const DrawLog&) = delete;

  /// This thread's innermost, or null.
  static DrawLog* current();

  bool is_repeating() const { return is_repeating_; }
  void add(const Draw& draw) { draws_.push_back(draw); }
  Draw repeat();

 private:
  std::vector<Draw>& draws_;
  bool is_repeating_;
  size_t repeated_ = 0;
  DrawLog* previous_;
};

/// Whether this thread is in such a second run, which must not change any state again.
inline bool is_recomputing() { return DrawLog::current() != nullptr && DrawLog::current()->is_repeating(); }

}  // namespace kiln::detail
