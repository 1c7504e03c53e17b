#include <kiln/detail/gpu.h>
#include <kiln/kernel.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "io/files.h"

namespace kiln::test {
namespace {

using Json = nlohmann::json;

KILN_DEVICE_SUITE(Profiling);

/// Each launch, as in "mul backward exp".
std::vector<std::string> work_of(const Profile& profile) {
  constexpr std::array phases = {"", " backward", " update"};
  std::vector<std::string> work;
  work.reserve(profile.launches.size());
  for (const Profile::Launch& launch : profile.launches) {
    work.push_back(launch.op + phases[static_cast<size_t>(launch.phase)] + (launch.backward_of.empty() ? "" : " ") +
                   launch.backward_of);
  }
  return work;
}

std::vector<std::string> range_names(const Profile& profile) {
  std::vector<std::string> names;
  names.reserve(profile.ranges.size());
  for (const Profile::Range& range : profile.ranges) names.push_back(range.name);
  return names;
}

/// The trace's spans.
std::vector<Json> saved_spans(const Profile& profile) {
  const Folder folder;
  profile.save_trace(folder / "trace.json");
  auto events = Json::parse(content_of(folder / "trace.json")).at("traceEvents").get<std::vector<Json>>();
  std::erase_if(events, [](const Json& event) { return event.at("ph") != "X"; });
  return events;
}

Profile made_up_profile() {
  Profile profile;
  profile.seconds = 0.01;
  profile.ranges = {{"step", 0, 0.005, 0.003}, {"step", 0.005, 0.004, 0.001}};
  profile.launches = {{{"exp", "flat", {}, Phase::forward, "", 0.001, 2e6, 1e6}, "head", "f32 [8]", 0, 0.002},
                      {{"mul", "flat", {}, Phase::backward, "exp", 0.002, 8e6, 4e6}, "", ""},
                      {{"mul", "flat", {}, Phase::backward, "exp", 0.001, 4e6, 2e6}, "", ""}};
  return profile;
}

TEST_P(Profiling, TellsThePartsOfAStepApart) {
  const Tensor w = floats({1, 2}).requires_grad_();
  optim::SGD optimizer({w});
  const auto step = [&] {
    optimizer.zero_grad();
    sum(exp(w)).backward();
    optimizer.step();
  };
  auto compiled = compile(step, {.rewrite = false});
  compiled();
  const std::vector<std::string> wanted = {"exp", "sum", "fill backward", "mul backward exp", "sgd update"};
  for (const auto& run : std::vector<std::function<void()>>{step, std::ref(compiled)}) {
    optimizer.zero_grad();
    Profiler profiler;
    run();
    EXPECT_EQ(work_of(profiler.stop()), wanted);
  }
  EXPECT_EQ(compiled.stats().traces, 1);
}

TEST_P(Profiling, RecordsKernelModuleAndCost) {
  nn::Sequential net{nn::Linear(8, 4, {.bias = false})};
  net.to(device());
  const Tensor x = ones({16, 8}, on_device());
  const KernelLog log;
  Profiler profiler;
  net(x);
  const Profile profile = profiler.stop();
  ASSERT_EQ(profile.launches.size(), 1);
  const Profile::Launch& launch = profile.launches[0];
  EXPECT_EQ(launch.kernel, log.entries().at(0).kernel);
  EXPECT_EQ(launch.device, device());
  EXPECT_EQ(launch.module, "0");
  EXPECT_EQ(launch.inputs, "f32 [16, 8], f32 [4, 8]");
  EXPECT_EQ(launch.operations, 2 * 16 * 8 * 4);
  EXPECT_EQ(launch.bytes, 4 * (16 * 8 + 4 * 8 + 16 * 4));
  EXPECT_EQ(saved_spans(profile).size(), device().is_cuda() ? 2 : 1);
}

TEST_P(Profiling, TimesEachOfManyLaunchesWithoutWaiting) {
  const Tensor x = zeros({1000}, on_device());
  const int64_t waits = detail::gpu::synchronization_count();
  Profiler profiler;
  for (int i = 0; i < 1000; ++i) x += 1;
  EXPECT_EQ(detail::gpu::synchronization_count() - waits, device().is_cuda() ? 1 : 0);  // to set the clocks
  const Profile profile = profiler.stop();
  ASSERT_EQ(profile.launches.size(), 1000);
  double last_end = 0;
  for (const Profile::Launch& launch : profile.launches) {
    ASSERT_GT(launch.seconds, 0);
    ASSERT_GE(launch.start, last_end);
    last_end = launch.start + launch.seconds;
  }
  EXPECT_EQ(profile.by_op().at(0).calls, 1000);
  EXPECT_TRUE(has_values(x[0], {1000}));
}

TEST_P(Profiling, NumbersStreams) {
  const Tensor x = zeros({4}, on_device()), y = zeros({4}, on_device());
  synchronize();
  Profiler profiler;
  x += 1;
  {
    const StreamScope scope(Stream::create(device()));
    y += 1;
  }
  const Profile profile = profiler.stop();
  EXPECT_EQ(profile.launches.at(0).stream, 0);
  EXPECT_EQ(profile.launches.at(1).stream, device().is_cuda() ? 1 : 0);
}

TEST_P(Profiling, RangesHoldTheirLaunchesInEagerAndCompiledSteps) {
  const Tensor x = floats({1, 2});
  const auto step = [&] {
    const ProfileRange whole("whole");
    for (int i = 0; i < 2; ++i) {
      const ProfileRange part("part");
      x += 1;
    }
    x *= 2;
  };
  auto compiled = compile(step);
  compiled();
  for (const auto& run : std::vector<std::function<void()>>{step, std::ref(compiled)}) {
    Profiler profiler;
    run();
    x -= 1;
    const Profile profile = profiler.stop();
    ASSERT_EQ(range_names(profile), (std::vector<std::string>{"whole", "part", "part"}));
    const auto seconds = [&](size_t i) { return profile.launches.at(i).seconds; };
    EXPECT_NEAR(profile.ranges[0].kernel_seconds, seconds(0) + seconds(1) + seconds(2), 1e-12);
    EXPECT_NEAR(profile.ranges[2].kernel_seconds, seconds(1), 1e-12);
  }
}

TEST_P(Profiling, LeavesOutTheAnomalyModesChecksAndFailedCalls) {
  const Tensor x = floats({0, 1});
  Profiler profiler;
  const AnomalyMode mode;
  exp(x);
  EXPECT_THROW(log(x), AnomalyError);
  EXPECT_THROW(matmul(x, x.unsqueeze(0)), Error);
  EXPECT_EQ(work_of(profiler.stop()), (std::vector<std::string>{"exp", "log"}));
}

TEST(Profiler, MayStartAndStopInsideRangesAndBesideOtherObservers) {
  const Tensor x = ones({2});
  auto before = std::make_unique<ProfileRange>("before");
  auto log = std::make_unique<KernelLog>();
  Profiler profiler;
  before.reset();
  log.reset();
  const ProfileRange open("open");
  exp(x);
  std::thread([&] { neg(x); }).join();
  EXPECT_THROW(index_select(x, 0, tensor<int64_t>({5})), Error);  // by its kernel
  const Profile profile = profiler.stop();
  EXPECT_EQ(work_of(profile), std::vector<std::string>{"exp"});
  EXPECT_EQ(range_names(profile), std::vector<std::string>{"open"});
  EXPECT_EQ(profile.ranges.at(0).kernel_seconds, profile.launches.at(0).seconds);
  EXPECT_TRUE(fails_with([&] { profiler.stop(); }, {"stopped already"}));
  EXPECT_TRUE(fails_with([] { compile([] { const Profiler inside; })(); }, {"Profiler", "inside a compiled step"}));
}

TEST(Profiler, PrintsATableByOp) {
  EXPECT_EQ(detail::concat(made_up_profile()),
            "op   phase            kernel  device  calls  total ms  mean us  share  GB/s  GFLOP/s\n"
            "mul  backward of exp  flat    cpu         2     3.000   1500.0  75.0%   4.0      2.0\n"
            "exp  forward          flat    cpu         1     1.000   1000.0  25.0%   2.0      1.0\n"
            "3 kernels took 4.000 of 10.000 ms: forward 1.000, backward 3.000\n"
            "\n"
            "range  calls  host ms  kernel ms\n"
            "step       2    9.000      4.000\n");
  EXPECT_EQ(detail::concat(Profile{}), "0 kernels took 0.000 of 0.000 ms\n");
}

TEST(Profiler, WritesAChromeTraceWhateverTheNames) {
  Profile profile = made_up_profile();
  const std::string awkward("\"},\\\n\0é", 8);
  profile.ranges[0].name = awkward + "\xff";
  const std::vector<Json> spans = saved_spans(profile);
  ASSERT_EQ(spans.size(), 5);
  EXPECT_EQ(spans[0].at("name"), awkward + "�");
  EXPECT_EQ(spans[2].at("name"), "exp");
  EXPECT_EQ(spans[2].at("ts"), 2000);
  EXPECT_EQ(spans[2].at("dur"), 1000);
  EXPECT_EQ(spans[2].at("args").at("module"), "head");
  EXPECT_EQ(spans[3].at("args").at("phase"), "backward of exp");
  EXPECT_TRUE(saved_spans({}).empty());

  const Folder folder;
  EXPECT_TRUE(fails_with([&] { profile.save_trace(folder / "none/trace.json"); }, {"save_trace", "none/trace.json"}));
  EXPECT_TRUE(fails_with([&] { profile.save_trace(folder / "trace.png"); }, {"another format", ".json"}));
}

}  // namespace
}  // namespace kiln::test
