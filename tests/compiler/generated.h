#pragma once

#include <kiln/detail/observer.h>

#include "compiler/src/formula/fusion.h"
#include "support/nvrtc.h"
#include "support/support.h"

namespace kiln::test {

/// Compiles, for GPUs of these compute capabilities, the kernel of each fused call that runs on the CPU.
class KernelCompiler : detail::LaunchObserver {
 public:
  explicit KernelCompiler(std::vector<int> capabilities)
      : LaunchObserver(Interest::names), capabilities_(std::move(capabilities)) {}
  int count = 0;

 private:
  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    run();
    if (launch.call.op().name() != "fused") return;
    const detail::FusedKernel kernel =
        detail::generate_kernel(launch.call.attrs<detail::FusedAttrs>().fusion->formulas);
    EXPECT_EQ(kernel.address_words.size(), launch.call.inputs().size());
    EXPECT_LE(kernel.words.size() * sizeof(uint64_t), 4096);
    for (const int capability : capabilities_)
      EXPECT_NO_THROW(detail::rtc::compile(kernel.source, capability)) << kernel.source.text;
    ++count;
  }

  std::vector<int> capabilities_;
};

}  // namespace kiln::test
