// The reference is the same training in one process, on whole batches, which each rank runs for itself.
#include <unistd.h>

#include <atomic>
#include <bit>
#include <filesystem>
#include <random>
#include <sstream>

#include "support/support.h"
#include "test_job.h"

namespace kiln::test {
namespace {

using distributed::DataParallel;

struct Net : nn::Module {
  nn::Conv2d& conv = add_module("conv", nn::Conv2d(2, 4, 3));
  nn::Linear& unused = add_module("unused", nn::Linear(3, 3));
  nn::Linear& hidden = add_module("hidden", nn::Linear(36, 16));
  nn::LayerNorm& norm = add_module("norm", nn::LayerNorm(16));
  nn::Linear& head = add_module("head", nn::Linear(16, 3));
  Tensor& offset = add_buffer("offset", randn({3}));

  Tensor operator()(const Tensor& x) { return head(tanh(norm(hidden(relu(conv(x)).flatten(1))))) + offset; }
};

struct Recipe {
  int64_t rows = 23, batch_size = 7;
  size_t bucket_bytes = 256;
  int batches_in_a_step = 1;
  bool is_compiled = false, is_channels_last = false, has_frozen_weight = false;
  DType dtype = DType::f32;
};

Net make_net(uint64_t seed, const Recipe& recipe = {}) {
  manual_seed(seed);
  Net net;
  net.to(job().device());
  net.to(recipe.dtype);
  if (recipe.is_channels_last) net.to_channels_last();
  if (recipe.has_frozen_weight) net.hidden.weight.requires_grad_(false);
  return net;
}

/// Returns the losses. SGD, unlike Adam, shows a gradient of the wrong scale.
TensorList train(Net& net, DataParallel* parallel, const Recipe& recipe) {
  manual_seed(5);
  const Tensor images = randn({recipe.rows, 2, 5, 5}, {recipe.dtype, job().device()});
  const Tensor labels = randint(0, 3, {recipe.rows}, {.device = job().device()});
  const auto batches = io::batches(images, labels, {.size = recipe.batch_size, .shuffle = true});
  optim::SGD optimizer(net.parameters(), {.lr = 0.05, .momentum = 0.5, .weight_decay = 0.1});
  const auto learn = [&](const Tensor& x, const Tensor& y) {
    const Tensor loss = cross_entropy(net(x), y);
    parallel != nullptr ? parallel->backward(loss) : loss.backward();
    return parallel != nullptr ? parallel->mean(loss) : loss.detach();
  };
  const auto update = [&] {
    clip_grad_norm_(net.parameters(), 2.0);
    optimizer.step();
    optimizer.zero_grad();
  };
  auto compiled_learn = compile(learn);
  auto compiled_step = compile([&](const Tensor& x, const Tensor& y) {
    Tensor loss = learn(x, y);
    update();
    return loss;
  });

  TensorList losses;
  const auto run_pass = [&](const auto& pass) {
    for (const auto& [x, y] : pass) {
      const bool is_compiled = recipe.is_compiled && parallel != nullptr;
      if (is_compiled && recipe.batches_in_a_step == 1) {
        losses.push_back(compiled_step(x, y));
        continue;
      }
      losses.push_back(is_compiled ? compiled_learn(x, y) : learn(x, y));
      if (losses.size() % recipe.batches_in_a_step == 0) update();
    }
  };
  for (int epoch = 0; epoch < 2; ++epoch) parallel != nullptr ? run_pass(parallel->shards(batches)) : run_pass(batches);
  return losses;
}

/// Exactly: the bits are summed as integers.
bool is_same_on_all_ranks(const Tensor& tensor) {
  std::vector<int64_t> halves;
  for (const double value : tensor.to_vector<double>()) {
    const auto bits = std::bit_cast<uint64_t>(value);
    halves.insert(halves.end(), {static_cast<int64_t>(bits >> 32), static_cast<int64_t>(bits & UINT32_MAX)});
  }
  const Tensor mine = kiln::tensor(halves);
  return !job().any(!has_same_bits(job().sum(mine), mine * job().size()));
}

void expect_as_one_process(const Recipe& recipe) {
  Net wanted = make_net(1, recipe), net = make_net(1 + job().rank(), recipe);
  const TensorList wanted_losses = train(wanted, nullptr, recipe);
  DataParallel parallel(job(), net, {.bucket_bytes = recipe.bucket_bytes});
  const TensorList losses = train(net, &parallel, recipe);

  const double tolerance = recipe.dtype == DType::f64 ? 1e-12 : recipe.dtype == DType::f32 ? 2e-5 : 0.06;
  EXPECT_TRUE(is_close(stack(losses), stack(wanted_losses), tolerance));
  const StateDict wanted_state = wanted.state_dict();
  for (const auto& [name, value] : net.state_dict()) {
    EXPECT_TRUE(is_close(value, wanted_state.at(name), tolerance)) << name;
    EXPECT_TRUE(is_same_on_all_ranks(value)) << name;
  }
}

TEST(DataParallel, MatchesOneProcess) {
  for (const bool is_compiled : {false, true}) {
    SCOPED_TRACE(is_compiled ? "compiled" : "eager");
    expect_as_one_process({.is_compiled = is_compiled});
    expect_as_one_process({.rows = 15, .is_compiled = is_compiled, .dtype = DType::f64});  // the last batch has one row
    expect_as_one_process({.bucket_bytes = 1 << 20, .is_compiled = is_compiled, .is_channels_last = true});
    expect_as_one_process({.batches_in_a_step = 3, .is_compiled = is_compiled, .has_frozen_weight = true});
    expect_as_one_process({.rows = 14, .is_compiled = is_compiled, .dtype = DType::bf16});
  }
}

TEST(DataParallel, MatchesOneProcessWithRandomRecipes) {
  std::mt19937 random(3);
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  for (int i = 0; i < case_count(8, 200); ++i) {
    SCOPED_TRACE(testing::Message() << "case " << i);
    expect_as_one_process({1 + up_to(20), 1 + up_to(9), static_cast<size_t>(up_to(6000)), 1 + up_to(2), up_to(1) == 1,
                           up_to(1) == 1, up_to(1) == 1, DType::f64});
  }
}

TEST(DataParallel, ShardsTakeEachRowOnceEvenIfARankHasDrawnMore) {
  Net net = make_net(1);
  DataParallel parallel(job(), net);
  const int64_t rows = 10 * job().size() + job().size() + 1;
  const Tensor seen = zeros({rows}, {DType::i64});
  for (int extra = 0; extra < job().rank(); ++extra) rand({1});
  for (const auto& [ids] : parallel.shards(io::batches(arange(rows), {.size = 5 * job().size(), .shuffle = true}))) {
    for (const int64_t id : ids.to_vector<int64_t>()) seen[id] += 1;
  }
  EXPECT_TRUE(is_close(job().sum(seen), ones({rows}), 0));
}

TEST(DataParallel, EachRankLoadsOnlyItsOwnSamplesOfADataset) {
  struct Counted : io::Dataset {
    int64_t size() const override { return 7 * job().size(); }
    TensorList get(int64_t index) const override {
      ++loads;
      return {rand({3}), full({}, index)};
    }
    mutable std::atomic<int64_t> loads = 0;
  };
  const auto data = std::make_shared<Counted>();
  const io::BatchOptions options{.size = 2 * job().size(), .shuffle = true, .num_workers = 2};
  const auto by_sample = [&](const auto& pass) {
    Tensor values = zeros({data->size(), 3});
    for (const auto& [x, ids] : pass) values = index_add(values, 0, ids, x);
    return values;
  };
  Net net = make_net(1);
  DataParallel parallel(job(), net);
  manual_seed(4);
  const Tensor sharded = by_sample(parallel.shards(io::batches(data, options)));
  EXPECT_EQ(data->loads, 7);
  manual_seed(4);
  EXPECT_TRUE(has_same_bits(job().sum(sharded), by_sample(io::batches(data, options))));

  io::BatchOptions padded = options;
  padded.buckets = {3};
  manual_seed(4);
  EXPECT_TRUE(has_same_bits(by_sample(parallel.shards(io::batches(data, padded))), sharded));
}

TEST(DataParallel, EachRankDrawsItsOwnNumbersAndRankZeroThoseOfOneProcess) {
  Net net = make_net(1 + job().rank());
  const RandomState before = random_state();
  const DataParallel parallel(job(), net);
  EXPECT_EQ(random_state() == before, job().is_root());
  EXPECT_EQ(is_same_on_all_ranks(rand({8})), job().size() == 1);
}

TEST(DataParallel, AParameterThatOneRankUsesGetsItsShareOnAll) {
  Net net = make_net(1);
  DataParallel parallel(job(), net, {.bucket_bytes = 0});
  const bool is_last = job().rank() == job().size() - 1;
  parallel.backward(is_last ? sum(net.head.bias) + sum(net.unused.bias) : sum(net.head.bias));
  const double share = 1.0 / job().size();
  EXPECT_TRUE(has_values(net.head.bias.grad(), {1, 1, 1}));
  EXPECT_TRUE(has_values(net.unused.bias.grad(), {share, share, share}));
  EXPECT_FALSE(net.unused.weight.grad().defined());
}

TEST(DataParallel, AveragesWhatAUsersHookReturns) {
  Net net = make_net(1);
  DataParallel parallel(job(), net);
  register_hook(net.head.bias, [](const Tensor& gradient) { return gradient * 3; });
  parallel.backward(sum(net.head.bias));
  EXPECT_TRUE(has_values(net.head.bias.grad(), {3, 3, 3}));
}

TEST(DataParallel, OneBackwardAveragesEveryWrappedModel) {
  Net generator = make_net(1), critic = make_net(2);
  DataParallel parallel(job(), generator);
  const DataParallel other(job(), critic);
  parallel.backward(sum(generator.head.bias + critic.head.bias) * job().rank());
  const double mean_rank = (job().size() - 1) / 2.0;
  for (const Net* net : {&generator, &critic})
    EXPECT_TRUE(has_values(net->head.bias.grad(), {mean_rank, mean_rank, mean_rank}));
}

TEST(DataParallel, LoadGivesEachRankItsOwnSequenceBack) {
  Net net = make_net(1);
  const DataParallel parallel(job(), net);
  const int64_t name = job().sum(full({}, getpid())).item<int64_t>();
  const std::string path = testing::TempDir() + "kiln_job_" + std::to_string(name) + ".safetensors";
  parallel.save(Checkpoint(net), path);
  const Tensor wanted = rand({8});
  parallel.load(Checkpoint(net), path);
  EXPECT_TRUE(has_same_bits(rand({8}), wanted));
  job().on_root([&] { std::filesystem::remove(path); });
}

TEST(DataParallel, RefusesAPlainBackwardWhileItLives) {
  Net net = make_net(1);
  {
    DataParallel parallel(job(), net);
    parallel.backward(sum(net.head.bias));
    EXPECT_TRUE(fails_with([&] { sum(net.head.bias).backward(); }, {"head.bias", "backward(loss)"}));
    EXPECT_TRUE(fails_with([&] { parallel.backward(net.head.bias); }, {"one number", "[3]"}));
    EXPECT_TRUE(fails_with([&] { parallel.backward(ones({})); }, {"does not require a gradient"}));
    EXPECT_TRUE(fails_with([&] { parallel.mean(arange(3)); }, {"floating", "i64"}));
    EXPECT_TRUE(has_values(net.head.bias.grad(), {1, 1, 1}));
  }
  sum(net.head.bias).backward();
  EXPECT_TRUE(has_values(net.head.bias.grad(), {2, 2, 2}));
}

TEST(DataParallel, NamesWhatDiffersBetweenModels) {
  if (job().size() == 1) GTEST_SKIP() << "one rank";
  const bool is_last = job().rank() == job().size() - 1;
  const std::string last = "rank " + std::to_string(job().size() - 1);
  const auto refuses = [&](const std::function<void(Net&)>& change, std::string_view mention) {
    Net net = make_net(1);
    if (is_last) change(net);
    return fails_with([&] { const DataParallel parallel(job(), net); }, {last, "another model", mention});
  };
  EXPECT_TRUE(refuses([](Net& net) { net.to(DType::f64); }, "\"conv.weight\", f64 [4, 2, 3, 3] where rank 0 has"));
  EXPECT_TRUE(refuses([](Net& net) { net.to_channels_last(); }, "order [0, 2, 3, 1]"));
  EXPECT_TRUE(refuses([](Net& net) { net.head.requires_grad_(false); }, "frozen parameter \"head.weight\""));
  EXPECT_TRUE(refuses([](Net& net) { net.add_buffer("extra", ones({1})); }, "rank 0 has nothing more"));
}

TEST(DataParallel, RankZeroAloneSavesAndAllHearOfAFailure) {
  Net net = make_net(1);
  const DataParallel parallel(job(), net);
  const std::string path = testing::TempDir() + "kiln_rank_" + std::to_string(getpid()) + ".safetensors";
  parallel.save(Checkpoint(net), path);
  EXPECT_EQ(std::filesystem::remove(path), job().is_root());
  EXPECT_TRUE(fails_with([&] { parallel.save(Checkpoint(net), "/no/such/folder/file.safetensors"); }, {"/no/such"}));
}

std::vector<std::string> lines_with(const std::string& text, std::string_view word) {
  std::vector<std::string> found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(word) != std::string::npos) found.push_back(line);
  }
  return found;
}

TEST(DataParallel, SendsBucketsDuringBackwardAndWithNcclInsideTheGraph) {
  const bool with_nccl = job().transport() == distributed::Transport::nccl;
  if (job().size() == 1 && !with_nccl) GTEST_SKIP() << "nothing is sent";
  Net net = make_net(1);
  DataParallel parallel(job(), net, {.bucket_bytes = 256});
  auto step = compile([&](const Tensor& x) {
    net.zero_grad();
    parallel.backward(sum(net(x)));
  });
  step(ones({4, 2, 5, 5}, {.device = job().device()}));
  const std::string plan = step.explain();
  EXPECT_EQ(lines_with(plan, "sum_over_ranks").size(), 3U) << plan;
  EXPECT_NE(plan.find("conv2d", plan.find("sum_over_ranks")), std::string::npos) << plan;
  EXPECT_EQ(step.stats().is_graph, with_nccl);
}

}  // namespace
}  // namespace kiln::test
