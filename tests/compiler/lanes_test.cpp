#include <algorithm>
#include <random>

#include "compiler/src/blueprint.h"
#include "compiler/src/executor.h"
#include "compiler/src/passes/passes.h"
#include "compiler/src/recorder.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(CompileLanes);

/// A model with two branches, a weight that is used twice, running statistics and dropout.
class Learner {
 public:
  explicit Learner(Device device) : net_(make_net(device)), optimizer_(net_.parameters(), {.lr = 0.01}) {
    shared_.to(device);
    mean_ = zeros({8}, {.device = device});
    variance_ = mean_ + 1;
    x_ = randn({16, 2, 6, 6}, {.device = device});
    y_ = randint(0, 5, {16}, {.device = device});
    optimizer_.add_param_group({shared_.parameters()});
  }

  void step() {
    optimizer_.zero_grad();
    const Tensor hidden = batch_norm(net_(x_), mean_, variance_, {}, {}, {.training = true});
    const Tensor loss = cross_entropy(shared_(layer_norm(hidden, {8})) + shared_(sigmoid(hidden)), y_);
    loss.backward();
    optimizer_.step();
  }

  TensorList state() const {
    TensorList all = optimizer_.parameters();
    all.insert(all.end(), {mean_, variance_});
    return all;
  }

 private:
  static nn::Sequential make_net(Device device) {
    using namespace nn;
    manual_seed(3);
    Sequential net(Conv2d(2, 16, 3), ReLU(), Conv2d(16, 16, 3), Flatten(), Dropout(0.25), Linear(64, 32), ReLU(),
                   Linear(32, 8));
    net.to(device);
    return net;
  }

  nn::Sequential net_;
  nn::Linear shared_{8, 5};
  optim::AdamW optimizer_;
  Tensor x_, y_, mean_, variance_;
};

void expect_same_state(const Learner& actual, const Learner& wanted) {
  const TensorList a = actual.state(), b = wanted.state();
  for (size_t i = 0; i < b.size(); ++i) EXPECT_TRUE(has_same_bits(a[i], b[i])) << "tensor " << i;
}

/// An order that the lanes could take. The lane that goes on changes seldom, so that one gets far ahead of the others.
std::vector<int> random_order(const detail::Schedule& schedule, std::mt19937& random) {
  std::vector<int> order;
  std::vector<bool> is_done(schedule.slots.size());
  for (int lane = 0; order.size() < is_done.size();) {
    int task = 0;
    while (task < std::ssize(is_done) && (is_done[task] || schedule.slots[task].lane != lane)) ++task;
    const bool is_ready = task < std::ssize(is_done) &&
                          std::ranges::all_of(schedule.slots[task].waits, [&](int other) { return is_done[other]; });
    if (is_ready) {
      is_done[task] = true;
      order.push_back(task);
    }
    if (!is_ready || random() % 16 == 0) lane = static_cast<int>(random() % schedule.lanes);
  }
  return order;
}

/// Lays a CPU step out as for a GPU, and runs it twice, each time in another order.
void replay_in_random_orders(Learner& learner, const detail::ScheduleLimits& limits, bool rewrites, unsigned seed) {
  detail::Recorder recorder(nullptr, {});
  recorder.record([&] {
    learner.step();
    return TensorList{};
  });
  const detail::Binding& binding = recorder.recording().binding;
  const detail::Variables none = detail::Variables::none(binding);
  detail::Program program = rewrites ? detail::rewritten_program(recorder.recording(), none, true)
                                     : detail::make_program(recorder.recording(), none);
  const detail::Blueprint blueprint = detail::make_blueprint(program, limits);
  ASSERT_EQ(blueprint.schedule.lanes > 1, limits.lanes > 1);
  detail::Arena arena;
  for (const detail::Placement& placement : blueprint.placements) arena.place(placement);

  std::mt19937 random(seed);
  for (uint64_t replay = 0; replay < 2; ++replay) {
    for (const int task : random_order(blueprint.schedule, random)) {
      if (task == 0) {
        for (size_t i = 0; i < program.words.size(); ++i)
          detail::write_word(program.words[i], program.value_of_word(i, binding, {.seed = 1, .draw = replay}));
      } else if (task <= std::ssize(program.calls)) {
        detail::launch_alone(program.calls[task - 1]);
      }
    }
  }
}

TEST(CompileSchedule, EveryOrderThatTheLanesAllowGivesTheSameBits) {
  for (const bool rewrites : {false, true}) {
    Learner wanted(Device::cpu());
    replay_in_random_orders(wanted, {.lanes = 1}, rewrites, 0);
    for (int seed = 0; seed < case_count(12, 300); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", rewrites " << rewrites);
      Learner learner(Device::cpu());
      replay_in_random_orders(learner, {.lanes = 2 + seed % 3, .held_bytes = size_t{40000} << seed % 4}, rewrites,
                              seed);
      expect_same_state(learner, wanted);
    }
  }
}

TEST(CompileSchedule, ASumOverRanksRunsBesideTheRestOfBackward) {
  // Buffers 0 to 2 are gradients, 3 is the sums' turn, and 4 and 5 are sums. By their times the sums are critical.
  const std::vector<detail::Task> tasks = {
      {.reads = {}, .writes = {0}, .seconds = 1},
      {.reads = {0}, .writes = {3, 4}, .seconds = 100, .is_remote = true},
      {.reads = {0}, .writes = {1}, .seconds = 1},
      {.reads = {1}, .writes = {2}, .seconds = 10, .is_in_order = true},
      {.reads = {2}, .writes = {3, 5}, .seconds = 100, .is_remote = true},
      {.reads = {4, 5}, .writes = {}, .seconds = 1},
  };
  const std::vector<detail::Slot> slots = detail::make_schedule(tasks, {}).slots;
  EXPECT_NE(slots[1].lane, 0);
  for (const int backward : {2, 3}) EXPECT_LT(slots[backward].after[slots[1].lane], 1) << backward;
  EXPECT_GE(slots[4].after[slots[1].lane], 1);
}

TEST_P(CompileLanes, OverlapChangesNoBit) {
  const auto train = [](Learner& learner, bool overlap) {
    auto step = compile([&] { learner.step(); }, {.overlap = overlap});
    manual_seed(1);
    for (int i = 0; i < 30; ++i) step();
    EXPECT_EQ(step.stats().lanes > 1, overlap && device().is_cuda()) << step.explain();
  };
  Learner wanted(device()), learner(device());
  train(wanted, false);
  train(learner, true);
  expect_same_state(learner, wanted);
}

TEST_P(CompileLanes, ReductionsSideBySideKeepTheirOwnCounters) {
  const Tensor x = randn({4, 1 << 18}, on_device());
  const auto sums = [&] { return TensorList{sum(x[0]), sum(x[1]), sum(x[2]), sum(x[3])}; };
  const TensorList wanted = sums();
  auto step = compile(sums, {.rewrite = false});
  for (int round = 0; round < 20; ++round) {
    const TensorList actual = step();
    for (size_t i = 0; i < wanted.size(); ++i) ASSERT_TRUE(has_same_bits(actual[i], wanted[i])) << step.explain();
  }
}

bool fails_to_launch = false;

void launch_or_fail(const Call& /*call*/) {
  if (fails_to_launch) throw Error("refused to launch");
}

const Op& fragile_op = define_op({
    .name = "test_fragile",
    .infer = [](Call& call) { call.will_write(0); },
    .kernels = {{.name = "plain", .run = launch_or_fail},
                {.name = "plain_cuda", .device = DeviceType::cuda, .run = launch_or_fail, .may_overlap = true}},
});

const Op& undeclared_op = define_op({
    .name = "test_undeclared",
    .infer = [](Call& call) { call.will_write(0); },
    .kernels = {{.name = "plain_cuda", .device = DeviceType::cuda, .run = launch_or_fail}},
});

class UsersKernelsOnGpu : public OnGpu {};

TEST_F(UsersKernelsOnGpu, RunInOrderUnlessTheyDeclareThatTheyMayOverlap) {
  const Tensor a = zeros({4}, {.device = Device::cuda()}), b = zeros_like(a), c = zeros_like(a);
  const auto lanes_of = [&](const Op& op) {
    auto step = compile([&] {
      for (const Tensor& tensor : {a, b, c}) op.call({tensor});
    });
    step();
    return step.stats().lanes;
  };
  EXPECT_EQ(lanes_of(undeclared_op), 1);
  EXPECT_GT(lanes_of(fragile_op), 1);
}

TEST_P(CompileLanes, AKernelThatThrowsBesideTheCriticalPathLeavesCompileUsable) {
  const Tensor aside = zeros({4}, on_device());
  const auto work = [&](const Tensor& x) {
    aside += 1;
    fragile_op.call({aside});
    return (((x + 1) * 2) + 1) * 2;
  };
  auto step = compile(work, {.rewrite = false});
  fails_to_launch = true;
  EXPECT_TRUE(fails_with([&] { step(floats({1})); }, {"test_fragile", "refused"}));
  fails_to_launch = false;
  EXPECT_TRUE(has_values(step(floats({1})), {10}));
}

}  // namespace
}  // namespace kiln::test
