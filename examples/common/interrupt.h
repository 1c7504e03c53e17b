#pragma once

#include <atomic>
#include <csignal>

namespace example {

/// While one lives, Ctrl-C (or SIGTERM) only asks the program to stop, so that it can end its step and save a
/// checkpoint. A second Ctrl-C kills it.
///
///     const Interrupt interrupt;
///     while (step < steps && !interrupt.requested()) ...
///     save(...);
///     if (interrupt.requested()) return interrupt.exit_status();
class Interrupt {
 public:
  Interrupt() {
    received() = 0;
    struct sigaction action = {};
    action.sa_handler = [](int signal) { received() = signal; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(SIGINT, &action, &previous_[0]);
    sigaction(SIGTERM, &action, &previous_[1]);
  }
  ~Interrupt() {
    sigaction(SIGINT, &previous_[0], nullptr);
    sigaction(SIGTERM, &previous_[1], nullptr);
  }
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  bool requested() const { return received() != 0; }
  /// What a shell reports of a program that this signal stopped: 130 for Ctrl-C. With no signal, 0.
  int exit_status() const { return requested() ? 128 + received() : 0; }

 private:
  static std::atomic<int>& received() {
    static constinit std::atomic<int> signal = 0;
    return signal;
  }

  struct sigaction previous_[2] = {};
};

}  // namespace example
