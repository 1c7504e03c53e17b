// The limits of a launch, and what a kernel may do while a graph captures it.
#include <future>

#include "check/planted_ops.h"

namespace kiln::test {
namespace {

class Launch : public OnGpu {};

constexpr unsigned threads = 32;
constexpr size_t kibibyte = 1024, declared_bytes = 8 * kibibyte;

/// Passes each value through both kinds of shared memory, at their far ends, and to the neighbouring thread twice.
__global__ void copy_through_shared(const float* x, float* y, size_t dynamic_bytes) {
  __shared__ float declared[declared_bytes / sizeof(float)];
  extern __shared__ float dynamic[];
  float* const first = declared + declared_bytes / sizeof(float) - threads;
  float* const second = dynamic + dynamic_bytes / sizeof(float) - threads;
  first[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  second[threadIdx.x] = first[threadIdx.x ^ 1];
  __syncthreads();
  y[threadIdx.x] = second[threadIdx.x ^ 1];
}

void copy_with(const Call& call, const cuda::LaunchShape& shape) {
  cuda::launch(call, copy_through_shared, shape, call.in<float>(0), call.out<float>(), shape.shared_bytes);
}

const Op& op_that_runs(std::function<void(const Call&)> run) {
  OpRecord record;
  record.kernels.push_back({.name = "gpu", .device = DeviceType::cuda, .run = std::move(run)});
  return plant(std::move(record));
}

const Op& copy_op(const cuda::LaunchShape& shape) {
  return op_that_runs([shape](const Call& call) { copy_with(call, shape); });
}

Tensor values() { return randn({threads}, {.device = Device::cuda()}); }

size_t most_dynamic_bytes() {
  return detail::gpu::properties(Device::cuda()).max_shared_bytes -
         detail::attributes_of(reinterpret_cast<const void*>(copy_through_shared), Device::cuda()).sharedSizeBytes;
}

TEST_F(Launch, ABlockMayTakeAllTheSharedMemory) {
  const Tensor x = values();
  // The second is under 48 KiB by itself, and over it with what the kernel declares.
  for (const size_t bytes : {kibibyte, 44 * kibibyte, most_dynamic_bytes()})
    EXPECT_TRUE(has_same_bits(copy_op({1, threads, bytes})({x}), x)) << bytes << " bytes";
}

TEST_F(Launch, ThreadsMayAskOneKernelForDifferentSharedMemory) {
  const Tensor x = values();
  const auto repeat = [&x](const Op* op) {
    Tensor y = x;
    for (int i = 0; i < 2000; ++i) y = (*op)({y});
    return y;
  };
  const Op &less = copy_op({1, threads, 49 * kibibyte}), &more = copy_op({1, threads, 55 * kibibyte});
  std::future<Tensor> other = std::async(std::launch::async, repeat, &less);
  EXPECT_TRUE(has_same_bits(repeat(&more), x));
  EXPECT_TRUE(has_same_bits(other.get(), x));
}

TEST_F(Launch, PastALimitIsAnErrorWithTheSizes) {
  const Tensor x = values();
  const Op &greedy = copy_op({1, threads, 1024 * kibibyte}), &tall = copy_op({dim3(1, 65536), threads, kibibyte});
  EXPECT_TRUE(fails_with([&] { greedy({x}); }, {"bytes of shared memory, but cuda:0 gives it at most"}));
  EXPECT_TRUE(fails_with([&] { tall({x}); }, {"[1, 65536, 1] blocks of [32, 1, 1] threads"}));
  EXPECT_TRUE(has_same_bits(copy_op({1, threads, kibibyte})({x}), x));
}

TEST_F(Launch, AKernelThatWaitsCannotBeCompiled) {
  const Op& waits = op_that_runs([](const Call& call) {
    copy_with(call, {1, threads, kibibyte});
    synchronize();
  });
  const Tensor x = values();
  EXPECT_TRUE(has_same_bits(waits({x}), x));
  auto refused = compile([&waits](const Tensor& input) { return waits({input}); });
  EXPECT_TRUE(fails_with([&] { refused(x); }, {"a kernel must not wait for the GPU"}));
  auto step = compile([](const Tensor& input) { return input * 2; });
  EXPECT_TRUE(has_same_bits(step(x), x * 2));
}

TEST_F(Launch, AThreadAsksForScratchBeforeItCaptures) {
  static thread_local bool is_planned = false;
  OpRecord record;
  record.kernels.push_back({.name = "gpu",
                            .device = DeviceType::cuda,
                            .scratch =
                                [](const Call& call) {
                                  is_planned = is_planned || call.output().numel() == threads;
                                  return size_t{0};
                                },
                            .run =
                                [](const Call& call) {
                                  require(is_planned || call.output().numel() != threads, "this thread has no plan");
                                  const Tensor& out = call.output();  // of which the kernel writes only the start
                                  cuda::check(cudaMemsetAsync(out.raw_data(), 0, out.nbytes(), cuda::stream_of(call)),
                                              "zeroing");
                                  copy_with(call, {1, threads, kibibyte});
                                }});
  const Op& op = plant(std::move(record));
  auto step = compile([&op](const Tensor& input) { return op({input}); });
  const Tensor x = values(), large = zeros({1 << 22}, x.options());
  step(x);
  const auto grow_and_return = [&] {
    step(large);  // the arena moves, so the first plan captures its graph again
    return step(x);
  };
  EXPECT_TRUE(has_same_bits(std::async(std::launch::async, grow_and_return).get(), x));
}

}  // namespace
}  // namespace kiln::test
