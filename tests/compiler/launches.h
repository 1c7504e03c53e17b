#pragma once

#include <kiln/detail/observer.h>
#include <kiln/kernel/op.h>
#include <kiln/kernel/require.h>

#include "support/support.h"

namespace kiln::test {

/// The calls that a compiled step replays, as in "sum mul+add": the ops that were fused stand for their call.
class Launches : detail::LaunchObserver {
 public:
  template <class Step, class... Tensors>
  static std::string of(Compiled<Step>& step, const Tensors&... arguments) {
    step(arguments...);
    Launches launches;
    {
      const detail::ErrorScope outside(outside_name);  // a replayed call keeps the origin that it was traced with
      step(arguments...);
    }
    return launches.text_;
  }

 private:
  static inline const std::string outside_name = "outside the plan";

  Launches() : LaunchObserver(Interest::names) {}

  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    run();
    if (launch.origin.module == outside_name) return;
    text_ += text_.empty() ? "" : " ";
    if (launch.call.op().name() != "fused") text_ += launch.call.op().name();
    for (size_t i = 0; launch.call.op().name() == "fused" && i < launch.origin.fused.size(); ++i)
      text_ += (i > 0 ? "+" : "") + launch.origin.fused[i]->name();
  }

  std::string text_;
};

/// While it lives, sums add in eager's order: a kernel that is forced is not fused.
struct UnfusedSums {
  explicit UnfusedSums(Device device) : sum("sum", name(device)), mean("mean", name(device)) {}
  static const char* name(Device device) { return device.is_cuda() ? "teams" : "pairwise"; }

  ForceKernel sum, mean;
};

}  // namespace kiln::test
