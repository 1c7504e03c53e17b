// Vector lanes run along the pixels of a planar x, and else across its channels.
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "normalization/group_norm.h"

namespace kiln::normalization {
namespace {

/// The channels that a channels-last loop takes at a time.
constexpr int64_t channel_band = 256;

GroupExtent cpu_group_extent(const Call& call) {
  GroupExtent extent(call);
  extent.cut(extent.is_planar ? 1024 : 128);
  return extent;
}

// The loops get dy only in the gradient.

template <class T, class... Upstream>
SliceSums<Compute<T>> sum_along_pixels(int64_t count, const T* x, const Upstream*... dy) {
  using C = Compute<T>;
  const C origin = convert<C>(x[0]);
  C plain = 0, weighted = 0;
#pragma omp simd reduction(+ : plain, weighted)
  for (int64_t i = 0; i < count; ++i) {
    const C gap = convert<C>(x[i]) - origin;
    C term = gap;
    ((term = convert<C>(dy[i])), ...);
    plain += term;
    weighted += term * gap;
  }
  return {origin, plain, weighted};
}

template <class T, class... Upstream>
void sum_across_channels(const GroupExtent& all, int64_t count, int64_t width, SliceSums<Compute<T>>* sums, const T* x,
                         const Upstream*... dy) {
  using C = Compute<T>;
  std::array<C, channel_band> origin, plain, weighted;
  for (int64_t i = 0; i < width; ++i) origin[i] = convert<C>(x[i]), plain[i] = weighted[i] = 0;
  for (int64_t at = 0, pitch = all.channels; at < count * pitch; at += pitch) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const C gap = convert<C>(x[at + i]) - origin[i];
      C term = gap;
      ((term = convert<C>(dy[at + i])), ...);
      plain[i] += term;
      weighted[i] += term * gap;
    }
  }
  for (int64_t i = 0; i < width; ++i) sums[i * all.slices] = {origin[i], plain[i], weighted[i]};
}

template <class T, class... Upstream>
void map_along_pixels(const GroupMap<Compute<T>> map, int64_t count, T* out, const T* x, const Upstream*... dy) {
  using C = Compute<T>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(map(convert<C>(x[i]), convert<C>(dy[i])...));
}

/// A slice of `width` neighbouring channels.
struct GroupTile {
  int64_t sample, channel, width, part, count, offset;
};

template <class T, class... Upstream>
void map_across_channels(const GroupCall<T>& all, const GroupTile& tile, T* out, const T* x, const Upstream*... dy) {
  using C = Compute<T>;
  const int64_t width = tile.width, pitch = all.channels, end = tile.count * pitch;
  std::array<C, channel_band> mean, slope, shift, scale;
  for (int64_t i = 0; i < width; ++i) {
    const GroupMap<C> map = all.map(tile.sample, tile.channel + i);
    mean[i] = map.mean, slope[i] = map.slope, shift[i] = map.shift, scale[i] = map.scale;
  }
  // GCC does not vectorise the loop if the map is a temporary of its own body.
  const auto value = [&](int64_t at, int64_t i) {
    return GroupMap<C>{mean[i], slope[i], shift[i], scale[i]}(convert<C>(x[at]), convert<C>(dy[at])...);
  };
  for (int64_t at = 0; at < end; at += pitch) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[at + i] = convert<T>(value(at + i, i));
  }
}

/// Calls `body(tile, x)` or `body(tile, x, dy)` for each tile, with pointers to its first elements.
template <class T, class Body>
void for_each_group_tile(const GroupCall<T>& all, const Body& body) {
  const int64_t planes = std::clamp<int64_t>(4 * all.slice / std::max<int64_t>(all.pixels, 1), 1, channel_band);
  const int64_t band = all.is_planar ? planes : channel_band, bands = ceil_div(all.channels, band);
  const int64_t work = std::min(band, all.channels) * std::min(all.slice, all.pixels);
  parallel_for(all.samples * bands * all.slices, grain_for(work), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / all.slices, part = task % all.slices, pixel = part * all.slice;
      const int64_t sample = line / bands, channel = line % bands * band;
      const int64_t offset = all.is_planar ? (sample * all.channels + channel) * all.pixels + pixel
                                           : (sample * all.pixels + pixel) * all.channels + channel;
      const GroupTile tile{sample, channel, std::min(band, all.channels - channel), part, all.pixels_in(part), offset};
      detail::with_vectors_for<T>([&](auto /*bytes*/) {
        all.dy == nullptr ? body(tile, all.x + offset) : body(tile, all.x + offset, all.dy + offset);
      });
    }
  });
}

template <class T>
void sum_groups(const GroupCall<T>& all) {
  for_each_group_tile(all, [&](const GroupTile& tile, const auto*... inputs) {
    auto* sums = all.of_slice + (tile.sample * all.channels + tile.channel) * all.slices + tile.part;
    if (!all.is_planar) return sum_across_channels(all, tile.count, tile.width, sums, inputs...);
    for (int64_t i = 0; i < tile.width; ++i)
      sums[i * all.slices] = sum_along_pixels(tile.count, (inputs + i * all.pixels)...);
  });
  parallel_for(all.tasks(), grain_for(16 * all.per_group * all.slices), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) all.record(task, all.add_up(task, 0, 1));
  });
}

template <class T>
void map_groups(const GroupCall<T>& all) {
  for_each_group_tile(all, [&](const GroupTile& tile, const auto*... inputs) {
    if (!all.is_planar) return map_across_channels(all, tile, all.out + tile.offset, inputs...);
    for (int64_t i = 0, at = 0; i < tile.width; ++i, at += all.pixels)
      map_along_pixels(all.map(tile.sample, tile.channel + i), tile.count, all.out + tile.offset + at,
                       (inputs + at)...);
  });
}

void run_groups_on_cpu(const Call& call, GroupOp op) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const GroupCall<T> all(call, op, cpu_group_extent(call));
    if (op != GroupOp::norm) sum_groups(all);
    if (op != GroupOp::statistics) map_groups(all);
  });
}

const bool has_cpu_group_kernels = add_group_kernels(DeviceType::cpu, cpu_group_extent, run_groups_on_cpu);

}  // namespace
}  // namespace kiln::normalization
