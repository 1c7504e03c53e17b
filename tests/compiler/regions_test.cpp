// Regions: a small network's products, and all between them, in one launch.
#include <kiln/detail/gpu.h>
#include <kiln/kernel.h>

#include <random>

#include "compiler/src/region/region.h"
#include "generated.h"

namespace kiln::test {
namespace {

/// Counts the launches of regions. For those on the CPU it can also compile the kernel that a GPU would get.
class RegionWatcher : detail::LaunchObserver {
 public:
  explicit RegionWatcher(std::optional<detail::BlockShape> shape = {})
      : LaunchObserver(Interest::names), shape_(shape) {}
  int count = 0;

 private:
  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    run();
    if (detail::region_of(launch.call) == nullptr) return;
    ++count;
    if (!shape_) return;
    detail::Region region = *detail::region_of(launch.call);
    region.shape = *shape_;
    region.tile_rows = shape_->rows();
    const detail::FusedKernel kernel = generate_kernel(region, launch.call.inputs());
    EXPECT_NO_THROW(detail::rtc::compile(kernel.source, 80)) << kernel.source.text;
  }

  std::optional<detail::BlockShape> shape_;
};

KILN_FUNCTOR(RegionSnake, floating, (T x), { return x + math::sin(x) * math::sin(x); });
constexpr int one_from_this_file = 1;
KILN_FUNCTOR(RegionSame, floating, (T x), { return x * T(one_from_this_file); });

Tensor users_activation(const Tensor& x) {
  static const Op& op = define_elementwise<RegionSnake>({.name = "snake_in_a_region"});
  return op({x});
}

/// Layers of any width, with activations, skips, norms, dropout, and columns that part and join; then one of some
/// losses.
class RandomNetwork {
 public:
  RandomNetwork(uint64_t seed, int64_t rows, Device device) : seed_(seed), rows_(rows), device_(device) {
    manual_seed(seed);
  }

  /// The loss, and the gradients of all weights. With `is_second_order`, the loss also holds the input's gradient.
  TensorList operator()(bool is_second_order) {
    random_.seed(seed_);
    next_ = 0;
    parameters_.clear();
    const Tensor x = data({rows_, 1 + below(20)}).detach().requires_grad_(is_second_order);
    Tensor y = layer(x, 24 + below(60));
    for (int64_t blocks = 2 + below(2); blocks > 0; --blocks) y = block(activation(y), x);
    const Tensor out = layer(y, 2 + below(11)).to(DType::f32);
    Tensor loss = loss_of(out);
    if (is_second_order) loss = loss + mean(square(grad(sum(out), {x}, {.create_graph = true})[0]));
    TensorList results = grad(loss, parameters_);
    results.push_back(loss.detach());
    return results;
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  /// The same tensor at this point of each run.
  Tensor kept(const std::function<Tensor()>& make) {
    if (next_ == tensors_.size()) tensors_.push_back(make());
    return tensors_[next_++];
  }
  Tensor data(const Shape& shape) {
    return kept([&] { return randn(shape, {.device = device_}); });
  }
  Tensor parameter(const Shape& shape) {
    const double scale = std::sqrt(static_cast<double>(shape[-1]));
    return parameters_.emplace_back(kept([&] { return (randn(shape, {.device = device_}) / scale).requires_grad_(); }));
  }

  Tensor layer(const Tensor& x, int64_t width) {
    const Tensor weight = parameter({width, x.size(1)});
    return below(4) > 0 ? linear(x, weight, parameter({width})) : matmul(x, weight.t());
  }

  // They are smooth, since at a kink a difference in rounding would become a large one.
  Tensor activation(const Tensor& x) {
    switch (below(4)) {
      case 0: return tanh(x);
      case 1: return silu(x);
      case 2: return users_activation(x);
      default: return sigmoid(x) * 2 - 1;
    }
  }

  Tensor block(const Tensor& y, const Tensor& x) {
    const int64_t width = y.size(1);
    switch (below(6)) {
      case 0: return y + layer(y, width);
      case 1: return layer(layer_norm(y, {width}, parameter({width}) + 1), 24 + below(60));
      case 2: return layer(cat({y.slice(1, below(5), width, 1 + below(2)), x.to(y.dtype())}, 1), 24 + below(60));
      case 3: return layer(dropout(y, 0.2, true), 24 + below(60));
      case 4: {
        const Tensor twice = parameter({width, width});
        return linear(tanh(linear(y, twice)), twice);
      }
      default: return layer(y, 24 + below(60)) * sigmoid(layer(y, 1));
    }
  }

  Tensor loss_of(const Tensor& out) {
    const Tensor labels = kept([&] { return randint(0, out.size(1), {rows_}, {DType::i64, device_}); });
    switch (below(6)) {
      case 0: return mse_loss(out, data(out.shape()));
      case 1: return cross_entropy(out, labels, {.ignore_index = 1, .label_smoothing = 0.1});
      case 2: return mean(cross_entropy(out, labels, {.reduction = Reduction::none}) * data({rows_}) + 2);
      case 3: return -mean(gather(log_softmax(out, 1), 1, labels.unsqueeze(1)));
      case 4:
        return nll_loss(log_softmax(out, 1), labels,
                        {.ignore_index = 0, .reduction = seed_ % 4 < 2 ? Reduction::mean : Reduction::sum});
      default: return mean(square(out - mean(out, 0))) + mean(logsumexp(out, 1));  // here the rows meet half way
    }
  }

  uint64_t seed_;
  int64_t rows_;
  Device device_;
  std::mt19937_64 random_;
  TensorList tensors_, parameters_;
  size_t next_ = 0;
};

/// Holds a step's results against the eager ones, and against a second run. Returns how many regions it had.
template <class Body>
int regions_that_agree(const Body& body, double tolerance, std::optional<detail::BlockShape> shape = {}) {
  body();  // which makes its tensors
  const auto run = [](auto& step) {
    manual_seed(1);
    return step();
  };
  auto step = compile(body);
  const TensorList wanted = run(body), got = run(step);
  const RegionWatcher watcher(shape);
  const TensorList again = run(step);
  double largest = 0;
  for (const Tensor& each : wanted) largest = std::max(largest, norm(each.to(DType::f64)).item<double>());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Tensor exact = wanted[i].to(DType::f64);
    const double error = norm(got[i].to(DType::f64) - exact).template item<double>();
    EXPECT_LE(error, tolerance * (norm(exact).item<double>() + largest / 100)) << "result " << i << " of\n"
                                                                               << step.explain();
    EXPECT_TRUE(has_same_bits(got[i], again[i])) << "result " << i;
  }
  return watcher.count;
}

class Regions : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    set_allow_tf32(true);
  }

  /// A CPU has regions only where the activations outgrow its cache.
  int64_t rows() const { return device().is_cuda() ? 203 : 9001; }
  double tolerance() const { return device().is_cuda() ? 5e-3 : 1e-4; }
  bool has_regions() const { return device().is_cpu() || detail::gpu::properties(device()).compute_capability >= 80; }

  nn::Sequential network(int64_t outputs) const {
    nn::Sequential layers(nn::Linear(5, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(), nn::Linear(64, outputs));
    layers.to(device());
    return layers;
  }
};
INSTANTIATE_TEST_SUITE_P(, Regions, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(Regions, RandomNetworksAgreeWithEagerInBothOrdersOfGradient) {
  int regions = 0;
  for (uint64_t seed = 0; seed < static_cast<uint64_t>(case_count(10, 200)); ++seed) {
    SCOPED_TRACE(seed);
    RandomNetwork net(seed, device().is_cuda() && seed % 3 == 0 ? 20011 : rows(), device());
    regions += regions_that_agree([&] { return net(seed % 2 == 1); }, tolerance()) > 0 ? 1 : 0;
  }
  EXPECT_GE(regions, has_regions() ? 8 : 0);
}

TEST_P(Regions, RandomNetworksAgreeIn16Bits) {
  if (device().is_cpu() || !has_regions()) GTEST_SKIP() << "only a GPU's regions multiply 16-bit floats";
  int regions = 0;
  for (uint64_t seed = 20; seed < 26; ++seed) {
    SCOPED_TRACE(seed);
    RandomNetwork net(seed, seed % 3 == 0 ? 40000 : rows(), device());
    const auto body = [&] {
      const Autocast autocast(seed % 3 == 1 ? DType::f16 : DType::bf16);
      return net(seed % 2 == 1);
    };
    regions += regions_that_agree(body, 6e-2) > 0 ? 1 : 0;
  }
  EXPECT_GE(regions, 4);
}

TEST_P(Regions, AWholeStepIsTheRegionItsSumsAndTheUpdate) {
  if (!has_regions()) GTEST_SKIP() << "this GPU has no regions";
  nn::Sequential net = network(3);
  optim::Adam optimizer(net.parameters(), {.lr = 0.01});
  const Tensor x = randn({rows(), 5}, {.device = device()}), y = tanh(x.slice(1, 0, 3));
  auto step = compile([&] {
    optimizer.zero_grad();
    const Tensor loss = mse_loss(net(x), y);
    loss.backward();
    optimizer.step();
    return loss.detach();
  });
  const auto first = step().item<double>();
  for (int i = 0; i < 20; ++i) step();
  EXPECT_LT(step().item<double>(), first / 4);
  EXPECT_EQ(step.stats().calls, 3) << step.explain();
}

TEST_P(Regions, ManyStepsInOneCallAreThoseOfALoop) {
  const Tensor x = randn({3 * rows(), 5}, {.device = device()}), y = tanh(x.slice(1, 0, 3));
  const auto trained = [&](bool is_compiled) {
    manual_seed(2);
    nn::Sequential net = network(3);
    optim::SGD optimizer(net.parameters(), {.lr = 0.1});
    const auto steps = [&] {
      for (int i = 0; i < 4; ++i) {
        const Tensor batch = randint(0, x.size(0), {rows()}, {DType::i64, device()});
        optimizer.zero_grad();
        mse_loss(net(index_select(x, 0, batch)), index_select(y, 0, batch)).backward();
        optimizer.step();
      }
    };
    auto compiled = compile(steps, {.fixed = true});
    for (int call = 0; call < 2; ++call) is_compiled ? compiled() : steps();
    return net.parameters()[2].detach();
  };
  const Tensor wanted = trained(false);
  const RegionWatcher watcher;
  EXPECT_LT(norm(trained(true) - wanted).item<double>(), tolerance() / 10 * norm(wanted).item<double>());
  EXPECT_EQ(watcher.count, has_regions() ? 8 : 0);
}

TEST_P(Regions, StoreWhatOthersReadAndMayWriteInPlace) {
  const nn::Sequential net = network(6);
  const Tensor x = randn({rows(), 10}, {.device = device()}).slice(1, 0, 10, 2);
  const auto body = [&] {
    const NoGrad no_grad;
    const Tensor out = net(x), state = x * 1;
    out.slice(1, 0, 2).copy_(out.slice(1, 2, 4) * 2);
    state.copy_(state + out.slice(1, 1, 6));
    const Tensor later = net(state);
    return TensorList{out, state, later.t() * 1, amax(later, 0), sum(later > 0), cumsum(later, 1), stack({later, out})};
  };
  EXPECT_GE(regions_that_agree(body, tolerance()), has_regions() ? 1 : 0);
}

TEST_P(Regions, ReportABadLabel) {
  const nn::Sequential net = network(4);
  const Tensor x = randn({rows(), 5}, {.device = device()}), labels = zeros({rows()}, {DType::i64, device()});
  auto step = compile([&] { return grad(cross_entropy(net(x), labels), net.parameters())[0]; });
  const RegionWatcher watcher;
  labels.fill_(-100);
  EXPECT_EQ(norm(step()).item<double>(), 0);
  EXPECT_EQ(watcher.count, has_regions() ? 1 : 0);
  labels.select(0, 77).fill_(4);
  EXPECT_TRUE(fails_with([&] { step(); }, {"target 4 at position 77 is outside [0, 4)"}));
}

TEST_P(Regions, TakeEachLossOfClassesWhole) {
  const nn::Sequential net = network(7);
  const Tensor x = randn({rows(), 5}, on_device()), labels = randint(0, 7, {rows()}, on_device(DType::i64));
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    for (const bool takes_logits : {true, false}) {
      const auto body = [&] {
        const Tensor loss = takes_logits
                                ? cross_entropy(net(x), labels, {.ignore_index = 2, .reduction = reduction})
                                : nll_loss(log_softmax(net(x), 1), labels, {.ignore_index = 2, .reduction = reduction});
        TensorList results = grad(reduction == Reduction::none ? sum(square(loss)) : loss, net.parameters());
        results.push_back(loss.detach());
        return results;
      };
      EXPECT_EQ(regions_that_agree(body, tolerance()), has_regions() ? 1 : 0);
    }
  }
}

TEST_P(Regions, GiveWayToAFunctorThatNvrtcCannotCompile) {
  if (device().is_cpu() || !has_regions()) GTEST_SKIP() << "only a GPU's regions are compiled";
  static const Op& same = []() -> const Op& {
    const Op& op = define_elementwise<RegionSame>({.name = "same_by_a_local_name"});
    detail::add_precompiled_kernel(op.name(), [](const Call& call) {
      detail::gpu::copy_on_device(call.output().raw_data(), call.input(0).raw_data(), call.output().nbytes(),
                                  call.stream());
    });
    return op;
  }();
  const nn::Sequential net = network(5);
  const Tensor x = randn({rows(), 5}, on_device());
  const NoGrad no_grad;
  auto step = compile([&] { return net(same({net(x)})); });
  EXPECT_TRUE(is_close(step(), net(net(x)), tolerance()));
  EXPECT_NE(step.explain().find("not fused: products with their neighbours"), std::string::npos) << step.explain();
}

class RegionSource : public WithNvrtc {};

TEST_F(RegionSource, Compiles) {
  RandomNetwork first(4, 9001, Device::cpu()), second(2, 9001, Device::cpu());
  EXPECT_GT(regions_that_agree([&] { return first(false); }, 1e-4, detail::BlockShape{1, 2, 4, 1, 1}), 0);
  EXPECT_GT(regions_that_agree([&] { return second(false); }, 1e-4, detail::BlockShape{1, 1, 8, 1, 1}), 0);
}

}  // namespace
}  // namespace kiln::test
