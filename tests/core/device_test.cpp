#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

#include "kiln/autocast.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Devices);

TEST_P(Devices, ParseTheirOwnNames) {
  EXPECT_EQ(to_string(device()), device().is_cuda() ? "cuda:0" : "cpu");
  EXPECT_EQ(Device::parse(to_string(device())), device());
  EXPECT_EQ(Device::parse(device().is_cuda() ? "cuda" : "cpu"), device());
  EXPECT_FALSE(device().hardware_name().empty());
}

TEST_P(Devices, NameTheDtypeOfTheirMatrixUnits) {
  const int capability = device().compute_capability();
  EXPECT_EQ(capability >= 75, device().is_cuda());
  EXPECT_EQ(best_autocast_dtype(device()).has_value(), device().is_cuda());
  EXPECT_EQ(best_autocast_dtype(device()) == DType::bf16, capability >= 80);
}

TEST(Device, BestIsAGpuWhereThereIsOne) {
  EXPECT_EQ(Device::best().is_cuda(), cuda_device_count() > 0);
  EXPECT_EQ(Device::parse("best"), Device::best());
}

TEST(Device, RefusesOtherNames) {
  for (const char* text : {"", "gpu", "cuda:", "cuda:-1", "cuda:0x", "cuda0", "cuda:99999999999", "cpu:1"}) {
    EXPECT_TRUE(fails_with([&] { Device::parse(text); }, {text, "expected cpu, cuda, cuda:N or best"}));
  }
}

TEST(Device, AMissingGpuIsAnError) {
  EXPECT_TRUE(fails_with([] { Device::parse("cuda:256"); }, {"cuda:256 is not available: "}));
  EXPECT_THROW(Device::cuda(cuda_device_count()), Error);
  EXPECT_THROW(Device::cuda(-1), Error);
}

class ForkedGpu : public OnGpu {};

TEST_F(ForkedGpu, TheChildIsToldWhyItCannotUseIt) {
  const Tensor x = ones({3}, {.device = Device::cuda()});
  synchronize();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);  // rather than hang
    const ::testing::AssertionResult result = fails_with([&] { x.fill_(2); }, {"in the child of a fork"});
    std::cerr << result.message();
    _exit(result ? 0 : 1);
  }
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(has_values(x, {1, 1, 1}));
}

}  // namespace
}  // namespace kiln::test
