#include "kiln/detail/pooling.h"
#include "pool/geometry.h"

namespace kiln::detail {

bool has_empty_window(const Call& pooling) {
  const auto misses_image = [](const PoolAxis& axis) {
    for (int window = 0; window < axis.output; ++window) {
      if (axis.taps(window).begin >= axis.taps(window).end) return true;
    }
    return false;
  };
  return misses_image(pooling.attrs<PoolAttrs>().rows) || misses_image(pooling.attrs<PoolAttrs>().columns);
}

bool has_same_windows(const Call& a, const Call& b) {
  const auto &first = a.attrs<PoolAttrs>(), &second = b.attrs<PoolAttrs>();
  return first.rows == second.rows && first.columns == second.columns;
}

bool keeps_sums(const Call& pooling) {
  const auto& attrs = pooling.attrs<PoolAttrs>();
  if (pooling.op().name().starts_with("max")) return !has_empty_window(pooling);
  return attrs.averaging != Averaging::count_padding || (attrs.rows.padding == 0 && attrs.columns.padding == 0);
}

std::optional<PoolSettings> settings_of(const Call& pooling) {
  const auto& attrs = pooling.attrs<PoolAttrs>();
  if (attrs.averaging == Averaging::adaptive) return {};
  const auto both = [&](int PoolAxis::*member) { return Size2d(attrs.rows.*member, attrs.columns.*member); };
  return PoolSettings{both(&PoolAxis::size),     both(&PoolAxis::stride), both(&PoolAxis::padding),
                      both(&PoolAxis::dilation), attrs.ceil_mode,         attrs.averaging == Averaging::count_padding};
}

std::optional<PoolWindows> windows_inside(const Call& pooling) {
  PoolAttrs attrs = pooling.attrs<PoolAttrs>();
  for (PoolAxis* axis : {&attrs.rows, &attrs.columns}) {
    if (attrs.averaging == Averaging::adaptive) {
      if (axis->output == 0 || axis->input % axis->output != 0) return {};
      axis->size = axis->stride = axis->input / axis->output;
    }
    if (axis->padding > 0 || !axis->contains(axis->input_at(axis->output - 1, axis->size - 1))) return {};
  }
  const auto both = [&](int PoolAxis::*member) { return Size2d(attrs.rows.*member, attrs.columns.*member); };
  return PoolWindows{both(&PoolAxis::size), both(&PoolAxis::stride), both(&PoolAxis::dilation), attrs.is_tiling()};
}

}  // namespace kiln::detail
