// A pooling takes one pass over large images. Written in ops that fuse, it makes or reads them on the way: a bias, a
// norm or any activation before it becomes its load, and whatever takes its gradient computes that in place of loading
// it.
#include <algorithm>

#include "formulas.h"
#include "kiln/detail/pooling.h"
#include "kiln/kernel/layout.h"
#include "kiln/ops.h"
#include "links.h"

namespace kiln::detail {
namespace {

/// Images as [..., windows down, rows of a window, windows across, columns of a window].
Tensor in_windows(const Tensor& images, Size2d size) {
  return unflatten(unflatten(images, -1, {-1, size.width}), -3, {-1, size.height});
}

/// Pooled images, which broadcast to that.
Tensor beside_windows(const Tensor& pooled) { return in_windows(pooled, 1); }

/// As in the kernels, the first of equal taps wins, and the last NaN.
void find_maxima(const Link& pool, const PoolWindows& windows) {
  const Tensor& maxima = pool->output(slot::MaxPool::maxima);
  const auto values_at = [&](int64_t tap) {
    const int64_t top = tap / windows.size.width * windows.dilation.height;
    const int64_t left = tap % windows.size.width * windows.dilation.width;
    const Tensor rows = pool->input(0).slice(-2, top, INT64_MAX, windows.stride.height).slice(-2, 0, maxima.size(-2));
    return rows.slice(-1, left, INT64_MAX, windows.stride.width).slice(-1, 0, maxima.size(-1));
  };
  Tensor best = values_at(0), winner;
  for (int64_t tap = 1; tap < windows.size.height * windows.size.width; ++tap) {
    const Tensor values = values_at(tap), wins = (values > best) | isnan(values);
    best = where(wins, values, best);
    winner = tap == 1 ? wins.to(DType::u8) : where(wins, tap, winner);
  }
  maxima.copy_(best);
  pool->output(slot::MaxPool::positions).copy_(winner);
}

void spread_to_winners(const Link& unpool, const PoolWindows& windows) {
  const Tensor &dy = unpool->input(slot::MaxPoolGrad::dy), &positions = unpool->input(slot::MaxPoolGrad::positions);
  const auto [height, width] = windows.size;
  const Tensor taps = arange(height * width, positions.options()).view({height, 1, width});
  in_windows(unpool->output(), windows.size).copy_(where(beside_windows(positions) == taps, beside_windows(dy), 0));
}

void average(const Link& pool, const PoolWindows& windows) {
  pool->output().copy_(mean(in_windows(pool->input(0), windows.size), {-3, -1}));
}

void spread_evenly(const Link& unpool, const PoolWindows& windows) {
  const double share = 1 / static_cast<double>(windows.size.height * windows.size.width);
  in_windows(unpool->output(), windows.size).copy_(beside_windows(unpool->input(0)) * share);
}

struct PoolingExpansion {
  std::string_view op;
  void (*write)(const Link&, const PoolWindows&);
  bool is_gradient, needs_tiling;
};
constexpr PoolingExpansion pooling_expansions[] = {{"max_pool2d", find_maxima, false, false},
                                                   {"max_pool2d_grad", spread_to_winners, true, true},
                                                   {"avg_pool2d", average, false, true},
                                                   {"avg_pool2d_grad", spread_evenly, true, true}};

bool is_worth_expanding(const Rewriter& rewriter, Formulas& formulas, const Link& link, bool is_gradient) {
  const Tensor& large = is_gradient ? link->output() : link->input(0);
  // In contiguous images a window's taps are the neighbours in memory. Only a GPU's loads cope with such short runs.
  if (large.numel() == 0 || (large.stride(-3) != 1 && (is_gradient || !large.device().is_cuda()))) return false;
  const auto fuses = [&](int step) { return step >= 0 && !formulas.at(rewriter, step).empty(); };
  return is_gradient
             ? std::ranges::all_of(rewriter.readers(link.step, large), fuses) && formulas.is_available(*link.call)
             : fuses(rewriter.last_writer(link.step, large));
}

void expand_poolings(Rewriter& rewriter, Formulas& formulas, bool gradients) {
  constexpr int64_t most_taps = 9;  // each has loads of its own
  for (int step = 0; step < rewriter.size(); ++step) {
    for (const PoolingExpansion& expansion : pooling_expansions) {
      const Link link = expansion.is_gradient == gradients ? link_at(rewriter, step, expansion.op) : Link();
      const std::optional<PoolWindows> windows = link ? windows_inside(*link.call) : std::nullopt;
      if (!windows || (expansion.needs_tiling && !windows->tile_the_image)) continue;
      const int64_t taps = windows->size.height * windows->size.width;
      if (taps < 2 || taps > most_taps || !is_worth_expanding(rewriter, formulas, link, expansion.is_gradient))
        continue;
      rewriter.replace({step}, [&] { expansion.write(link, *windows); });
    }
  }
}

}  // namespace

void expand_pooling(Rewriter& rewriter, Formulas& formulas) { expand_poolings(rewriter, formulas, false); }
void expand_unpooling(Rewriter& rewriter, Formulas& formulas) { expand_poolings(rewriter, formulas, true); }

}  // namespace kiln::detail
