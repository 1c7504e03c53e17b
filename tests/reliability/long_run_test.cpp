// Memory stays flat over a long run. KILN_LONG_TESTS makes it 100,000 steps.
#include <cmath>

#include "heap.h"
#include "support/support.h"

namespace kiln::test {
namespace {

constexpr int round_steps = 100;  // after which the run has done all that it ever does

/// With dropout, clipping, a schedule, two batch sizes, hooks that come and go, and a loss that is read now and then.
class LongRun {
 public:
  LongRun(Device device, bool is_compiled) : is_compiled_(is_compiled), x_(randn({8, 4}, {.device = device})) {
    model_.to(device);
  }

  void run_round() {
    for (int i = 0; i < round_steps; ++i) {
      // Each new hook takes another plan, so a compiled step keeps dropping its oldest.
      const HookHandle hook = i == 0 ? register_hook(weights_[0], halve) : HookHandle();
      const Tensor x = x_.slice(0, 0, i % 10 == 9 ? 5 : 8);
      const Tensor loss = is_compiled_ ? compiled_(x) : step(x);
      hook.remove();
      scheduler_.step();
      if (i % 25 == 0) last_loss = loss.item<double>();
    }
    synchronize();
  }

  double last_loss = 0;

 private:
  static Tensor halve(const Tensor& gradient) { return gradient * 0.5; }

  Tensor step(const Tensor& x) {
    optimizer_.zero_grad();
    const Tensor y = model_(x);
    register_hook(y, halve);
    const Tensor loss = mse_loss(y, x);
    loss.backward();
    clip_grad_norm_(weights_, 1);
    optimizer_.step();
    return loss.detach();
  }

  bool is_compiled_;
  Tensor x_;
  nn::Sequential model_{nn::Linear(4, 8), nn::ReLU(), nn::Dropout(0.1), nn::Linear(8, 4)};
  TensorList weights_ = model_.parameters();
  optim::AdamW optimizer_{{{.params = {weights_[0], weights_[2]}}, {.params = {weights_[1], weights_[3]}, .lr = 0.01}}};
  optim::Scheduler scheduler_{optimizer_, optim::cosine(100'000)};
  Compiled<std::function<Tensor(const Tensor&)>> compiled_{[this](const Tensor& x) { return step(x); }};
};

void expect_flat_memory(Device device, bool is_compiled) {
  LongRun run(device, is_compiled);
  for (int round = 0; round < (is_compiled ? 20 : 3); ++round) run.run_round();  // until the cache of plans is full
  const MemoryStats warm = memory_stats(device), warm_host = memory_stats(Device::cpu());
  const int64_t warm_heap = heap::live_bytes();

  for (int round = 0; round < case_count(2000, 100'000) / round_steps; ++round) run.run_round();
  const int64_t heap_growth = heap::live_bytes() - warm_heap;
  const MemoryStats end = memory_stats(device), end_host = memory_stats(Device::cpu());
  EXPECT_TRUE(std::isfinite(run.last_loss));
  EXPECT_EQ(end.allocated_bytes, warm.allocated_bytes);
  EXPECT_EQ(end.reserved_bytes, warm.reserved_bytes);
  EXPECT_EQ(end_host.allocated_bytes, warm_host.allocated_bytes);
  EXPECT_EQ(end_host.reserved_bytes, warm_host.reserved_bytes);
  EXPECT_EQ(pinned_memory_stats().allocated_bytes, 0U);
  EXPECT_TRUE(!is_cache_enabled() || end.raw_allocations == warm.raw_allocations);
  // The same requests may get slightly larger blocks from malloc. A GPU's queue of uploads varies in length too.
  EXPECT_LE(heap_growth, device.is_cpu() ? 4096 : 65536);
  ::testing::Test::RecordProperty("heap_growth", std::to_string(heap_growth));
}

KILN_DEVICE_SUITE(FlatMemory);

TEST_P(FlatMemory, OverManyEagerSteps) { expect_flat_memory(device(), false); }

TEST_P(FlatMemory, OverManyCompiledSteps) { expect_flat_memory(device(), true); }

}  // namespace
}  // namespace kiln::test
