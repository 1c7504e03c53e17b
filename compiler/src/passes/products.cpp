#include "kiln/detail/epilogue.h"
#include "kiln/detail/fused_products.h"
#include "kiln/ops/arithmetic.h"
#include "passes.h"

namespace kiln::detail {

// Not for f16, whose overflow in a gradient is what tells a loss scaler to skip the step.
void widen_product(Rewriter& rewriter, const Link& cast) {
  const Link matmul = private_whole_source_of(rewriter, cast, 0, "matmul");
  if (!matmul || matmul->output().rank() != 2 || matmul->output().dtype() != DType::bf16) return;
  const Tensor& wide = cast->output();
  if (wide.dtype() != DType::f32 || !is_whole(wide)) return;
  rewriter.replace({matmul.step, cast.step}, {wide}, [&]() -> TensorList {
    return {matmul_wide(matmul->input(slot::Matmul::a), matmul->input(slot::Matmul::b)).view(wide.shape())};
  });
}

void split_off_bias(Rewriter& rewriter, const Link& conv) {
  if (!conv->has_input(slot::Layer::bias) || !conv.kernel().adds_bias_apart) return;
  const EpilogueHost* const host = epilogue_host_of(*conv.call);
  if (host != nullptr && host->plan(*conv.call, {})) return;  // another kernel will run it
  rewriter.replace({conv.step}, conv->outputs(), [&]() -> TensorList {
    const Tensor unbiased = conv->op()({conv->input(slot::Layer::x), conv->input(slot::Layer::weight)}, conv.attrs());
    return {unbiased + conv->input(slot::Layer::bias).unsqueeze(1).unsqueeze(2)};
  });
}

}  // namespace kiln::detail
