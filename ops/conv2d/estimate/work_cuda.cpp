#include "conv2d/estimate/work.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conv2d/common/images.h"
#include "conv2d/estimate/rates.h"
#include "kiln/detail/gpu.h"

namespace kiln::detail::conv {

// One channel lies in both layouts, so the other side decides.
Layer layer_of(const Call& call) {
  const auto [x, weight, y] = operands_of(call);
  const auto element = static_cast<int64_t>(size_of(x.dtype()));
  const gpu::Properties& chip = gpu::properties(call.device());
  return {geometry_of(call),
          pass_of(call),
          element,
          lies_channels_last(x) || lies_channels_last(y),
          element == 2 || (element == 4 && allow_tf32() && chip.compute_capability >= 80),
          chip.multiprocessors};
}

double Layer::busiest(int64_t blocks) const {
  return blocks < 4 * multiprocessors ? times(ceil_div(blocks, multiprocessors)) : shared_out(times(blocks)) + 0.5;
}

double Work::microseconds() const {
  const auto* const row = std::ranges::find(fitted_rates, method, &Rates::method);
  if (row == std::end(fitted_rates)) return HUGE_VAL;
  const Counts all = counts();
  return std::inner_product(all.begin(), all.end(), row->microseconds.begin(), 0.0);
}

Work plain_work(const Layer& layer, const std::string& method) {
  return {layer.is_weight_grad() ? method + " dw" : method,
          times(layer.element, layer.x_size() + layer.y_size() + layer.weights())};
}

// A strided input gradient meets only some of the taps at each pixel.
ProductSizes product_of(const Layer& layer, int64_t groups, int64_t depth) {
  const int64_t in = layer.in_per_group() * groups, out = layer.out_per_group() * groups, taps = layer.filter_taps();
  const int64_t windows = layer.batch * layer.out_pixels();
  if (layer.is_weight_grad()) return {out, taps * padded(in, depth), windows};
  if (!layer.is_input_grad()) return {windows, out, taps * padded(in, depth)};
  return {layer.batch * layer.in_pixels(), in, ceil_div(taps * padded(out, depth), layer.strides())};
}

void count_tiles(Work& work, const Layer& layer, const ProductSizes& product, const ProductTiles& tiles) {
  constexpr int64_t least_split_terms = 256;
  constexpr double resident = 2;  // blocks on a multiprocessor
  const int64_t count = ceil_div(product.rows, tiles.rows) * ceil_div(product.columns, tiles.columns) * tiles.batch;
  const int64_t filling = std::min(layer.multiprocessors / count, product.terms / least_split_terms);
  const int64_t splits = tiles.splits > 0 ? tiles.splits : std::max<int64_t>(filling, 1);
  const double blocks = layer.busiest(count * splits), depth = times(ceil_div(product.terms, splits), layer.element);
  work.rounds = times(tiles.launches);
  work.stored = times(tiles.launches, blocks, tiles.rows, tiles.columns);
  work.products = work.stored * depth;
  work.loaded = times(tiles.launches, blocks, tiles.rows + tiles.columns, depth);
  work.chain = times(tiles.launches, std::max(blocks / resident, 1.0), depth);
}

}  // namespace kiln::detail::conv
