#pragma once

#include <exception>
#include <latch>
#include <thread>
#include <vector>

#include "support/support.h"

namespace kiln::test {

inline constexpr int thread_count = 3;

enum class Streams { one_each, the_default };

/// Gives CPU kernels teams of two, so that each thread also has threads of its own.
class TeamsOfTwo {
 public:
  TeamsOfTwo() { set_num_threads(2); }
  ~TeamsOfTwo() { set_num_threads(before_); }
  TeamsOfTwo(const TeamsOfTwo&) = delete;
  TeamsOfTwo& operator=(const TeamsOfTwo&) = delete;

 private:
  int before_ = num_threads();
};

/// What thread `index` computes.
using Work = std::function<TensorList(int index)>;

/// Starts `thread_count` threads at once, and gives their results when the device has finished them.
inline std::vector<TensorList> run_together(Device device, Streams streams, const Work& work) {
  synchronize();  // what the threads share was written on another stream
  std::latch start(thread_count);
  std::vector<TensorList> results(thread_count);
  std::vector<std::exception_ptr> errors(thread_count);
  const auto run = [&](int index) {
    start.arrive_and_wait();
    try {
      const Stream stream = streams == Streams::one_each ? Stream::create(device) : Stream(device);
      const StreamScope scope(stream);
      results[index] = work(index);
      stream.synchronize();
    } catch (...) {
      errors[index] = std::current_exception();
    }
  };
  // Not std::async: with the option that Archer needs, the thread sanitizer sees nothing that its tasks do.
  std::vector<std::jthread> threads(thread_count);
  for (int index = 0; index < thread_count; ++index) threads[index] = std::jthread(run, index);
  threads.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return results;
}

/// Calls `test` for each way that threads can use the device.
inline void for_each_use_of(Device device, const std::function<void(Streams)>& test) {
  const TeamsOfTwo teams;
  for (const Streams streams : {Streams::one_each, Streams::the_default}) {
    SCOPED_TRACE(streams == Streams::one_each ? "with a stream for each thread" : "on the default stream");
    test(streams);
    if (device.is_cpu()) return;  // it has no streams
  }
}

/// The threads come first, so that they race for whatever is made on first use.
inline void expect_same_bits_as_alone(Device device, const Work& work) {
  std::vector<TensorList> alone;
  for_each_use_of(device, [&](Streams streams) {
    const std::vector<TensorList> together = run_together(device, streams, work);
    for (int index = 0; index < thread_count; ++index) {
      if (std::ssize(alone) == index) alone.push_back(work(index));
      ASSERT_FALSE(alone[index].empty());
      ASSERT_EQ(together[index].size(), alone[index].size()) << "results of thread " << index;
      for (size_t i = 0; i < alone[index].size(); ++i)
        ASSERT_TRUE(has_same_bits(together[index][i], alone[index][i])) << "result " << i << " of thread " << index;
    }
  });
}

/// A model with the kinds of layer that have kernels of their own, wide enough for a team to share some of them.
struct SmallNet : nn::Module {
  explicit SmallNet(Device device) { to(device); }

  static Tensor images(Device device) { return randn({8, 2, 12, 12}, {.device = device}); }
  static Tensor labels(Device device) { return tensor<int64_t>({0, 1, 2, 3, 3, 2, 1, 0}).to(device); }

  Tensor operator()(const Tensor& x) const {
    const Tensor tokens = features(x).reshape({-1, 2, 8, 32});
    return head(scaled_dot_product_attention(tokens, tokens, tokens, {.is_causal = true}) + tokens);
  }

  nn::Sequential& features =
      add_module("features", nn::Sequential{nn::Conv2d(2, 8, 3, {.padding = 1}), nn::BatchNorm2d(8), nn::ReLU(),
                                            nn::MaxPool2d(2), nn::Flatten(2), nn::Linear(36, 64)});
  nn::Sequential& head = add_module(
      "head", nn::Sequential{nn::LayerNorm(32), nn::Flatten(), nn::Linear(512, 32), nn::GELU(), nn::Linear(32, 4)});
};

}  // namespace kiln::test
