// Files that the first release wrote.
#include "expect.h"
#include "training_run.h"

namespace v1 {
namespace {

const std::string checkpoint_path = KILN_COMPAT_FOLDER "/v1/checkpoint.safetensors";
const std::string weights_path = KILN_COMPAT_FOLDER "/v1/weights.safetensors";

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  double checksum;  // 1 times the first element, plus 2 times the second, and so on
};

// As Python's safetensors package reads them.
const std::vector<Entry> entries = {
    {"__kiln__.adamw.param_groups.0.lr", DType::f64, {}, 0.0452254249},
    {"__kiln__.adamw.param_groups.1.lr", DType::f64, {}, 0.00904508497},
    {"__kiln__.adamw.state.0.exp_avg", DType::f32, {4, 4}, -2.39181884},
    {"__kiln__.adamw.state.0.exp_avg_sq", DType::f32, {4, 4}, 0.0218895345},
    {"__kiln__.adamw.state.0.step", DType::i64, {}, 7},
    {"__kiln__.adamw.state.1.exp_avg", DType::f32, {4}, -0.045587758},
    {"__kiln__.adamw.state.1.exp_avg_sq", DType::f32, {4}, 0.000708435795},
    {"__kiln__.adamw.state.1.step", DType::i64, {}, 7},
    {"__kiln__.adamw.state.2.exp_avg", DType::f32, {4}, -0.045408443},
    {"__kiln__.adamw.state.2.exp_avg_sq", DType::f32, {4}, 4.18885734e-05},
    {"__kiln__.adamw.state.2.step", DType::i64, {}, 7},
    {"__kiln__.adamw.state.3.exp_avg", DType::f32, {4}, 0.0255677402},
    {"__kiln__.adamw.state.3.exp_avg_sq", DType::f32, {4}, 0.000360930763},
    {"__kiln__.adamw.state.3.step", DType::i64, {}, 7},
    {"__kiln__.average.bias", DType::f32, {3}, 0.0946297646},
    {"__kiln__.average.weight", DType::f32, {3, 4}, -0.700662151},
    {"__kiln__.batches.epoch", DType::i64, {}, 1},
    {"__kiln__.batches.order", DType::i64, {40}, 16062},
    {"__kiln__.batches.row", DType::i64, {}, 16},
    {"__kiln__.best_loss", DType::f64, {}, 0.817418158},
    {"__kiln__.last_loss", DType::f64, {}, 0.817418158},
    {"__kiln__.random.draw", DType::i64, {}, 16},
    {"__kiln__.random.seed", DType::i64, {}, 1},
    {"__kiln__.rows", DType::i64, {}, 56},
    {"__kiln__.scaler.growth_tracker", DType::i64, {}, 3},
    {"__kiln__.scaler.scale", DType::f32, {}, 2048},
    {"__kiln__.scheduler.base_lrs", DType::f64, {2}, 0.07},
    {"__kiln__.scheduler.step", DType::i64, {}, 7},
    {"__kiln__.sgd.param_groups.0.lr", DType::f64, {}, 0.1},
    {"__kiln__.sgd.state.0.momentum_buffer", DType::f32, {3, 4}, 3.9567158},
    {"__kiln__.sgd.state.0.step", DType::i64, {}, 7},
    {"__kiln__.sgd.state.1.momentum_buffer", DType::f32, {3}, -0.101579351},
    {"__kiln__.sgd.state.1.step", DType::i64, {}, 7},
    {"__kiln__.steps", DType::i64, {}, 7},
    {"__kiln__.total_loss", DType::f64, {}, 7.21478623},
    {"first.weight", DType::f32, {4, 4}, 0.952467301},
    {"head.bias", DType::f32, {3}, -0.0682716947},
    {"head.weight", DType::f32, {3, 4}, -1.08490012},
    {"norm.bias", DType::f32, {4}, -0.120735497},
    {"norm.num_batches_tracked", DType::i64, {}, 7},
    {"norm.running_mean", DType::f32, {4}, -0.0996059868},
    {"norm.running_var", DType::f32, {4}, 5.33436066},
    {"norm.weight", DType::f32, {4}, 10.1571709},
    {"second.bias", DType::f32, {4}, -1.88137307},
    {"second.weight", DType::f32, {4, 4}, 0.952467301},
};

void expect_all_entries(const StateDict& state) {
  EXPECT_EQ(state.size(), entries.size());
  for (const Entry& entry : entries) {
    SCOPED_TRACE(entry.name);
    ASSERT_TRUE(state.contains(entry.name));
    const Tensor& value = state.at(entry.name);
    EXPECT_EQ(value.dtype(), entry.dtype);
    EXPECT_EQ(value.shape(), entry.shape);
    double checksum = 0, place = 0;
    for (const double element : value.to_vector<double>()) checksum += ++place * element;
    EXPECT_NEAR(checksum, entry.checksum, 1e-8 * std::abs(entry.checksum));
  }
}

// What the run's parts hold, under the file's names.
StateDict state_of(const TrainingRun& run) {
  StateDict state = run.model.state_dict();
  const auto add = [&](const std::string& part, const StateDict& tensors) {
    const std::string prefix = "__kiln__." + part;
    for (const auto& [name, value] : tensors) state[prefix + name] = value;
  };
  const auto whole = [](auto value) { return full({}, static_cast<int64_t>(value)); };
  const auto real = [](double value) { return full({}, value, {.dtype = DType::f64}); };
  const io::BatchPlace place = run.batches.place();
  add("adamw.", run.adamw.state_dict());
  add("sgd.", run.sgd.state_dict());
  add("scheduler.", run.scheduler.state_dict());
  add("scaler.", run.scaler.state_dict());
  add("average.", run.average.state_dict());
  add("batches.", {{"epoch", whole(place.epoch)}, {"row", whole(place.row)}, {"order", place.order}});
  add("random.", {{"seed", whole(random_state().seed)}, {"draw", whole(random_state().draw)}});
  add("", {{"total_loss", run.total_loss}, {"steps", whole(run.steps)}, {"rows", whole(run.rows)}});
  add("", {{"last_loss", real(run.last_loss)}, {"best_loss", real(run.best_loss)}});
  return state;
}

TEST(V1Checkpoint, OpensAsAFile) {
  expect_all_entries(io::load(checkpoint_path));
  const io::Metadata metadata = io::load_metadata(checkpoint_path);
  EXPECT_EQ(metadata.at("kiln.checkpoint"), "1");
  EXPECT_EQ(metadata.at("note"), "first release");
}

TEST(V1Checkpoint, RestoresEveryPart) {
  manual_seed(2);
  TrainingRun run;
  run.checkpoint.load(checkpoint_path);
  expect_all_entries(state_of(run));
  EXPECT_TRUE(run.model.second.weight.is_same(run.model.first.weight));
}

// The values are those of a run that never stopped. They also depend on the dropout masks and the shuffles to come.
TEST(V1Checkpoint, Resumes) {
  for (const bool compiled : {false, true}) {
    SCOPED_TRACE(compiled ? "compiled" : "eager");
    manual_seed(2);
    TrainingRun run;
    run.checkpoint.load(checkpoint_path);
    run.train_until(16, compiled);
    EXPECT_TRUE(holds(run.model.first.weight[0], {0.06645834, 0.04327425, -0.3170051, 0.5939389}));
    EXPECT_TRUE(holds(run.model.norm.weight, {0.9515654, 1.083245, 1.055449, 1.036421}));
    EXPECT_TRUE(holds(run.model.norm.running_var, {0.4152292, 0.2398629, 0.4157595, 0.3208336}));
    EXPECT_TRUE(holds(run.model.head.bias, {-0.01000618, -0.04879663, 0.1041048}));
    EXPECT_TRUE(holds(run.average.weight[0], {0.435608, 0.8583937, 0.6934484, -0.672545}));
    EXPECT_TRUE(holds(run.total_loss, {13.66132}));
    EXPECT_NEAR(run.last_loss, 0.5593526, 1e-5);
    EXPECT_NEAR(run.adamw.lr(0), 0.0136502375, 1e-9);
    EXPECT_NEAR(run.adamw.lr(1), 0.0027300475, 1e-9);
    EXPECT_EQ(run.scaler.get_scale(), 16384);
    EXPECT_EQ(run.batches.epoch(), 3);
    EXPECT_EQ(run.rows, 128);
  }
}

TEST(V1Weights, GivePyTorchsLogits) {
  std::vector<Net> models(3);
  load_weights(models[0], weights_path);
  load_weights(models[1], checkpoint_path);
  models[2].load_state_dict(io::load(weights_path));
  for (Net& model : models) {
    model.eval();
    EXPECT_TRUE(holds(model(tensor<float>({1, -1, 0.5, 0, 0, 2, -0.5, 1}, {2, 4})),
                      {0.4941862, -0.1233919, -0.01490493, 0.6250051, 0.1588624, -0.2825707}));
  }
}

}  // namespace
}  // namespace v1
