#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "io/files.h"
#include "training_run.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Training);

StateDict state_of(const TrainingRun& run) {
  const Folder folder;
  run.checkpoint.save(folder / "state");
  return io::load(folder / "state");
}

/// Runs the current test in a new process, with one more environment variable, and tells whether it passed.
bool passes_in_new_process(std::string variable) {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  std::string program = "/proc/self/exe", brief = "--gtest_brief=1";
  std::string filter = std::string("--gtest_filter=") + test.test_suite_name() + '.' + test.name();
  std::array<char*, 4> arguments = {program.data(), filter.data(), brief.data(), nullptr};
  std::vector<char*> environment = {variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("GTEST_")) environment.push_back(*entry);  // a shard would skip the test
  }
  environment.push_back(nullptr);
  pid_t child = 0;
  int status = -1;
  return posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments.data(), environment.data()) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

TEST_P(Training, TwoStepsACheckpointANewProcessAndTwoMoreGiveTheBitsOfFour) {
  const auto path_of = [](const std::string& folder, bool compiled) {
    return folder + (compiled ? "compiled" : "eager");
  };
  if (const char* folder = std::getenv("KILN_TEST_RESUME_FROM")) {  // NOLINT(concurrency-mt-unsafe)
    for (const bool compiled : {false, true}) {
      TrainingRun resumed(device(), compiled, 99);
      resumed.checkpoint.load(path_of(folder, compiled));
      resumed.train_to(4);
      resumed.checkpoint.save(path_of(folder, compiled));
    }
    return;
  }
  const Folder folder;
  for (const bool compiled : {false, true}) {
    TrainingRun first(device(), compiled);
    first.train_to(2);
    first.checkpoint.save(path_of(folder / "", compiled));
  }
  ASSERT_TRUE(passes_in_new_process("KILN_TEST_RESUME_FROM=" + folder / ""));
  for (const bool compiled : {false, true}) {
    TrainingRun whole(device(), compiled);
    whole.train_to(4);
    EXPECT_TRUE(are_same(io::load(path_of(folder / "", compiled)), state_of(whole))) << "compiled: " << compiled;
  }
}

TEST_P(Training, ALoadAtAnyStepKeepsTheCompiledPlansValid) {
  const Folder folder;
  const std::string path = folder / "checkpoint";
  TrainingRun whole(device(), true);
  whole.train_to(7);
  const StateDict wanted = state_of(whole);
  const int traces = whole.compiled_step.stats().traces;
  for (const int stop : {0, 1, 3, 5}) {
    TrainingRun first(device(), true);
    first.train_to(stop);
    first.checkpoint.save(path);
    whole.checkpoint.load(path);
    EXPECT_EQ(whole.steps, stop);
    whole.train_to(7);
    EXPECT_TRUE(are_same(state_of(whole), wanted)) << "from step " << stop;
  }
  EXPECT_EQ(whole.compiled_step.stats().traces, traces);
}

TEST_P(Training, ACompiledStepFollowsTheEagerOneThroughANewSeedEvalAndTrain) {
  const auto states_of = [](bool compiled) {
    TrainingRun run(device(), compiled);
    std::vector<StateDict> states;
    const auto take_pass = [&] {
      run.train_to(run.steps + 3);
      states.push_back(state_of(run));
    };
    take_pass();
    manual_seed(5);
    take_pass();
    run.model.eval();
    take_pass();
    run.model.train();
    take_pass();
    return states;
  };
  const std::vector<StateDict> eager = states_of(false), compiled = states_of(true);
  for (size_t i = 0; i < eager.size(); ++i) EXPECT_TRUE(are_same(compiled[i], eager[i], 1e-5)) << "after pass " << i;
}

TEST_P(Training, AccumulatedGradientsGiveTheStepOfOneLargeBatch) {
  const Tensor x = randn({12, 4}, on_device()), y = randint(0, 3, {12}, on_device(DType::i64));
  const auto weights_after = [&](int64_t rows, bool compiled) {
    TrainingRun run(device(), compiled);
    run.model.eval();
    optim::SGD optimizer(run.weights, {.lr = 0.5});
    const auto accumulate = [&](const Tensor& inputs, const Tensor& labels) {
      run.scaler.scale(nll_loss(log_softmax(run.model(inputs), -1), labels) * rows / 12).backward();
    };
    const auto update = [&] {
      run.scaler.unscale_(optimizer);
      clip_grad_norm_(run.weights, 0.25);
      run.scaler.step(optimizer);
      run.scaler.update();
      optimizer.zero_grad();
    };
    auto compiled_accumulate = compile(accumulate);
    auto compiled_update = compile(update);
    for (int step = 0; step < 3; ++step) {
      for (const auto& [inputs, labels] : io::batches(x, y, {.size = rows}))
        compiled ? compiled_accumulate(inputs, labels) : accumulate(inputs, labels);
      compiled ? compiled_update() : update();
    }
    return run.model.state_dict();
  };
  const StateDict eager = weights_after(4, false);
  EXPECT_TRUE(are_same(weights_after(4, true), eager, 1e-5));
  EXPECT_TRUE(are_same(eager, weights_after(12, false), 1e-5));
}

}  // namespace
}  // namespace kiln::test
