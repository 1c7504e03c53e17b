// The public API of the first release, as a user's program has it. The values are worked out from the definitions.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "expect.h"

namespace v1 {
namespace {

using namespace kiln;

Tensor matrix() { return tensor<float>({1, 2, 3, 4, 5, 6}, {2, 3}); }
Tensor image() { return arange(9.0).view({1, 1, 3, 3}); }

TEST(V1Api, Tensors) {
  const Tensor x = matrix();
  EXPECT_EQ(x.shape(), (Shape{2, 3}));
  EXPECT_EQ(x.transpose(0, 1).strides(), (Strides{1, 3}));
  EXPECT_EQ(x.dtype(), dtype_of<float>);
  EXPECT_EQ(x.device(), Device::parse("cpu"));
  EXPECT_EQ(x.unsqueeze(0).expand({4, -1, -1}).flatten(1).size(-1), 6);
  EXPECT_TRUE(holds(x.permute({1, 0}).reshape({-1}), {1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(x[1][-1].to(DType::bf16).item<double>(), 6);
  EXPECT_EQ((x > 2).select(0, 0).to_vector<bool>(), (std::vector{false, false, true}));

  const Tensor copy = x.clone();
  copy.slice(1, 0, 3, 2).fill_(0);
  copy[0] += 10;
  EXPECT_TRUE(holds(copy, {10, 12, 10, 0, 5, 0}));
  EXPECT_EQ(x.data<float>()[2], 3);
  EXPECT_EQ((zeros({2}, {.dtype = DType::i32}) + ones({2}, {.dtype = DType::f16})).dtype(), DType::f16);
  EXPECT_TRUE(holds(full_like(arange(1, 7, 2), 4) * arange(3), {0, 4, 8}));

  std::vector<double> buffer(4);
  from_blob(buffer.data(), {2}, {.strides = Strides{2}}).copy_(tensor<int64_t>({7, 8}));
  EXPECT_EQ(buffer, (std::vector<double>{7, 0, 8, 0}));
  EXPECT_THROW(x.view({4}), Error);
}

TEST(V1Api, ElementwiseOpsAndReductions) {
  const Tensor x = matrix(), signs = tensor<float>({-1, 0, 2});
  EXPECT_TRUE(holds(sqrt(pow(x, 2)) - exp(log(x)) + 1 / x[0], {1, 0.5, 1. / 3, 1, 0.5, 1. / 3}));
  EXPECT_TRUE(holds(relu(signs) + leaky_relu(signs, 0.5) + clamp(signs, {}, 1), {-1.5, 0, 5}));
  EXPECT_TRUE(holds(gelu(signs, {.approximate = Approximation::tanh}), {-0.158808, 0, 1.954598}));
  EXPECT_TRUE(holds(where(signs < 0, abs(signs), maximum(signs, 0.5)), {1, 0.5, 2}));
  EXPECT_TRUE(holds(masked_fill(tril(x), x == 5, -1), {1, 0, 0, 4, -1, 0}));
  EXPECT_TRUE(holds(sqrt_grad(tensor<float>({0, 2}), tensor<float>({0, 1})), {0, 0.25}));
  EXPECT_TRUE(holds(softmax(log(x), -1)[0], {1. / 6, 2. / 6, 3. / 6}));

  EXPECT_EQ(sum(x, 1, {.keepdim = true}).shape(), (Shape{2, 1}));
  EXPECT_TRUE(holds(mean(x, {0, 1}), {3.5}));
  EXPECT_TRUE(holds(var(x, 0, {.correction = 0}), {2.25, 2.25, 2.25}));
  EXPECT_TRUE(holds(norm(x, 1, {.p = 1}), {6, 15}));
  EXPECT_TRUE(holds(cumsum(x, 1), {1, 3, 6, 4, 9, 15}));
  EXPECT_TRUE(holds(max(x, 0).values + argmin(x), {4, 5, 6}));
  const auto [values, indices] = topk(-x, 2, {.dim = 1, .largest = false});
  EXPECT_TRUE(holds(values, {-3, -2, -6, -5}));
  EXPECT_TRUE(holds(indices, {2, 1, 2, 1}));
}

TEST(V1Api, ArrangingAndIndexing) {
  const Tensor x = matrix(), index = tensor<int64_t>({2, 0});
  EXPECT_TRUE(holds(cat({split(x, 2, 1)[1], flip(x, 1)}, 1), {3, 3, 2, 1, 6, 6, 5, 4}));
  EXPECT_TRUE(holds(stack(unbind(x, 1)), {1, 4, 2, 5, 3, 6}));
  EXPECT_TRUE(holds(pad(x, {1, 0}, {.mode = PadMode::reflect}), {2, 1, 2, 3, 5, 4, 5, 6}));
  EXPECT_TRUE(holds(index_select(x, 1, index), {3, 1, 6, 4}));
  EXPECT_TRUE(holds(gather(x, 1, index.unsqueeze(1)), {3, 4}));
  EXPECT_TRUE(holds(scatter_add(x[0], 0, index, ones({2})), {2, 2, 4}));
  EXPECT_TRUE(holds(one_hot(index, 3), {0, 0, 1, 1, 0, 0}));
  EXPECT_TRUE(holds(embedding(index, x.view({3, 2}), {.padding_idx = 0}), {5, 6, 1, 2}));
}

TEST(V1Api, LayersAsFunctions) {
  const Tensor x = matrix(), filter = ones({1, 1, 2, 2});
  EXPECT_TRUE(holds(matmul(x, x.transpose(0, 1)), {14, 32, 32, 77}));
  EXPECT_TRUE(holds(linear(x[0], x, ones({2})), {15, 33}));
  EXPECT_TRUE(holds(conv2d(image(), filter, {}, {.stride = {1, 2}, .padding = 0}), {8, 20}));
  EXPECT_TRUE(holds(conv2d(to_channels_last(image()), filter, {}, {.padding = Padding::same})[0][0][2], {13, 15, 8}));
  EXPECT_TRUE(holds(max_pool2d(image(), 2, {.ceil_mode = true}), {4, 5, 7, 8}));
  EXPECT_TRUE(holds(avg_pool2d(image(), 2, {.stride = 1}) - adaptive_avg_pool2d(image(), 1), {-2, -1, 1, 2}));
  EXPECT_TRUE(holds(layer_norm(x, {3}, {}, {}, {.eps = 1. / 3}), {-1, 0, 1, -1, 0, 1}));
  EXPECT_TRUE(holds(batch_norm(x, {}, {}, {}, {}, {.training = true, .eps = 6.75})[1], {0.5, 0.5, 0.5}));
  EXPECT_TRUE(holds(scaled_dot_product_attention(zeros_like(x), x, x, {.is_causal = true}), {1, 2, 3, 2.5, 3.5, 4.5}));
  EXPECT_TRUE(holds(positional_encoding(tensor<int64_t>({1}), 2, {.layout = EncodingLayout::planar_cos_sin}),
                    {std::cos(1), std::sin(1)}));

  const Tensor target = tensor<int64_t>({2, 0});
  EXPECT_TRUE(holds(nll_loss(x, target, {.weight = x[0], .reduction = Reduction::none}), {-9, -4}));
  EXPECT_TRUE(holds(cross_entropy(log(x), target, {.ignore_index = 0}), {std::log(2)}));
  EXPECT_TRUE(holds(mse_loss(x, x + 2, {.reduction = Reduction::sum}), {24}));
  EXPECT_TRUE(holds(binary_cross_entropy_with_logits(zeros({2}), ones({2})), {std::log(2)}));
}

TEST(V1Api, RandomNumbersAndSampling) {
  manual_seed(7);
  const RandomState start = random_state();
  const Tensor drawn = randn({5});
  set_random_state(start);
  EXPECT_TRUE(holds(randn({5}) - drawn, {0, 0, 0, 0, 0}, 0));
  EXPECT_TRUE(holds(sum(randperm(5)), {10}));
  EXPECT_TRUE(holds(max(dropout(ones({100}), 0.75)), {4}));

  TokenCountPool pool(3, Device::cpu(), {.capacity = 2});
  pool.add_prompt("a", tensor<int64_t>({0}));
  pool.add_output({"a"}, tensor<int64_t>({2}));
  const Tensor logits =
      apply_penalties(tensor<float>({4, 3, 6}, {1, 3}), pool, {"a"}, {.repetition = 2, .presence = 1});
  EXPECT_TRUE(holds(logits, {2, 3, 2}));
  EXPECT_TRUE(holds(sample_tokens(logits, {.temperature = 0.5, .top_k = 1}), {1}));
}

TEST(V1Api, GradientsAndHooks) {
  const Tensor x = tensor<double>({1, 2}).requires_grad_();
  const Tensor slope = grad(sum(pow(x, 3)), {x}, {.create_graph = true})[0];
  EXPECT_TRUE(holds(slope, {3, 12}));
  EXPECT_TRUE(holds(grad({slope}, {x}, {.grad_outputs = {ones_like(x)}})[0], {6, 12}));

  const Tensor y = x * x.detach();
  const HookHandle handle = register_hook(x, [](const Tensor& gradient) { return gradient * 10; });
  y.backward(ones_like(y), {.retain_graph = true});
  handle.remove();
  sum(y).backward();
  EXPECT_TRUE(holds(x.grad(), {11, 22}));
  EXPECT_THROW(x += 1, Error);
  {
    const NoGrad no_grad;
    EXPECT_FALSE((x * 2).requires_grad());
  }

  const auto smooth = [](const Tensor& t) { return sin(t) * sigmoid(t); };
  EXPECT_TRUE(gradcheck(smooth, x));
  EXPECT_TRUE(gradgradcheck(smooth, {x}, {.fast_mode = true}));
  const GradcheckReport report = gradcheck([](const Tensor& t) { return t * t.detach(); }, x);
  ASSERT_FALSE(report.mismatches.empty());
  EXPECT_EQ(report.mismatches[0].diagnosis, GradcheckReport::Diagnosis::constant_factor);
}

struct Tower : nn::Module {
  nn::Sequential& stem = add_module(
      "stem", nn::Sequential{nn::Conv2d(1, 2, 3, {.padding = 1, .bias = false}), nn::BatchNorm2d(2), nn::ReLU(),
                             nn::MaxPool2d(3), nn::Flatten(), [](const Tensor& x) { return x * 2; }});
  nn::ModuleList<nn::Linear>& blocks =
      add_module("blocks", nn::ModuleList<nn::Linear>(2, [] { return nn::Linear(2, 2); }));
  Tensor& gain = add_parameter("gain", ones({2}));
  Tensor& shift = add_buffer("shift", zeros({2}));

  Tensor operator()(const Tensor& images) {
    Tensor x = stem(images);
    for (nn::Linear& block : blocks) x = block(x);
    return x * gain + shift;
  }
};

TEST(V1Api, Modules) {
  Tower model, other;
  EXPECT_EQ(model.parameter_count(), 36);
  EXPECT_EQ(model.named_parameters()[1].name, "stem.0.weight");
  EXPECT_EQ(model.blocks[1].path(), "blocks.1");
  EXPECT_EQ(model(image()).shape(), (Shape{1, 2}));
  EXPECT_TRUE(holds(model.stem.at<nn::BatchNorm2d>(1).num_batches_tracked, {1}));

  other.load_state_dict(model.state_dict());
  other.to(DType::f64);
  model.eval();
  other.train(false);
  EXPECT_TRUE(holds(other(image().to(DType::f64)), model(image()).to_vector<double>()));
  EXPECT_THROW(other.load_state_dict({{"gain", ones({2})}}), Error);
  model.requires_grad_(false);
  EXPECT_FALSE(model(image()).requires_grad());

  const Autocast autocast(DType::bf16);
  EXPECT_EQ(model.blocks[0](ones({2})).dtype(), DType::bf16);
}

TEST(V1Api, OptimizersAndSchedules) {
  const Tensor a = ones({1}).requires_grad_(), b = ones({1}).requires_grad_(), c = ones({1}).requires_grad_();
  optim::SGD sgd({{.params = {a}, .momentum = 0.5}}, {.lr = 0.1});
  optim::Adam adam(TensorList{b}, {.lr = 0.1, .betas = {0.5, 0.5}});
  optim::AdamW adamw(TensorList{c}, {.lr = 0.1, .weight_decay = 1});
  for (int i = 0; i < 2; ++i) {
    sum(2 * a + 4 * b - 4 * c).backward();
    EXPECT_TRUE(holds(clip_grad_norm_({a, b, c}, 3), {6}));
    for (optim::Optimizer* optimizer : std::vector<optim::Optimizer*>{&sgd, &adam, &adamw}) {
      optimizer->step();
      optimizer->zero_grad();
    }
  }
  EXPECT_TRUE(holds(cat({a, b, c}), {0.75, 0.8, 1}));
  EXPECT_TRUE(holds(sgd.state_dict().at("state.0.momentum_buffer"), {1.5}));

  optim::Scheduler scheduler(sgd, optim::step_decay(1, 0.5));
  scheduler.step();
  EXPECT_DOUBLE_EQ(sgd.lr(), 0.05);
  EXPECT_NEAR(optim::warmup(4, 0.2).then(optim::cosine(10))(9), 0.5, 1e-12);
  EXPECT_NEAR(optim::one_cycle(10, {.div_factor = 4})(0), 0.25, 1e-12);
}

TEST(V1Api, CompiledSteps) {
  const Tensor weight = zeros({}).requires_grad_();
  optim::SGD optimizer(TensorList{weight}, {.lr = 0.25});
  auto step = compile(
      [&](const Tensor& target) {
        optimizer.zero_grad();
        const Tensor loss = mean(pow(weight - target, 2));
        loss.backward();
        optimizer.step();
        return std::pair{loss, weight * 1};
      },
      {.rewrite = true});
  EXPECT_TRUE(holds(step(full({3}, 4.0)).first, {16}));
  optimizer.set_lr(0.5);
  EXPECT_TRUE(holds(step(full({3}, 6.0)).second, {6}));
  EXPECT_EQ(step.stats().traces, 1);
  EXPECT_FALSE(step.explain().empty());
}

TEST(V1Api, FilesAndBatches) {
  const auto folder = std::filesystem::temp_directory_path() / ("kiln_compat_" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  io::save(folder / "a.safetensors", {{"x", matrix().transpose(0, 1)}}, {.metadata = {{"by", "me"}}});
  EXPECT_TRUE(holds(io::load(folder / "a.safetensors").at("x"), {1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(io::load_metadata(folder / "a.safetensors").at("by"), "me");
  io::save_tensor(folder / "a.npy", arange(3));
  EXPECT_TRUE(holds(io::load_tensor(folder / "a.npy"), {0, 1, 2}));
  std::ofstream(folder / "a.csv") << "fruit;kg\npear;0,5\napple;1,25\n";
  const io::Table table = io::load_table(folder / "a.csv", {.separator = ';'});
  EXPECT_EQ(table.column("fruit").classes, (std::vector<std::string>{"apple", "pear"}));
  EXPECT_TRUE(holds(table.to_tensor(), {1, 0.5, 0, 1.25}));
  std::filesystem::remove_all(folder);

  TensorList seen;
  for (const auto& [x, y] : io::batches(arange(5), -arange(5), {.size = 2, .drop_last = true})) seen.push_back(x - y);
  EXPECT_TRUE(holds(cat(seen), {0, 2, 4, 6}));
}

TEST(V1Api, Inspection) {
  const Tensor x = tensor<float>({4, -1}).requires_grad_();
  EXPECT_NE(tape_text(exp(x), {{"input", x}}).find("exp(input)"), std::string::npos);
  Profiler profiler;
  {
    const ProfileRange range("range");
    exp(x);
  }
  const Profile profile = profiler.stop();
  EXPECT_EQ(profile.by_op().at(0).op, "exp");
  EXPECT_EQ(profile.ranges.at(0).name, "range");
  EXPECT_GE(memory_stats(Device::cpu()).allocated_bytes, x.nbytes());

  const AnomalyMode mode({.infinities = false});
  EXPECT_THROW(sqrt(x), AnomalyError);
}

}  // namespace
}  // namespace v1
