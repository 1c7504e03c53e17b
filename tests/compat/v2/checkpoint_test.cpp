// Format 2, in which an optimizer's state goes by name.
#include <unistd.h>

#include <filesystem>

#include "../v1/expect.h"
#include "../v1/training_run.h"

namespace v2 {
namespace {

using namespace kiln;
using v1::holds;

const std::string checkpoint_path = KILN_COMPAT_FOLDER "/v2/checkpoint.safetensors";

/// The file is of this run after two steps, but with the groups, and the parameters in each, in the opposite order.
struct NamedRun {
  nn::Module model;
  Tensor wide = model.add_parameter("wide", ones({2}));
  Tensor narrow = model.add_parameter("narrow", ones({2}, {.dtype = DType::bf16}));
  Tensor tied = model.add_parameter("tied", narrow);
  Tensor gain = ones({2}).requires_grad_(), unnamed = ones({2}).requires_grad_();
  optim::SGD sgd{{{.params = {narrow, unnamed}, .lr = 0x1p-10}, {.params = {wide, gain}}},
                 {.lr = 0.5, .momentum = 0.5}};
  optim::Scheduler scheduler{sgd, optim::step_decay(1, 0.5)};
  Checkpoint checkpoint{model, {{"sgd", sgd}, {"scheduler", scheduler}, {"gain", gain}}};

  /// The gradients of narrow, unnamed, wide and gain are 1, 2, 3 and 4.
  void step() {
    double slope = 0;
    for (const Tensor& parameter : sgd.parameters()) parameter.set_grad(full_like(parameter, ++slope));
    sgd.step();
    scheduler.step();
  }
};

TEST(V2Checkpoint, OpensAsAFile) {
  EXPECT_EQ(io::load_metadata(checkpoint_path).at("kiln.checkpoint"), "2");
  const StateDict entries = io::load(checkpoint_path);
  EXPECT_EQ(entries.size(), 25);
  EXPECT_TRUE(holds(entries.at("__kiln__.sgd.param_groups.0.initial_lr"), {0.5}));
  EXPECT_TRUE(holds(entries.at("__kiln__.sgd.state.narrow.group"), {1}));
  EXPECT_TRUE(holds(entries.at("__kiln__.sgd.state.narrow.master_copy")[0], {1 - 1.75 * 0x1p-10}));
  EXPECT_TRUE(holds(entries.at("__kiln__.sgd.unnamed.0.momentum_buffer"), {3, 3}));
  EXPECT_TRUE(holds(entries.at("__kiln__.sgd.state.__kiln__.gain.momentum_buffer"), {6, 6}));
}

TEST(V2Checkpoint, ResumesInAnotherOrder) {
  NamedRun whole, resumed;
  for (int i = 0; i < 3; ++i) whole.step();
  resumed.checkpoint.load(checkpoint_path);
  resumed.step();
  const StateDict state = resumed.sgd.state_dict();
  for (const auto& [name, value] : whole.sgd.state_dict())
    EXPECT_TRUE(holds(state.at(name), value.to_vector<double>(), 0)) << name;
  EXPECT_TRUE(holds(resumed.narrow, {1 - 0x1p-8, 1 - 0x1p-8}, 0));
  EXPECT_TRUE(holds(cat({resumed.wide, resumed.gain}), {-2.28125, -2.28125, -3.375, -3.375}, 0));
}

TEST(V2Checkpoint, TakesOverARunOfFormat1) {
  const std::string path = ::testing::TempDir() + "kiln_compat_v2_" + std::to_string(getpid()) + ".safetensors";
  v1::TrainingRun first, second;
  first.checkpoint.load(KILN_COMPAT_FOLDER "/v1/checkpoint.safetensors");
  first.checkpoint.save(path);
  const optim::Scheduler another(first.adamw, optim::cosine(5));
  EXPECT_EQ(first.adamw.lrs(), (std::vector<double>{0.05, 0.01}));

  second.checkpoint.load(path);
  std::filesystem::remove(path);
  second.train_until(16);
  EXPECT_TRUE(holds(second.model.first.weight[0], {0.06645834, 0.04327425, -0.3170051, 0.5939389}));
  EXPECT_TRUE(holds(second.model.head.bias, {-0.01000618, -0.04879663, 0.1041048}));
}

}  // namespace
}  // namespace v2
