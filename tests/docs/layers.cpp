// The context of the fragments in docs/layers.md.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

using namespace kiln;

namespace {

void attend(const Tensor& x, const Tensor& is_padding) {
#include "layers/1.inc"
  require(z.shape() == x.shape() && all(isfinite(z)).item<bool>(), "attention gave ", z);
}

void recompute() {
#include "layers/2.inc"
  for (const auto& [name, parameter] : layers.named_parameters())
    require(parameter.grad().defined(), name, " has no gradient");
}

}  // namespace

int main() {
  attend(randn({2, 5, 32}), arange(5) >= tensor({5, 3}, {2, 1}));
  recompute();
}
