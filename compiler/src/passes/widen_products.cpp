#include "kiln/detail/fused_products.h"
#include "links.h"
#include "passes.h"

namespace kiln::detail {

// Not for f16, whose overflow in a gradient is what tells a loss scaler to skip the step.
void widen_products(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Link cast = link_at(rewriter, step, "copy");
    const Link matmul = private_whole_source_of(rewriter, cast, 0, "matmul");
    if (!matmul || matmul->output().rank() != 2 || matmul->output().dtype() != DType::bf16) continue;
    const Tensor& wide = cast->output();
    if (wide.dtype() != DType::f32 || !is_whole(wide)) continue;
    rewriter.replace({matmul.step, step}, {wide}, [&]() -> TensorList {
      return {matmul_wide(matmul->input(0), matmul->input(1)).view(wide.shape())};
    });
  }
}

}  // namespace kiln::detail
