// Each request for memory that moving a model, or loading state, makes is failed in turn.
#include <unistd.h>

#include <filesystem>

#include "heap.h"
#include "trainer.h"

namespace kiln::test {
namespace {

using Change = std::function<void(Trainer&)>;

Snapshot everything_in(const Trainer& run) {
  return run.state().add("", run.model.state_dict()).add_gradients(run.model.parameters());
}

/// Makes `change` to a run of `steps` steps. A failure must change nothing, and the next try must do all of it.
void expect_all_or_nothing(Device device, const std::vector<MemorySource>& sources, int steps, const Change& change) {
  const auto start = [&] {
    auto run = std::make_unique<Trainer>(device, Recipe{.has_adam = true});
    for (int number = 0; number < steps; ++number) run->run_step(number);
    return run;
  };
  const auto undisturbed = start();
  const Snapshot before = everything_in(*undisturbed);
  change(*undisturbed);
  const Snapshot after = everything_in(*undisturbed);
  ASSERT_FALSE(after.equals(before));

  int thrown = 0;
  for (const MemorySource& source : sources) {
    thrown += for_each_request(source, [&](size_t nth) {
      const auto run = start();
      const RandomState random = random_state();
      const Outcome outcome = run_with_failure(source, nth, [&] { change(*run); });
      if (outcome == Outcome::thrown) {
        EXPECT_TRUE(everything_in(*run).equals(before)) << "after the failure";
        EXPECT_EQ(random_state(), random);
        change(*run);
      }
      EXPECT_TRUE(everything_in(*run).equals(after));
      return outcome;
    });
  }
  EXPECT_GT(thrown, 0);
}

std::vector<MemorySource> every_source(Device device) {
  std::vector<MemorySource> sources = allocators_of(device);
  if (device.is_cpu() && heap::is_watched()) sources.push_back(host_heap());
  return sources;
}

KILN_DEVICE_SUITE(FailedLoad);

TEST_P(FailedLoad, AModuleMovesWithItsGradientsOrNotAtAll) {
  expect_all_or_nothing(device(), every_source(device()), 1, [](Trainer& run) { run.model.to(DType::f16); });
  if (device().is_cpu()) return;
  expect_all_or_nothing(device(), every_source(device()), 1, [](Trainer& run) { run.model.to(Device::cpu()); });
  expect_all_or_nothing(Device::cpu(), every_source(device()), 1, [](Trainer& run) { run.model.to(device()); });
}

TEST_P(FailedLoad, EachPartLoadsItsStateOrNoneOfIt) {
  Trainer donor(Device::cpu(), {.has_adam = true});
  for (int number = 0; number < 3; ++number) donor.run_step(number);
  const auto expect_load = [&](int steps, const auto& part_of) {
    const StateDict state = part_of(donor).state_dict();
    expect_all_or_nothing(device(), every_source(device()), steps,
                          [&](Trainer& run) { part_of(run).load_state_dict(state); });
  };
  expect_load(
      0, [](Trainer & run) -> auto& { return run.model; });
  expect_load(
      0, [](Trainer & run) -> auto& { return run.scheduler; });
  expect_load(
      0, [](Trainer & run) -> auto& { return run.scaler; });
  for (const int steps : {0, 1})
    expect_load(
        steps, [](Trainer & run) -> auto& { return *run.optimizer; });
}

// Not with a full heap, on which the JSON library's destructors end the process.
TEST_P(FailedLoad, ACheckpointLoadsEveryPartOrNone) {
  const std::string path = ::testing::TempDir() + "kiln_failed_load_" + std::to_string(getpid()) + ".safetensors";
  const auto checkpoint_of = [](Trainer& run) {
    return Checkpoint(run.model, {{"optimizer", *run.optimizer}, {"scheduler", run.scheduler}, {"scaler", run.scaler}});
  };
  Trainer donor(device(), {.has_adam = true});
  for (int number = 0; number < 3; ++number) donor.run_step(number);
  checkpoint_of(donor).save(path);
  for (const int steps : {0, 1})
    expect_all_or_nothing(device(), allocators_of(device()), steps,
                          [&](Trainer& run) { checkpoint_of(run).load(path); });
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace kiln::test
