#include <kiln/detail/gpu.h>

#include <set>
#include <thread>

#include "kiln/detail/lane_graph.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Streams);
using GpuStreams = OnGpu;

// Queues enough work that the host runs well ahead of the current stream.
void keep_busy() {
  const Tensor large = zeros({1 << 25}, {.device = Device::cuda()});
  for (int i = 0; i < 100; ++i) large.fill_(i);
}

TEST_P(Streams, ScopesNestAndBelongToTheirThread) {
  const Stream outer = Stream::create(device());
  const Stream inner = Stream::create(device());
  EXPECT_EQ(outer == inner, device().is_cpu());
  {
    const StreamScope outer_scope(outer);
    {
      const StreamScope inner_scope(inner);
      EXPECT_EQ(Stream::current(device()), inner);
      std::thread([] { EXPECT_EQ(Stream::current(device()), Stream(device())); }).join();
    }
    EXPECT_EQ(Stream::current(device()), outer);
  }
  EXPECT_EQ(Stream::current(device()), Stream(device()));
}

TEST_F(GpuStreams, ComeRoundFromAFixedPool) {
  std::set<void*> handles;
  for (int i = 0; i < 200; ++i) handles.insert(Stream::create(Device::cuda()).handle());
  EXPECT_EQ(handles.size(), 32U);
  EXPECT_FALSE(handles.contains(nullptr));
}

TEST_F(GpuStreams, WaitOrdersTwoStreamsWithoutTheHost) {
  const Stream main(Device::cuda());
  const Stream side = Stream::create(Device::cuda());
  const Tensor x = zeros({3}, {.device = Device::cuda()});
  const int64_t before = detail::gpu::synchronization_count();
  side.wait(main);
  {
    const StreamScope scope(side);
    keep_busy();
    x.fill_(7);
  }
  main.wait(side);
  EXPECT_EQ(detail::gpu::synchronization_count(), before);
  EXPECT_TRUE(has_values(x, {7, 7, 7}));
  EXPECT_GT(detail::gpu::synchronization_count(), before);
  EXPECT_TRUE(fails_with([&] { Stream().wait(side); }, {"Stream::wait", "cuda:0"}));
}

TEST_F(GpuStreams, ABlockIsNotReusedWhileAnotherStreamReadsIt) {
  const TensorOptions on_gpu{.device = Device::cuda()};
  const Stream side = Stream::create(Device::cuda());
  Tensor source = full({1000}, 1.0, on_gpu);
  Tensor copy = source + 0;  // also loads the kernel, which would wait for the whole GPU
  side.wait(Stream(Device::cuda()));
  {
    const StreamScope scope(side);
    keep_busy();
    copy = source + 0;
  }
  source = {};
  TensorList overwriters;
  for (int i = 0; i < 8; ++i) overwriters.push_back(full({1000}, 2.0, on_gpu));
  side.synchronize();
  EXPECT_TRUE(has_values(copy, std::vector<double>(1000, 1)));
}

TEST_F(GpuStreams, AQueuedUploadIsSafeFromChangesToItsSource) {
  for (const int64_t size : {100, 3 << 20}) {
    const Tensor host = zeros({size});
    TensorList uploads;
    keep_busy();
    for (int i = 0; i < 4; ++i) uploads.push_back(host.fill_(i).to(Device::cuda()));
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(has_same_bits(uploads[i].to(Device::cpu()), host.fill_(i)));
  }
  EXPECT_GT(pinned_memory_stats().raw_allocations, 0);
  EXPECT_EQ(pinned_memory_stats().allocated_bytes, 0U);
}

TEST_F(GpuStreams, ACaptureRunsOnlyWhenLaunchedAndSurvivesAnException) {
  namespace gpu = detail::gpu;
  const Tensor from = full({2}, 5.0, {.device = Device::cuda()});
  const Tensor to = zeros_like(from);
  const auto queue_copy = [&](gpu::LaneCapture& lanes) {
    const Stream& stream = lanes.stream(0);
    gpu::index_error_record();
    gpu::tickets(stream);
    gpu::copy_on_device(to.raw_data(), from.raw_data(), to.nbytes(), stream);
  };
  const auto queue_and_throw = [&](gpu::LaneCapture& lanes) {
    queue_copy(lanes);
    throw Error("stopped");
  };
  EXPECT_TRUE(fails_with([&] { gpu::capture_lanes(Device::cuda(), 1, queue_and_throw); }, {"stopped"}));
  const auto graph = gpu::capture_lanes(Device::cuda(), 1, queue_copy);
  EXPECT_TRUE(has_values(to, {0, 0}));
  graph->launch(Stream(Device::cuda()), {});
  EXPECT_TRUE(has_values(to, {5, 5}));
}

TEST_P(Streams, AnIndexErrorReadsTheSameEverywhereAndIsThrownOnce) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    EXPECT_TRUE(fails_with(
        [] {
          nll_loss(zeros({3, 2}, on_device()), indices({0, 41, 1}));
        },
        {"nll_loss: target 41 at position 1 is outside [0, 2)"}));
    EXPECT_NO_THROW(synchronize());
  }
}

}  // namespace
}  // namespace kiln::test
