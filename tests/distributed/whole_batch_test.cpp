// Losses that are not plain means of rows, and leaves outside the model, against one process on whole batches.
#include "support/support.h"
#include "test_job.h"

namespace kiln::test {
namespace {

using distributed::DataParallel;

TensorOptions f64() { return {DType::f64, job().device()}; }

/// What a loss is made of. In one process, `parallel` is null.
struct Batch {
  Tensor logits, labels, weights, temperature;
  DataParallel* parallel;

  Tensor total(const Tensor& x) const { return parallel != nullptr ? parallel->sum(x) : x; }
  Tensor losses() const { return cross_entropy(logits, labels, {.reduction = Reduction::none}); }
  Tensor count() const { return sum(labels >= 0); }
};
using Loss = std::function<Tensor(const Batch&)>;

nn::Linear make_model() {
  manual_seed(1);
  nn::Linear model(4, 3);
  model.to(job().device());
  model.to(DType::f64);
  return model;
}

/// Gives the trained weights and temperature, then the losses. The first labels are all ignored, so a rank may have
/// none that counts; the batches are uneven; and the last has too few rows to go round.
TensorList train(const Loss& loss_of, bool is_parallel, bool is_compiled, bool is_scaled) {
  nn::Linear model = make_model();
  const Tensor inputs = randn({23, 4}, f64()), labels = randint(0, 3, {23}, {.device = job().device()});
  for (const int64_t row : {0, 1, 2, 3, 4, 7, 12, 20}) labels[row].fill_(-100);
  const Tensor weights = tensor<double>({0.1, 1, 7}).to(job().device()),
               temperature = full({}, 1.5, f64()).requires_grad_();
  const TensorList trained = {model.weight, model.bias, temperature};
  optim::SGD optimizer(trained, {.lr = 0.02});
  optim::GradScaler scaler(job().device(), {.enabled = is_scaled});
  std::optional<DataParallel> wrapper;
  DataParallel* const parallel = is_parallel ? &wrapper.emplace(job(), model) : nullptr;

  const auto step = [&](const Tensor& x, const Tensor& y) {
    const Tensor loss = loss_of({model(x), y, weights, temperature, parallel});
    optimizer.zero_grad();
    is_parallel ? parallel->backward(scaler.scale(loss)) : scaler.scale(loss).backward();
    scaler.step(optimizer);
    scaler.update();
    return is_parallel ? parallel->mean(loss) : loss.detach();
  };
  auto compiled = compile(step);
  TensorList losses, results;
  const auto run_pass = [&](const auto& pass) {
    for (const auto& [x, y] : pass) losses.push_back(is_compiled ? compiled(x, y) : step(x, y));
  };
  const auto batches = io::batches(inputs, labels, {.size = 11});
  for (int epoch = 0; epoch < 2; ++epoch) is_parallel ? run_pass(parallel->shards(batches)) : run_pass(batches);
  for (const Tensor& tensor : trained) results.push_back(tensor.detach().reshape({-1}));
  return {cat(results), stack(losses)};
}

void expect_as_one_process(const Loss& loss, bool with_losses = true) {
  const TensorList wanted = train(loss, false, false, false);
  for (const bool is_compiled : {false, true}) {
    for (const bool is_scaled : {false, true}) {
      SCOPED_TRACE(testing::Message() << "compiled: " << is_compiled << ", scaled: " << is_scaled);
      const TensorList got = train(loss, true, is_compiled, is_scaled);
      EXPECT_TRUE(is_close(got[0], wanted[0], 1e-12));
      EXPECT_TRUE(!with_losses || is_close(got[1], wanted[1], 1e-12)) << got[1] << wanted[1];
    }
  }
}

TEST(WholeBatch, IgnoredLabelsAndClassWeights) {
  expect_as_one_process([](const Batch& b) { return cross_entropy(b.logits, b.labels); });
  expect_as_one_process(
      [](const Batch& b) { return cross_entropy(b.logits, b.labels, {.weight = b.weights, .label_smoothing = 0.1}); });
  expect_as_one_process(
      [](const Batch& b) { return nll_loss(log_softmax(b.logits, 1), b.labels, {.weight = b.weights}); });
}

TEST(WholeBatch, SeveralTermsEachWithItsOwnDivisor) {
  const auto loss = [](const Batch& b) {
    const Tensor first = cross_entropy(b.logits, b.labels, {.weight = b.weights});
    const Tensor second = cross_entropy(-b.logits, abs(b.labels), {.ignore_index = 100});
    return (0.3 * first + sum(stack({second, mean(b.logits * b.logits)})) + sum(pow(b.temperature, 2))) / 4;
  };
  expect_as_one_process(loss, false);
}

TEST(WholeBatch, AMeanWrittenOut) {
  expect_as_one_process([](const Batch& b) { return sum(b.losses()) / b.logits.size(0); });
  expect_as_one_process([](const Batch& b) { return sum(b.losses() * (1.0 / b.logits.size(0))); });
  expect_as_one_process([](const Batch& b) {
    const Tensor mask = where(b.labels == 1, 3.0, 0.5).to(DType::f64);
    return -sum(log_softmax(b.logits, 1).select(1, 0) * mask) / sum(mask);
  });
}

TEST(WholeBatch, AnyFunctionOfSumsOverTheRanks) {
  expect_as_one_process(
      [](const Batch& b) { return b.total(cross_entropy(b.logits, b.labels, {.reduction = Reduction::sum})); });
  expect_as_one_process([](const Batch& b) { return sqrt(b.total(sum(b.losses())) / b.total(b.count())); });
  expect_as_one_process([](const Batch& b) { return mean(pow(b.logits - b.total(sum(b.logits, 0)) / 11, 2)); });
}

TEST(WholeBatch, ABareSumOverRowsIsRefused) {
  if (job().size() == 1) GTEST_SKIP() << "one rank";
  const std::vector<Loss> losses = {
      [](const Batch& b) { return 0.5 * cross_entropy(b.logits, b.labels, {.reduction = Reduction::sum}); },
      [](const Batch& b) { return mean(b.losses()) + mse_loss(b.logits, ones_like(b.logits), {Reduction::sum}); }};
  for (const Loss& loss : losses) {
    for (const bool is_compiled : {false, true})
      EXPECT_TRUE(fails_with([&] { train(loss, true, is_compiled, true); }, {"sum over this rank's rows", "sum()"}));
  }
}

TEST(WholeBatch, ALeafOutsideTheModelIsTrainedAsAParameter) {
  expect_as_one_process([](const Batch& b) { return cross_entropy(b.logits / b.temperature, b.labels); });
}

TEST(WholeBatch, AnInputKeepsTheGradientOfItsOwnRows) {
  nn::Linear model = make_model();
  const Tensor inputs = randn({7, 4}, f64()), labels = randint(0, 3, {7}, {.device = job().device()});
  const auto loss_of = [&](const Tensor& x, const Tensor& y) {
    return cross_entropy(model(x), y, {.ignore_index = 1});
  };
  const Tensor whole = inputs.detach().requires_grad_(), wanted = grad(loss_of(whole, labels), {whole})[0];
  DataParallel parallel(job(), model);
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const auto& [x, y, own_wanted] : parallel.shards(io::batches({inputs, labels, wanted}, {.size = 7}))) {
      const Tensor leaf = x.detach().requires_grad_(), change = zeros_like(x).requires_grad_();
      parallel.backward(loss_of(leaf + change, y));
      EXPECT_TRUE(is_close(leaf.grad(), own_wanted));
      EXPECT_TRUE(is_close(change.grad(), own_wanted));
    }
  }
}

TEST(WholeBatch, ALeafThatDiffersBetweenRanksCannotBeTrained) {
  if (job().size() == 1) GTEST_SKIP() << "one rank";
  for (const bool is_compiled : {false, true}) {
    nn::Linear model = make_model();
    DataParallel parallel(job(), model);
    const Tensor scale = rand({3}, f64()).requires_grad_();
    optim::SGD optimizer({scale}, {.lr = 0.1});
    const auto step = [&] {
      parallel.backward(mean(model.bias * scale));
      optimizer.step();
    };
    auto compiled = compile(step);
    const auto two_steps = [&] {
      for (int i = 0; i < 2; ++i) is_compiled ? compiled() : step();
    };
    EXPECT_TRUE(fails_with(two_steps, {"f64 [3]", "each rank has its own", "parameter of a module"}));
  }
}

TEST(WholeBatch, ALossOfEachRowOnItsOwnIsAPlainMean) {
  for (const int64_t rows : {6, 7}) {
    nn::Linear model = make_model();
    const Tensor inputs = randn({rows, 7, 4}, f64()),
                 lengths = tensor<int64_t>({1, 7, 5, 1, 1, 5, 7}).slice(0, 0, rows);
    const auto loss_of = [&](const Tensor& x, const Tensor& length) {
      TensorList losses;
      for (int64_t row = 0; row < x.size(0); ++row) {
        const Tensor logits = model(x[row].slice(0, 0, length[row].item<int64_t>()));
        losses.push_back(cross_entropy(logits, zeros({logits.size(0)}, {DType::i64, job().device()})));
      }
      return mean(stack(losses));
    };
    const Tensor wanted = grad(loss_of(inputs, lengths), {model.weight})[0];
    DataParallel parallel(job(), model);
    for (const auto& [x, length] : parallel.shards(io::batches(inputs, lengths.to(job().device()), {.size = rows})))
      parallel.backward(loss_of(x, length));
    EXPECT_TRUE(is_close(model.weight.grad(), wanted));
  }
}

TEST(WholeBatch, AWeightedMeanOnOneRankAloneIsRefused) {
  if (job().size() == 1) GTEST_SKIP() << "one rank";
  nn::Linear model = make_model();
  DataParallel parallel(job(), model);
  const auto learn = [&](const std::vector<int64_t>& labels) {
    const Tensor logits = model(ones({2, 4}, f64()));
    parallel.backward(job().is_root() ? cross_entropy(logits, tensor(labels).to(job().device())) : mean(logits));
  };
  EXPECT_TRUE(fails_with([&] { learn({0, -100}); }, {"ignored labels", "different numbers of means"}));
  EXPECT_NO_THROW(learn({0, 1}));
}

}  // namespace
}  // namespace kiln::test
