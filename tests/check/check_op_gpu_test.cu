// Mistakes that only CUDA kernels make. Each stays within the check's own memory, so the GPU remains usable.
#include "check/planted_ops.h"

namespace kiln::test {
namespace {

class CheckOpOnGpu : public OnGpu {};

constexpr int threads = 256;

__global__ void square(const float* x, float* y, int64_t n) {
  const int64_t i = cuda::thread_index();
  if (i < n) y[i] = x[i] * x[i];
}

__global__ void square_by_first(const float* x, float* y, int64_t n, float first) {
  const int64_t i = cuda::thread_index();
  if (i < n) y[i] = i == 0 ? first * first : x[i] * x[i];
}

__global__ void take_ticket(unsigned* ticket) { atomicAdd(ticket, 1U); }

int64_t count_of(const Call& call) { return call.output().numel(); }

void launch_square(const Call& call, unsigned blocks, int64_t n) {
  cuda::launch(call, square, {blocks, threads}, call.in<float>(0), call.out<float>(), n);
}

void run_right(const Call& call) { launch_square(call, cuda::blocks_for(count_of(call), threads), count_of(call)); }

/// Checks an op that has only this kernel, for f32.
CheckOpReport check_square(void (*run)(const Call&), bool has_reference = true) {
  OpRecord record;
  record.kernels.push_back({"gpu", DeviceType::cuda, 0, false, takes_f32, {}, {}, run});
  record.keeps = {keep_input(0)};
  if (run == run_right) record.backward = [](const Backward& b) { return TensorList{b.grad() * b.input(0) * 2}; };
  record.samples = samples_shaped({Shape{3, 100}});
  if (has_reference) record.reference = squared;
  return check_op(plant(std::move(record)));
}

TEST_F(CheckOpOnGpu, PassesAnOpWithOnlyAnF32Kernel) {
  const CheckOpReport report = check_square(run_right);
  ASSERT_TRUE(report.ok()) << report;
  EXPECT_GT(report.kernels.at(0).verified_cases, 0);
  EXPECT_GT(report.second_gradient_entries, 0) << report;
  EXPECT_TRUE(skips(report, CheckOpReport::Skipped::What::device)) << report;

  const CheckOpReport alone = check_square(run_right, false);
  ASSERT_TRUE(alone.ok()) << alone;
  EXPECT_TRUE(skips(alone, CheckOpReport::Skipped::What::values)) << alone;
}

TEST_F(CheckOpOnGpu, FindsABlockCountThatIsRoundedDown) {
  const auto run = [](const Call& call) {
    launch_square(call, static_cast<unsigned>(std::max<int64_t>(count_of(call) / threads, 1)), count_of(call));
  };
  EXPECT_TRUE(finds(check_square(run), Fault::unwritten_output, "44 of the 300"));
}

TEST_F(CheckOpOnGpu, FindsALastBlockThatRunsPastTheEnd) {
  const auto run = [](const Call& call) { launch_square(call, cuda::blocks_for(count_of(call), threads), INT64_MAX); };
  EXPECT_TRUE(finds(check_square(run), Fault::writes_outside, "past the end of output 0, first at element 300"));
}

TEST_F(CheckOpOnGpu, FindsATicketThatIsNotPutBack) {
  const auto run = [](const Call& call) {
    run_right(call);
    cuda::launch(call, take_ticket, {1, 1}, call.tickets());
  };
  EXPECT_TRUE(finds(check_square(run), Fault::tickets_left, "ticket 0"));
}

void run_on_default_stream(const Call& call) {
  square<<<cuda::blocks_for(count_of(call), threads), threads>>>(call.in<float>(0), call.out<float>(), count_of(call));
}

TEST_F(CheckOpOnGpu, FindsALaunchOnTheWrongStream) {
  EXPECT_TRUE(finds(check_square(run_on_default_stream), Fault::wrong_replay));
}

TEST_F(CheckOpOnGpu, FindsAValueReadOnTheHostAtLaunch) {
  const auto run = [](const Call& call) {
    float first = 0;
    cuda::check(cudaMemcpy(&first, call.in<float>(0), sizeof(first), cudaMemcpyDeviceToHost), "reading a value");
    cuda::launch(call, square_by_first, {cuda::blocks_for(count_of(call), threads), threads}, call.in<float>(0),
                 call.out<float>(), count_of(call), first);
  };
  EXPECT_TRUE(finds(check_square(run), Fault::wrong_replay));
}

}  // namespace
}  // namespace kiln::test
