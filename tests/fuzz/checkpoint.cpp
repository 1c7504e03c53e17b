// The loading of a run that has every kind of state. An input is a file.
#include "nn/training_run.h"
#include "target.h"

namespace kiln::test::fuzz {
namespace {

std::string state_of(const TrainingRun& run) {
  run.checkpoint.save(scratch() / "state");
  return content_of(scratch() / "state");
}

// Before the optimizer has state, in the middle of a pass, and at the end of one.
Texts seeds() {
  TrainingRun run(Device::cpu(), false);
  Texts states;
  for (const int steps : {0, 1, 3}) {
    run.train_to(steps);
    states.push_back(state_of(run));
  }
  return states;
}

struct FreshRun {
  nn::Sequential other_model{nn::Linear(4, 16)};
  TrainingRun run{Device::cpu(), false};
  std::string state = state_of(run);
};

bool run(const std::string& input) {
  static std::unique_ptr<FreshRun> unchanged;  // by the inputs so far; a new one costs more than a load
  if (unchanged == nullptr) unchanged = std::make_unique<FreshRun>();
  const std::string path = scratch().file(input);
  if (!accepts(path, [&] { unchanged->run.checkpoint.load(path); })) {
    check(state_of(unchanged->run) == unchanged->state, "a refused file changes nothing");
    accepts(path, [&] { load_weights(unchanged->other_model, path, {.strict = false}); });
    return false;
  }
  const std::unique_ptr<FreshRun> loaded = std::move(unchanged);
  std::string state;
  if (!accepts(scratch() / "state", [&] { state = state_of(loaded->run); })) return true;  // it holds NaN or infinity
  loaded->run.checkpoint.load(scratch().file(state));
  check(state_of(loaded->run) == state, "what was loaded is saved and loaded unchanged");
  return true;
}

}  // namespace

constinit const Target checkpoint_target{
    "checkpoint", seeds,
    R"("F64" "I64" "U64" "F32" "I32" "U32" "shape":[] "shape":[1] __kiln__. .order .step .group "kiln.checkpoint":"1" "kiln.checkpoint":"2")",
    run};

}  // namespace kiln::test::fuzz
