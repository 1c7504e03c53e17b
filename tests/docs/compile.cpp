// The context of the fragment in docs/compile.md.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

using namespace kiln;

int main() {
  const Tensor x = randn({2048, 4}), y = sum(x, 1, {.keepdim = true});
  nn::Sequential net(nn::Linear(4, 16), nn::Tanh(), nn::Linear(16, 1));
  optim::Adam optimizer(net.parameters(), {.lr = 0.03});
#include "compile/1.inc"
  for (int call = 0; call < 5; ++call) steps();
  const auto loss = mse_loss(net(x), y).item<double>();
  require(loss < 0.4, "a hundred steps leave a loss of ", loss);
}
