// A bad index on a GPU must be reported even by a program that reads nothing back.
#include <kiln/detail/gpu.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "kiln/detail/lending.h"
#include "support/support.h"

namespace kiln::test {
namespace {

class UnreadIndexError : public OnGpu {
 protected:
  static Tensor loss_for(int64_t label) {
    return nll_loss(zeros({3, 2}, {.device = Device::cuda()}), full({3}, label, {DType::i64, Device::cuda()}));
  }

  /// The message of what `action` throws, with no synchronisation after it.
  static std::string error_of(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      return error.what();
    }
    return "nothing was thrown";
  }

  /// Lets the kernel run, as time would, without reporting.
  static void make_one() {
    loss_for(41);
    detail::wait_quietly(Device::cuda());
  }

  static constexpr const char* message = "nll_loss: target 41 at position 0 is outside [0, 2)";
};

TEST_F(UnreadIndexError, IsThrownOnceByALaterOp) {
  const Tensor x = ones({2}, {.device = Device::cuda()});
  make_one();
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, error_of([&] { x += 1; }));
  EXPECT_TRUE(has_values(x + 1, {2, 2}));
}

TEST_F(UnreadIndexError, IsThrownByALaterCompiledCall) {
  const Tensor x = ones({2}, {.device = Device::cuda()});
  auto step = compile([&] { x += 1; });
  for (int i = 0; i < 2; ++i) step();
  make_one();
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, error_of([&] { step(); }));
  step();
  EXPECT_TRUE(has_values(x, {4, 4}));
}

TEST_F(UnreadIndexError, CostsSoundOpsNoWait) {
  loss_for(1);
  const int64_t before = detail::gpu::synchronization_count();
  for (int i = 0; i < 10; ++i) loss_for(1);
  EXPECT_EQ(detail::gpu::synchronization_count(), before);
}

TEST_F(UnreadIndexError, StopsASaveFromAnyStream) {
  const std::string path = ::testing::TempDir() + "kiln_unread_" + std::to_string(getpid()) + ".safetensors";
  {
    const StreamScope scope(Stream::create(Device::cuda()));
    loss_for(41);
  }
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, error_of([&] { io::save_tensor(path, ones({2})); }));
  EXPECT_FALSE(std::filesystem::remove(path));
}

TEST_F(UnreadIndexError, FailsTheProcessAtItsExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto use_and_exit = [](int64_t label) {
    loss_for(label);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): leaving is what is tested
  };
  EXPECT_EXIT(use_and_exit(41), ::testing::ExitedWithCode(1), "nll_loss: target 41");
  EXPECT_EXIT(use_and_exit(1), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace kiln::test
