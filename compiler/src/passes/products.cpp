// One product or convolution, put in a form that runs or fuses better.
#include "kiln/detail/epilogue.h"
#include "kiln/detail/fused_products.h"
#include "kiln/kernel/conv2d_attrs.h"
#include "kiln/kernel/convert.h"
#include "kiln/ops.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_built_in_on_gpu(const Link& link) { return link->device().is_cuda() && link.kernel().has_epilogue; }

/// Whether the filter cuts the images into patches, of too many values for a first layer's kernel and too few channels
/// for the others.
bool has_patches(const Call& call, const Shape& weight) {
  const auto& [stride, padding, dilation, groups] = conv2d_options(call);
  return stride == Size2d(weight[2], weight[3]) && padding.size() == Size2d(0) && dilation == Size2d(1) &&
         groups == 1 && weight[1] < 8 && weight[1] * weight[2] * weight[3] >= 40;
}

/// A row for each pixel of y, whose values are in the order of a filter's.
Tensor patches_of(const Tensor& x, const Shape& y, const Tensor& weight) {
  Tensor cut = x;
  for (const int dim : {3, 2})
    cut = unflatten(narrow(cut, dim, 0, y[dim] * weight.size(dim)), dim, {y[dim], weight.size(dim)});
  return cut.permute(weight.is_contiguous() ? Shape{0, 2, 4, 1, 3, 5} : Shape{0, 2, 4, 3, 5, 1})
      .flatten(3)
      .flatten(0, 2);
}

}  // namespace

void multiply_patches(Rewriter& rewriter, const Link& conv) {
  const bool is_forward = conv->op().name() == "conv2d";
  const Tensor x = conv->input(0), y = is_forward ? conv->output() : conv->input(1);
  const Tensor weight = is_forward ? conv->input(slot::Layer::weight) : conv->output();
  if (!is_built_in_on_gpu(conv) || y.numel() == 0 || !has_patches(*conv.call, weight.shape())) return;
  rewriter.replace({conv.step}, conv->outputs(), [&]() -> TensorList {
    const Tensor patches = patches_of(x, y.shape(), weight), pixels = y.permute({0, 2, 3, 1});
    const Tensor filters = weight.is_contiguous() ? weight : weight.permute({0, 2, 3, 1});
    if (is_forward) {
      const Tensor rows = linear(patches, filters.flatten(1), conv.optional_input(slot::Layer::bias));
      return {rows.view(pixels.shape()).permute({0, 3, 1, 2})};
    }
    const Tensor sums = matmul(pixels.flatten(0, 2).transpose(0, 1), patches).view(filters.shape());
    return {weight.is_contiguous() ? sums : sums.permute({0, 3, 1, 2})};
  });
}

// The library gives each matrix of a batch whole tiles, which a vector leaves empty.
void write_out_vector_products(Rewriter& rewriter, const Link& product) {
  const Tensor a = product->input(slot::Matmul::a), b = product->input(slot::Matmul::b), result = product->output();
  if (!is_built_in_on_gpu(product) || std::min(a.rank(), b.rank()) < 3 || result.rank() == max_rank) return;
  const int64_t rows = a.size(-2), terms = a.size(-1), columns = b.size(-1);
  if (std::min({rows, terms, columns}) != 1 || result.numel() < 16 * rows * columns) return;
  rewriter.replace({product.step}, {result}, [&]() -> TensorList {
    const DType wide = compute_dtype(result.dtype());
    const Tensor products = a.unsqueeze(-1).to(wide) * b.unsqueeze(-3).to(wide);
    return {(terms == 1 ? products.squeeze(-2) : sum(products, -2)).to(result.dtype())};
  });
}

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
