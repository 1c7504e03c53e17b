// Checks every op from its record alone. An op that is added is tested here with no further work.
#include <kiln/kernel/op.h>

#include "support/support.h"

namespace kiln::test {
namespace {

class EveryOp : public ::testing::TestWithParam<std::tuple<const Op*, DeviceType>> {};

TEST_P(EveryOp, PassesCheckOp) {
  const auto [op, device_type] = GetParam();
  if (device_type == DeviceType::cuda && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  const Device device = device_type == DeviceType::cuda ? Device::cuda() : Device::cpu();

  const int seeds = device.is_cuda() ? case_count(1, 5) : case_count(2, 100);
  for (int seed = 1; seed <= seeds; ++seed) {
    CheckOpReport report =
        check_op(*op, {.device = device, .seed = static_cast<uint64_t>(seed), .harder_samples = seed == 1});
    if (device.is_cuda() && device.compute_capability() != 90) {  // some kernels need instructions that it lacks
      std::erase_if(report.findings,
                    [](const auto& finding) { return finding.fault == CheckOpReport::Fault::unreached_kernel; });
    }
    ASSERT_TRUE(report) << "\nwith seed " << seed;

    // More is asked of a built-in op than of a user's: every floating dtype, and a second derivative with the first.
    for (const CheckOpReport::Skipped& skipped : report.skipped)
      ASSERT_NE(skipped.what, CheckOpReport::Skipped::What::dtype) << report;
    if (op->record().backward == nullptr) continue;
    ASSERT_GT(report.second_gradient_entries, 0) << report;
    for (const CheckOpReport::Skipped& skipped : report.skipped)
      ASSERT_NE(skipped.what, CheckOpReport::Skipped::What::second_gradient) << report;
  }
}

// A plan chooses kernels and their scratch before its tensors have memory.
TEST_P(EveryOp, RunsInAPlan) {
  const Op& op = *std::get<0>(GetParam());
  const bool is_on_gpu = std::get<1>(GetParam()) == DeviceType::cuda;
  if (is_on_gpu && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  const auto copies = [&](TensorList tensors) {
    for (Tensor& x : tensors) {
      if (x.defined())
        x = x.to(is_floating(x.dtype()) ? DType::f32 : x.dtype())
                .to(is_on_gpu ? Device::cuda() : Device::cpu())
                .clone();
    }
    return tensors;
  };
  for (const Sample& sample : op.record().samples()) {
    const TensorList inputs = copies(sample.inputs);
    const auto body = [&] { return op.call(copies(inputs), sample.attrs); };
    const TensorList wanted = body(), got = compile(body, {.rewrite = false})();
    ASSERT_EQ(got.size(), wanted.size());
    for (size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(has_same_bits(got[i], wanted[i])) << "output " << i;
  }
}

std::string name_of(const ::testing::TestParamInfo<EveryOp::ParamType>& info) {
  return std::get<0>(info.param)->name() + (std::get<1>(info.param) == DeviceType::cuda ? "_cuda" : "_cpu");
}

// The list is taken before any test runs, so it holds none of the ops that tests define in their bodies.
INSTANTIATE_TEST_SUITE_P(, EveryOp,
                         ::testing::Combine(::testing::ValuesIn(all_ops()),
                                            ::testing::Values(DeviceType::cpu, DeviceType::cuda)),
                         name_of);

}  // namespace
}  // namespace kiln::test
