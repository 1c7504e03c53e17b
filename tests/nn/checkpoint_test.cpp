#include <sys/resource.h>

#include <cmath>
#include <csignal>

#include "io/files.h"
#include "training_run.h"

namespace kiln::test {
namespace {

struct Tied : nn::Module {
  Tied() { head.weight = body.weight; }

  nn::Linear& body = add_module("body", nn::Linear(2, 2));
  nn::Linear& head = add_module("head", nn::Linear(2, 2));
};

const io::SaveOptions format_1 = {.metadata = {{"kiln.checkpoint", "1"}}};

Tensor real(double value) { return full({}, value, {DType::f64}); }

/// These entries are the frozen format. Never change them.
StateDict entries_of_format_1() {
  return {{"weight", tensor<float>({1, 2}, {1, 2})},
          {"bias", tensor<float>({3})},
          {"__kiln__.random.seed", full({}, -2)},
          {"__kiln__.random.draw", full({}, 17)},
          {"__kiln__.adam.param_groups.0.lr", real(0.25)},
          {"__kiln__.adam.param_groups.1.lr", real(0.5)},
          {"__kiln__.adam.state.0.step", full({}, 6)},
          {"__kiln__.adam.state.0.exp_avg", tensor<float>({4, 5}, {1, 2})},
          {"__kiln__.adam.state.0.exp_avg_sq", tensor<float>({6, 7}, {1, 2})},
          {"__kiln__.sgd.param_groups.0.lr", real(0.125)},
          {"__kiln__.sgd.state.0.step", full({}, 2)},
          {"__kiln__.sgd.state.0.momentum_buffer", tensor<float>({8})},
          {"__kiln__.scheduler.step", full({}, 2)},
          {"__kiln__.scheduler.base_lrs", tensor<double>({1, 2})},
          {"__kiln__.scaler.scale", full({}, 128.0)},
          {"__kiln__.scaler.growth_tracker", full({}, 9)},
          {"__kiln__.batches.epoch", full({}, 3)},
          {"__kiln__.batches.row", full({}, 1)},
          {"__kiln__.batches.order", tensor<int64_t>({1, 2, 0})},
          {"__kiln__.average.weight", tensor<float>({9}, {1, 1})},
          {"__kiln__.average.bias", tensor<float>({10})},
          {"__kiln__.counts", tensor<int32_t>({11, 12})},
          {"__kiln__.tokens", full({}, INT64_MAX - 1)},
          {"__kiln__.best", real(INFINITY)}};
}

/// The same run, as `save` writes it.
StateDict entries_of_format_2() {
  StateDict entries = entries_of_format_1();
  const auto rename = [&](const std::string& from, const std::string& to) {
    entries.emplace("__kiln__." + to, entries.extract("__kiln__." + from).mapped());
  };
  for (const std::string entry : {"step", "exp_avg", "exp_avg_sq"})
    rename("adam.state.0." + entry, "adam.state.weight." + entry);
  for (const std::string entry : {"step", "momentum_buffer"})
    rename("sgd.state.0." + entry, "sgd.state.__kiln__.average.bias." + entry);
  entries.insert({{"__kiln__.adam.state.weight.group", full({}, 0)},
                  {"__kiln__.adam.state.bias.group", full({}, 1)},
                  {"__kiln__.sgd.state.__kiln__.average.bias.group", full({}, 0)}});
  return entries;
}

class Checkpoints : public OnDevice {
 protected:
  StateDict state_of(const Checkpoint& checkpoint) const {
    checkpoint.save(folder / "state");
    return io::load(folder / "state");
  }

  const Folder folder;
  const std::string path = folder / "run.safetensors";
};
INSTANTIATE_TEST_SUITE_P(, Checkpoints, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(Checkpoints, Format1OpensAndIsSavedAsFormat2) {
  nn::Linear model(2, 1), average(1, 1);
  model.to(device());
  optim::Adam adam({{.params = {model.weight}}, {.params = {model.bias}}});
  optim::SGD sgd({average.bias}, {.momentum = 0.9});
  optim::Scheduler scheduler(adam, optim::step_decay(1, 0.5));
  optim::GradScaler scaler(device());
  auto batches = io::batches(indices({10, 11, 12}), {.size = 3, .shuffle = true});
  const Tensor counts = zeros({2}, on_device(DType::i32));
  int64_t tokens = 0;
  float best = 0;
  const Checkpoint checkpoint(model, {{"adam", adam},
                                      {"sgd", sgd},
                                      {"scheduler", scheduler},
                                      {"scaler", scaler},
                                      {"batches", batches},
                                      {"average", average},
                                      {"counts", counts},
                                      {"tokens", tokens},
                                      {"best", best}});
  io::save(path, entries_of_format_1(), format_1);
  checkpoint.load(path);
  checkpoint.save(path, {.metadata = {{"note", "mine"}}});
  EXPECT_TRUE(are_same(io::load(path), entries_of_format_2()));
  EXPECT_EQ(io::load_metadata(path), (io::Metadata{{"format", "pt"}, {"kiln.checkpoint", "2"}, {"note", "mine"}}));

  EXPECT_TRUE(has_values(model.weight, {1, 2}));
  EXPECT_EQ(random_state(), (RandomState{UINT64_MAX - 1, 17}));
  EXPECT_EQ(scaler.get_scale(), 128);
  EXPECT_EQ(tokens, INT64_MAX - 1);
  scheduler.step();
  EXPECT_EQ(adam.lrs(), (std::vector<double>{0.125, 0.25}));
  EXPECT_TRUE(has_values((*batches.begin())[0], {12, 10}));
}

TEST_P(Checkpoints, AFailedLoadListsEveryFaultAndChangesNoPart) {
  TrainingRun other(device(), false, 2);
  other.train_to(2);
  const StateDict good = state_of(other.checkpoint);
  TrainingRun run(device(), false);
  run.train_to(1);
  const StateDict before = state_of(run.checkpoint);
  const auto load_with = [&](const StateDict& changes) {
    StateDict entries = good;
    for (const auto& [name, tensor] : changes) entries[name] = tensor;
    std::erase_if(entries, [](const auto& entry) { return !entry.second.defined(); });
    io::save(path, entries, {.metadata = {{"kiln.checkpoint", "2"}}});
    return [&] { run.checkpoint.load(path); };
  };
  EXPECT_TRUE(
      fails_with(load_with({{"0.bias", {}}, {"__kiln__.steps", {}}, {"9.bias", ones({1})}, {"3.weight", ones({2})}}),
                 {path, "missing: 0.bias, __kiln__.steps", "unexpected: 9.bias",
                  "misshapen: 3.weight is [2] but must be [3, 16]"}));
  for (const auto& [name, value] : StateDict{{"__kiln__.optimizer.param_groups.1.lr", real(NAN)},
                                             {"__kiln__.optimizer.state.3.bias.step", real(1.5)},
                                             {"__kiln__.scheduler.base_lrs", tensor<double>({1, -1})},
                                             {"__kiln__.scaler.scale", real(0)},
                                             {"__kiln__.batches.row", full({}, -1)},
                                             {"__kiln__.steps", full({}, INT64_MAX)},
                                             {"__kiln__.random.draw", real(INFINITY)}}) {
    EXPECT_TRUE(fails_with(load_with({{name, value}}), {"invalid: " + name}));
  }
  EXPECT_TRUE(fails_with(load_with({{"__kiln__.batches.order", arange(11)}}), {"__kiln__.batches", "10 rows"}));
  EXPECT_TRUE(are_same(state_of(run.checkpoint), before));
}

TEST_P(Checkpoints, ALoadThatRunsOutOfMemoryChangesNothing) {
  constexpr int64_t megabyte = 1 << 20;
  nn::Module model;
  const Tensor weight = model.add_parameter("weight", zeros({megabyte / 4}, on_device()));
  optim::AdamW optimizer({weight});
  const Checkpoint checkpoint(model, {{"optimizer", optimizer}});
  weight.set_grad(ones_like(weight));
  optimizer.step();
  checkpoint.save(path);
  optimizer.step();

  int failures = 0;
  for (bool loaded = false; !loaded; ++failures) {
    ASSERT_LT(failures, 100);
    const auto first = weight[0].item<double>();
    empty_cache();
    set_memory_limit(device(), memory_stats(device()).reserved_bytes + failures * megabyte);
    try {
      checkpoint.load(path);
      loaded = true;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("memory"), std::string::npos) << error.what();
    }
    set_memory_limit(device(), std::nullopt);
    ASSERT_EQ(weight[0].item<double>() != first, loaded);
    ASSERT_EQ(optimizer.state_dict().at("state.0.step").item<int64_t>(), loaded ? 1 : 2);
  }
  if (failures == 1) GTEST_SKIP() << "the allocator already held enough memory";
}

TEST_P(Checkpoints, WeightsLoadAloneAndStayTied) {
  Tied saved, model;
  model.to(device());
  int epoch = 1;
  Checkpoint(saved, {{"epoch", epoch}}).save(path);
  const RandomState random = {5, 6};
  set_random_state(random);
  load_weights(model, path);
  EXPECT_TRUE(are_same(model.state_dict(), saved.state_dict()));
  EXPECT_EQ(random_state(), random);

  // As safetensors.torch.save_model writes it: a tied weight has one name.
  io::save(path, {{"head.weight", ones({2, 2}, {DType::bf16})}, {"head.bias", ones({2})}, {"body.bias", ones({2})}});
  load_weights(model, path);
  EXPECT_TRUE(has_values(model.body.weight, {1, 1, 1, 1}));
  EXPECT_TRUE(model.head.weight.is_same(model.body.weight));
}

TEST(Checkpoint, WeightsThatAreNotStrictMayLackEntriesButNotShapes) {
  const Folder folder;
  const std::string path = folder / "weights";
  nn::Linear model(2, 1);
  io::save(path, {{"bias", full({1}, 5.0)}, {"mask", ones({1})}});
  EXPECT_TRUE(fails_with([&] { load_weights(model, path); }, {path, "missing: weight", "unexpected: mask"}));
  const SkippedWeights skipped = load_weights(model, path, {.strict = false});
  EXPECT_EQ(skipped.missing, std::vector<std::string>{"weight"});
  EXPECT_EQ(skipped.unexpected, std::vector<std::string>{"mask"});
  io::save(path, {{"bias", ones({1})}, {"weight", ones({3})}});
  EXPECT_TRUE(fails_with([&] { load_weights(model, path, {.strict = false}); }, {"misshapen: weight"}));
  EXPECT_TRUE(has_values(model.bias, {5}));
}

TEST(Checkpoint, APartThatCannotBeWrittenStopsTheLoadBeforeAnyWrite) {
  const Folder folder;
  nn::Module model;
  const Tensor count = model.add_buffer("count", zeros({})), expanded = ones({1}).expand({3});
  const Checkpoint checkpoint(model, {{"mask", expanded}});
  checkpoint.save(folder / "run");
  count.fill_(1);
  EXPECT_TRUE(fails_with([&] { checkpoint.load(folder / "run"); }, {"__kiln__.mask", "expanded"}));
  EXPECT_TRUE(has_values(count, {1}));
}

TEST(Checkpoint, RefusesOtherFormatsAndBadNames) {
  const Folder folder;
  const std::string path = folder / "run";
  nn::Linear model(2, 1);
  const auto load = [&] { Checkpoint(model).load(path); };
  EXPECT_TRUE(fails_with(load, {path, "No such file"}));
  io::save(path, model.state_dict());
  EXPECT_TRUE(fails_with(load, {path, "not a kiln checkpoint", "load_weights"}));
  io::save(path, model.state_dict(), {.metadata = {{"kiln.checkpoint", "3"}}});
  EXPECT_TRUE(fails_with(load, {path, "has format 3", "up to format 2"}));
  EXPECT_TRUE(fails_with([&] { load_weights(model, path); }, {"has format 3"}));
  io::save(path, model.state_dict(), {.metadata = {{"kiln.checkpoint", "1.5"}}});
  EXPECT_TRUE(fails_with(load, {"\"1.5\"", "not a version"}));

  int value = 0;
  EXPECT_TRUE(fails_with([&] { return Checkpoint(model, {{"a.b", value}}); }, {"dot", "a.b"}));
  EXPECT_TRUE(fails_with([&] { return Checkpoint(model, {{"random", value}}); }, {"\"random\" is taken"}));
  EXPECT_TRUE(fails_with([&] { return Checkpoint(model, {{"a", value}, {"a", value}}); }, {"\"a\" is taken"}));
  EXPECT_TRUE(fails_with([&] { compile(load)(); }, {"Checkpoint::load", "outside"}));
}

TEST(Checkpoint, AProcessKilledWhileSavingLeavesThePreviousOne) {
  GTEST_FLAG_SET(death_test_style, "fast");  // a plain fork, which shares the folder
  const Folder folder;
  const std::string path = folder / "run";
  TrainingRun run(Device::cpu(), false);
  run.train_to(1);
  run.checkpoint.save(path);
  const std::string previous = content_of(path);
  run.train_to(2);
  for (const rlim_t size : {size_t{0}, previous.size() / 2, previous.size() - 1}) {
    const auto die_saving = [&] {
      std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });  // at the write that passes the limit
      const rlimit limit{size, size};
      setrlimit(RLIMIT_FSIZE, &limit);
      run.checkpoint.save(path);
    };
    EXPECT_EXIT(die_saving(), ::testing::KilledBySignal(SIGKILL), "");
    EXPECT_EQ(content_of(path), previous);
  }
  run.checkpoint.load(path);
  EXPECT_EQ(run.steps, 1);
}

}  // namespace
}  // namespace kiln::test
