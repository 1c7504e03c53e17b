// Calls the functions of docs/training.md, and checks what each does to a linear model.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

using namespace kiln;

namespace {

#include "training/1.inc"
#include "training/2.inc"
#include "training/3.inc"
#include "training/4.inc"

nn::Sequential linear_model() {
  manual_seed(1);
  return nn::Sequential{nn::Linear(3, 2)};
}

void decay_no_bias() {
  const nn::Sequential model = linear_model();
  optim::AdamW optimizer = decay_only_matrices(model);
  for (const Tensor& parameter : model.parameters()) parameter.set_grad(zeros_like(parameter));
  optimizer.step();
  const TensorList now = model.parameters(), before = linear_model().parameters();
  require(!equal(now[0], before[0]) && equal(now[1], before[1]), "the weight, and only that, must decay");
}

void fit_a_plane(const Tensor& x) {
  nn::Sequential model = linear_model();
  const Tensor y = matmul(x, randn({3, 2}));
  fit_closely(model, x, y);
  require(mse_loss(model(x), y).item<float>() < 1e-6, "L-BFGS has not found the plane");
}

void match_the_whole_batch(const Tensor& x, const Tensor& y) {
  const auto weight_after = [&](const auto& train) {
    nn::Sequential model = linear_model();
    optim::SGD optimizer(model.parameters(), {.lr = 0.5});
    train(model, optimizer);
    return model.parameters()[0];
  };
  const Tensor whole = weight_after([&](nn::Sequential& model, optim::SGD& optimizer) {
    cross_entropy(model(x), y).backward();
    optimizer.step();
  });
  const Tensor in_parts = weight_after([&](nn::Sequential& model, optim::SGD& optimizer) {
    train_in_parts(model, optimizer, io::batches(x, y, {.size = 8}), 4);
  });
  const Tensor in_f16 = weight_after([&](nn::Sequential& model, optim::SGD& optimizer) {
    optim::GradScaler scaler(x.device());
    f16_step(model, optimizer, scaler, x, y);
  });
  require(allclose(in_parts, whole, {.atol = 1e-6}), "four parts gave ", in_parts, " but the whole batch ", whole);
  require(allclose(in_f16, whole, {.atol = 1e-3}), "f16 gave ", in_f16, " but f32 ", whole);
}

}  // namespace

int main() {
  const Tensor x = randn({32, 3}), y = randint(0, 2, {32});
  decay_no_bias();
  fit_a_plane(x);
  match_the_whole_batch(x, y);
}
