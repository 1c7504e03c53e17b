#include "kiln/detail/fused_products.h"
#include "links.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool sums_rows_of(const Call& sum, const Tensor& a) {
  return sums_down_columns(sum) && is_same_view(sum.input(0).transpose(0, 1), a) && is_whole(sum.output());
}

}  // namespace

// The weight's gradient is dy' x, and the bias's is the sum of each row of dy'.
void fold_bias_gradients(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Link matmul = link_at(rewriter, step, "matmul");
    if (!matmul || !is_whole(matmul->output()) || !takes_epilogue(*matmul.call)) continue;
    const Tensor &a = matmul->input(0), &b = matmul->input(1);
    for (const int reader : rewriter.readers(step, a)) {
      const Link sum = link_at(rewriter, reader, "sum");
      if (!sum || !sums_rows_of(*sum.call, a)) continue;
      if (uses_storage(*sum.call, matmul->output()) || uses_storage(*matmul.call, sum->output())) continue;
      rewriter.replace({step, reader}, {matmul->output(), sum->output()}, [&] {
        TensorList results = matmul_row_sums(a, b);
        results[1] = results[1].view(sum->output().shape());
        return results;
      });
      break;
    }
  }
}

}  // namespace kiln::detail
