// What can be counted of an op's overhead, and of how memory grows with the batch and the tape.
#include <cstdlib>
#include <new>
#include <thread>

#include "common/models.h"
#include "support/support.h"

namespace {

/// This thread's requests to the heap, from this program and from the library.
constinit thread_local size_t heap_calls = 0, heap_bytes = 0;

}  // namespace

#ifndef __SANITIZE_ADDRESS__  // which has operators of its own
void* operator new(size_t bytes) {
  ++heap_calls;
  heap_bytes += bytes;
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace kiln::test {
namespace {

class Growth : public ::testing::Test {
 protected:
  void SetUp() override {
    const size_t before = heap_calls;
    ::operator delete(::operator new(1));
    if (!is_cache_enabled() || heap_calls == before) GTEST_SKIP() << "a memory checker has the heap";
  }
};

struct Use {
  double calls, bytes, tensor_bytes;
};

/// What `work` asks of the heap, and the most that its tensors hold.
Use use_of(const std::function<void()>& work) {
  reset_peak_memory(Device::cpu());
  const size_t calls = heap_calls, bytes = heap_bytes, held = memory_stats(Device::cpu()).allocated_bytes;
  work();
  return {static_cast<double>(heap_calls - calls), static_cast<double>(heap_bytes - bytes),
          static_cast<double>(memory_stats(Device::cpu()).peak_allocated_bytes - held)};
}

TEST_F(Growth, ARepeatedElementwiseOpAsksTheHeapForNothing) {
  const Tensor a = ones({3}), tracked = ones({3}).requires_grad_();
  const auto ops = [&] { return (a + a) * tracked - 2; };
  ops();
  EXPECT_EQ(use_of(ops).calls, 0);
}

TEST_F(Growth, TensorsOutliveTheThreadThatMadeThem) {
  const Tensor x = full({1}, 3.0).requires_grad_();
  Tensor y;
  std::thread([&] { y = x * x + x; }).join();
  std::thread([&] { std::exchange(y, {}).backward(); }).join();
  EXPECT_EQ(x.grad().item<float>(), 7);
}

TEST_F(Growth, ATapeTakesMemoryInProportionToItsLength) {
  const auto chain = [](int length) {
    empty_cache();
    return use_of([&] {
      const Tensor factor = ones({1}).requires_grad_();
      Tensor y = factor;
      for (int i = 1; i < length; ++i) y = y * factor;
      y.backward();
      EXPECT_EQ(factor.grad().item<float>(), length);
    });
  };
  const Use once = chain(1000), tenfold = chain(10000);
  EXPECT_LT(tenfold.calls, 10.5 * once.calls);
  EXPECT_LT(tenfold.tensor_bytes, 10.5 * once.tensor_bytes);
  EXPECT_LT(tenfold.bytes, 12 * once.bytes);  // lists double as they grow
  EXPECT_LT(tenfold.bytes, 10000 * 2048);
}

TEST_F(Growth, AStepTakesMemoryInProportionToItsBatch) {
  const auto second_step = [](const nn::Sequential& model, const Shape& shape) {
    const Tensor x = randn(shape), y = randint(0, 10, {shape[0]});
    const auto step = [&] { cross_entropy(model(x), y).backward(); };
    step();
    return use_of(step);
  };
  const auto check = [&](const nn::Sequential& model, Shape shape) {
    const Use once = second_step(model, shape);
    shape[0] *= 10;
    const Use tenfold = second_step(model, shape);
    EXPECT_LE(tenfold.tensor_bytes, 10 * once.tensor_bytes) << shape;
    EXPECT_LE(tenfold.calls, 1.5 * once.calls) << shape;
  };
  check(example::mlp(), {64, 784});
  check(example::cnn(), {4, 1, 28, 28});
}

}  // namespace
}  // namespace kiln::test
