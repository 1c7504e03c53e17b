// Threads that read the same model, tensors and ops.
#include <kiln/detail/dispatch.h>
#include <kiln/kernel.h>

#include <algorithm>
#include <optional>

#include "io/files.h"
#include "threads/together.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(SharedModel);

struct Served {
  explicit Served(Device device) : model(device), x(SmallNet::images(device)), y(SmallNet::labels(device)) {
    model.eval();
  }

  /// Each thread's view has another size.
  static Tensor part(const Tensor& batch, int index) { return batch.slice(0, index, batch.size(0)); }

  SmallNet model;
  Tensor x, y;
};

TEST_P(SharedModel, InfersUnderNoGradWithEachThreadsOwnModes) {
  const Served served(device());
  expect_same_bits_as_alone(device(), [&](int index) {
    const NoGrad no_grad;
    const Autocast autocast(index == 1 ? std::optional(DType::bf16) : std::nullopt);
    std::optional<AnomalyMode> anomalies;
    if (index == 2) anomalies.emplace();
    const KernelLog log;
    TensorList results = {served.model(served.x), served.model(Served::part(served.x, index))};
    EXPECT_EQ(results[0].dtype(), index == 1 ? DType::bf16 : DType::f32);
    EXPECT_EQ(log.count("conv2d"), 2);
    return results;
  });
}

TEST_P(SharedModel, EachThreadCompilesItsOwnFunctionOfIt) {
  const Served served(device());
  expect_same_bits_as_alone(device(), [&](int index) {
    const NoGrad no_grad;
    const Autocast autocast(index > 0 ? std::optional(DType::bf16) : std::nullopt);
    auto infer = compile([&](const Tensor& x) { return served.model(x); });
    TensorList results = {infer(served.x), infer(Served::part(served.x, index + 1)), infer(served.x)};
    EXPECT_EQ(infer.stats().traces, 2);
    return results;
  });
}

TEST_P(SharedModel, GradGivesEachThreadItsOwnGradientsAndLeavesTheWeightsAlone) {
  const Served served(device());
  const TensorList weights = served.model.parameters();
  expect_same_bits_as_alone(device(), [&](int index) {
    const auto eager = [&](const Tensor& x, const Tensor& y) {
      return grad(cross_entropy(served.model(x), y), weights);
    };
    const Tensor x = Served::part(served.x, index), y = Served::part(served.y, index);
    return index == 0 ? compile(eager)(x, y) : eager(x, y);
  });
  for (const Tensor& weight : weights) EXPECT_FALSE(weight.grad().defined());
}

TEST_P(SharedModel, BackwardPassesThroughAFrozenOne) {
  const Served served(device());
  for (const Tensor& weight : served.model.parameters()) weight.requires_grad_(false);
  expect_same_bits_as_alone(device(), [&](int index) {
    const Tensor x = (served.x * (index + 1)).requires_grad_();
    cross_entropy(served.model(x), served.y).backward();
    return TensorList{x.grad()};
  });
}

TEST_P(SharedModel, ThreadsPassOverTheSameBatchesAndSaveTheSameWeights) {
  const Served served(device());
  const io::Batches<2> batches = io::batches(served.x, served.y, {.size = 3});
  const Folder folder;
  expect_same_bits_as_alone(device(), [&](int /*index*/) {
    TensorList results;
    for (const auto& [x, y] : batches) results.push_back(sum(x) + sum(y));
    io::save(folder / "weights.safetensors", served.model.state_dict());
    for (const auto& [name, value] : io::load(folder / "weights.safetensors")) results.push_back(value);
    return results;
  });
  EXPECT_EQ(folder.entry_count(), 1);
}

TEST_P(SharedModel, ACompiledFunctionAndATapeMayPassFromThreadToThread) {
  const Tensor weight = floats({1, 2, 3}).requires_grad_();
  auto triple = compile([](const Tensor& x) { return x * 3; });
  for_each_use_of(device(), [&](Streams streams) {
    Tensor loss;
    weight.set_grad({});
    run_together(device(), streams, [&](int index) {
      if (index == 0) loss = sum(weight * triple(weight.detach()));
      return TensorList();
    });
    const std::vector<TensorList> results = run_together(device(), streams, [&](int index) {
      if (index > 0) return TensorList();
      std::exchange(loss, {}).backward();
      return TensorList{triple(weight.grad())};
    });
    EXPECT_TRUE(has_values(results[0][0], {9, 18, 27}));
  });
  EXPECT_EQ(triple.stats().traces, 1);
}

/// A call of an op, on inputs that all threads read.
struct SharedCall {
  SharedCall(const Op& of, Sample from, Device device) : op(of), sample(std::move(from)) {
    for (Tensor& input : sample.inputs) {
      if (input.defined()) input = (is_floating(input.dtype()) ? input.to(DType::f32) : input).to(device);
    }
  }

  /// Its outputs, and the copies that it wrote in place of its inputs.
  TensorList run() const {
    TensorList inputs = sample.inputs, results;
    const Call call = detail::CallAccess::infer(op, inputs, sample.attrs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (call.writes(i)) results.push_back(inputs[i] = inputs[i].clone());
    }
    for (const Tensor& output : op.call(inputs, sample.attrs)) results.push_back(output);
    return results;
  }

  const Op& op;
  Sample sample;
};

TEST_P(SharedModel, EveryOpRunsOnSharedInputs) {
  std::vector<SharedCall> calls;
  for (const Op* op : all_ops()) {
    const auto is_here = [](const Kernel& kernel) { return kernel.device == device().type(); };
    if (op->record().samples == nullptr || std::ranges::none_of(op->kernels(), is_here)) continue;
    const std::vector<Sample> samples = op->record().samples();
    calls.emplace_back(*op, samples.front(), device());
    if (samples.size() > 1) calls.emplace_back(*op, samples.back(), device());
  }
  ASSERT_GT(calls.size(), 100);
  for_each_use_of(device(), [&](Streams streams) {
    const std::vector<TensorList> together = run_together(device(), streams, [&](int /*index*/) {
      TensorList results;
      for (const SharedCall& call : calls) std::ranges::copy(call.run(), std::back_inserter(results));
      return results;
    });
    size_t at = 0;
    for (const SharedCall& call : calls) {
      for (const Tensor& alone : call.run()) {
        for (const TensorList& results : together) EXPECT_TRUE(has_same_bits(results.at(at), alone)) << call.op.name();
        ++at;
      }
    }
  });
}

}  // namespace
}  // namespace kiln::test
