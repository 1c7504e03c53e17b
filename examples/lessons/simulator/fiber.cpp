// ucontext only sets a stack up. Its switches make a system call each, so they are left to _longjmp, whose fortified
// form would refuse to jump to another stack.
#undef _FORTIFY_SOURCE

#include "simulator/fiber.h"

#include <ucontext.h>

#include <utility>

namespace simulator {
namespace {

std::jmp_buf scheduler;
Fiber* entered = nullptr;

}  // namespace

Fiber::Fiber() : stack_(new std::byte[stack_bytes]) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_.get();
  context.uc_stack.ss_size = stack_bytes;
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  entered = this;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void Fiber::enter() {
  if (_setjmp(entered->base_) != 0) std::exchange(entered->body_, nullptr)();
  _longjmp(scheduler, 1);
}

void Fiber::resume() {
  entered = this;
  if (_setjmp(scheduler) == 0) _longjmp(body_ != nullptr ? base_ : stopped_, 1);
}

void Fiber::yield() {
  if (_setjmp(stopped_) == 0) _longjmp(scheduler, 1);
}

}  // namespace simulator
