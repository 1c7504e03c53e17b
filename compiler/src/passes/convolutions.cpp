#include "kiln/ops/arithmetic.h"
#include "passes.h"

namespace kiln::detail {

void split_off_bias(Rewriter& rewriter, const Link& conv) {
  if (!conv->has_input(slot::Layer::bias) || !conv.kernel().adds_bias_apart) return;
  rewriter.replace({conv.step}, conv->outputs(), [&]() -> TensorList {
    const Tensor unbiased = conv->op()({conv->input(slot::Layer::x), conv->input(slot::Layer::weight)}, conv.attrs());
    return {unbiased + conv->input(slot::Layer::bias).unsqueeze(1).unsqueeze(2)};
  });
}

}  // namespace kiln::detail
