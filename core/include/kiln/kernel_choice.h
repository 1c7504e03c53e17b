#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/device.h"

namespace kiln {
namespace detail {
class LaunchObserver;
}

/// Makes this thread run an op with the named kernel until the scope ends, on devices that have one of that name.
/// A call that the kernel does not accept is then an error.
class ForceKernel {
 public:
  ForceKernel(std::string_view op, std::string_view kernel);
  ~ForceKernel();
  ForceKernel(const ForceKernel&) = delete;
  ForceKernel& operator=(const ForceKernel&) = delete;
};

/// Lists the kernels that this thread launches while it lives, those of compiled steps included.
class KernelLog {
 public:
  /// One launch.
  struct Entry {
    std::string op;
    std::string kernel;
    Device device;
  };

  KernelLog();
  ~KernelLog();
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;

  /// The launches so far, in order.
  const std::vector<Entry>& entries() const { return entries_; }
  /// How often this op ran; with `kernel`, how often by that kernel.
  int count(std::string_view op, std::string_view kernel = {}) const;

 private:
  mutable std::vector<Entry> entries_;  // a log is filled even where it is declared const
  std::unique_ptr<detail::LaunchObserver> observer_;
};

}  // namespace kiln
