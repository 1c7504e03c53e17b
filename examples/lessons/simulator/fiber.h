#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace simulator {

/// A stack on which a function can stop halfway, and go on later. Each of a block's threads has one.
class Fiber {
 public:
  Fiber();

  /// Makes the next `resume` start `body`, and forgets whatever the fiber was in the middle of.
  void reset(void (*body)()) { body_ = body; }
  /// Runs the fiber until it yields or its body ends.
  void resume();
  /// Called on the fiber: goes back to the caller of `resume`.
  void yield();

  bool holds(uintptr_t address) const { return address - reinterpret_cast<uintptr_t>(stack_.get()) < stack_bytes; }

 private:
  static constexpr size_t stack_bytes = size_t{256} << 10;

  static void enter();

  std::unique_ptr<std::byte[]> stack_;
  void (*body_)() = nullptr;  // until it has started
  std::jmp_buf base_;
  std::jmp_buf stopped_;
};

}  // namespace simulator
