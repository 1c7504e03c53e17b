// What a step does, and what `explain` says, where a fused kernel cannot be had.
#include <kiln/kernel.h>

#include <cstdlib>
#include <iostream>

#include "compiler/recorded_step.h"
#include "compiler/src/passes/formulas.h"
#include "support/nvrtc.h"

namespace kiln::test {
namespace {

constexpr int factor_from_this_file = 3;
KILN_FUNCTOR(Triple, floating, (T x), { return x * T(factor_from_this_file); });

const Op& triple() {
  static const Op& op = define_elementwise<Triple>({.name = "triple_by_a_local_name"});
  return op;
}

/// Compiles the kernels of a step on the CPU as if they were for a GPU.
struct AsOnGpu : detail::KernelLoader {
  std::string appended;  // to each source

  std::string why_unavailable(Device /*device*/) const override { return detail::rtc::why_unavailable(); }

  std::vector<detail::FusionFailure> load(const std::vector<std::shared_ptr<detail::Fusion>>& fusions) const override {
    std::vector<detail::FusionFailure> failed;
    for (const auto& fusion : fusions) {
      detail::rtc::Source source = detail::generate_kernel(fusion->formulas).source;
      source.text += appended;
      try {
        detail::rtc::compile(source, 75);
      } catch (const Error& error) {
        failed.push_back({fusion.get(), error.what()});
      }
    }
    return failed;
  }
};

Tensor chain(const Tensor& x) { return relu(x * 2 + 1); }

/// Whether the result is the eager one, and the explanation holds each of `parts`.
::testing::AssertionResult is_explained(const Tensor& result, const Tensor& wanted, const std::string& text,
                                        std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) return ::testing::AssertionFailure() << part << " is not in\n" << text;
  }
  return has_same_bits(result, wanted);
}

::testing::AssertionResult runs(Tensor (*body)(const Tensor&), const AsOnGpu& loader,
                                std::initializer_list<std::string_view> parts) {
  const Tensor x = randn({9});
  RecordedStep step([&] { return TensorList{body(x)}; });
  detail::fuse(step.program, loader);
  const std::string text = step.run();
  return is_explained(step.results[0], body(x), text, parts);
}

class Unfused : public WithNvrtc {};

TEST_F(Unfused, AKernelThatFailsIsExplained) {
  AsOnGpu loader;
  loader.appended = "\nint f() { return mystery; }";
  EXPECT_TRUE(runs(chain, loader,
                   {"3 calls", "\nnot fused: elementwise ops and casts, because a generated kernel failed: ",
                    "\"mystery\" is undefined\n"}));
}

TEST_F(Unfused, AFunctorThatFailsIsNamedAndTheRestIsFused) {
  EXPECT_TRUE(runs(
      [](const Tensor& x) { return triple()({chain(x)}); }, {},
      {"2 calls", "; fuses mul, add, relu\n", "\nnot fused: triple_by_a_local_name, whose functor does not compile: ",
       "\"factor_from_this_file\" is undefined\n"}));
}

/// NVRTC stays open once it is found, so the check runs in a fresh process.
void expect_without_nvrtc(::testing::AssertionResult (*check)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    setenv("KILN_NVRTC", "/dev/null/libnvrtc.so", 1);  // NOLINT(concurrency-mt-unsafe)
    const ::testing::AssertionResult result = check();
    std::cerr << result.message();
    std::_Exit(result ? 0 : 1);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "");
}

constexpr std::string_view missing = "\nnot fused: elementwise ops and casts, because NVRTC";

TEST(WithoutNvrtc, NothingIsFused) {
  expect_without_nvrtc([] { return runs(chain, {}, {"3 calls", missing, "/dev/null/libnvrtc.so"}); });
}

class WithoutNvrtcOnGpu : public OnGpu {};

TEST_F(WithoutNvrtcOnGpu, AStepRunsUnfused) {
  expect_without_nvrtc([] {
    auto step = compile(chain);
    const Tensor x = randn({2051}, {.device = Device::cuda()}), result = step(x);
    return is_explained(result, chain(x), step.explain(), {"3 calls as one CUDA graph", missing});
  });
}

}  // namespace
}  // namespace kiln::test
