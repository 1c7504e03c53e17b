// The work of cuDNN's engines. Most are a matrix product whose patches are never in memory, and their settings give its
// tiles. NVIDIA does not document the values: these were read from the names and the grids of the kernels of
// cuDNN 9.14.
#include <algorithm>
#include <cmath>

#include "conv2d/cudnn/plan.h"

namespace kiln::detail::conv {
namespace cudnn {
namespace {

// Engines still report these.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr Knob cutlass_splits = CUDNN_KNOB_TYPE_SPLIT_K, cutlass_depth = CUDNN_KNOB_TYPE_KBLOCK,
               loads_to_registers = CUDNN_KNOB_TYPE_LDGA, reads_textures = CUDNN_KNOB_TYPE_USE_TEX;
#pragma GCC diagnostic pop

struct NumberedTile {
  int64_t number, rows, columns;
};
constexpr NumberedTile numbered_tiles[] = {{0, 128, 128}, {1, 128, 64},   {2, 128, 32}, {3, 256, 128}, {4, 256, 64},
                                           {5, 64, 64},   {6, 128, 256},  {7, 64, 128}, {8, 64, 32},   {9, 64, 256},
                                           {11, 32, 16},  {12, 32, 32},   {14, 16, 64}, {15, 128, 16}, {16, 256, 32},
                                           {18, 64, 192}, {19, 128, 192}, {23, 32, 128}};

class EngineWork {
 public:
  EngineWork(const Layer& layer, const Suggestion& suggestion, size_t workspace)
      : layer_(layer), suggestion_(suggestion), knobs_(suggestion.knobs()), workspace_(times(workspace)) {
    const auto* const tile = std::ranges::find(numbered_tiles, knob(CUDNN_KNOB_TYPE_TILE_SIZE), &NumberedTile::number);
    if (has(CUDNN_KNOB_TYPE_TILE_CGA_M)) tiles_ = {128, 128};
    if (tile != std::end(numbered_tiles)) tiles_ = {tile->rows, tile->columns};
    tiles_.splits = std::max<int64_t>({1, knob(cutlass_splits), knob(CUDNN_KNOB_TYPE_SPLIT_K_SLC)});
  }

  /// An engine's family shows in the settings that it has.
  std::optional<Work> count() {
    const bool has_tiles = has(CUDNN_KNOB_TYPE_TILE_SIZE);
    if (suggestion_.has_note(CUDNN_NUMERICAL_NOTE_FFT) || suggestion_.has_note(CUDNN_NUMERICAL_NOTE_WINOGRAD))
      return {};
    if (has(loads_to_registers)) return {};
    if (suggestion_.is_compiled_at_run_time())
      return layer_.groups > 1 && layer_.in_per_group() == 1 ? std::optional(generated()) : std::nullopt;
    if (knobs_.empty()) return layer_.groups > 1 ? std::optional(direct()) : std::nullopt;
    if (has(CUDNN_KNOB_TYPE_TILE_CGA_M)) return hopper();
    if (has(cutlass_depth)) return in_turn(strided("cutlass"), int64_t{4} << knob(cutlass_depth));
    if (has(CUDNN_KNOB_TYPE_TILEK)) return ampere();
    if (!has_tiles && has(CUDNN_KNOB_TYPE_WORKSPACE)) return library_product();
    if (!has_tiles || suggestion_.has_note(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) return {};
    if (layer_.pass != ConvPass::forward && layer_.has_tensor_cores) return {};
    const bool is_old = has(reads_textures);
    if (is_old && layer_.is_input_grad() && layer_.strides() == 1) return {};  // it can take fifty times too long
    const std::string family = is_old ? "old" : "lanes";
    return in_turn(layer_.is_input_grad() ? strided(family + " dx") : family, 1);
  }

 private:
  bool has(Knob type) const { return knobs_.contains(type); }
  int64_t knob(Knob type) const { return has(type) ? knobs_.at(type) : -1; }
  std::string strided(const std::string& method) const {
    return layer_.is_input_grad() && layer_.strides() > 1 ? method + " strided" : method;
  }

  /// How an engine packs groups into its tiles is not known, so they have rates of their own.
  std::string grouped(const std::string& method) const { return layer_.groups > 1 ? method + " groups" : method; }

  bool needs_copies() const { return !layer_.is_channels_last || !layer_.has_whole_packs(); }

  /// The workspace holds copies in the engine's layout, or the parts of split sums, which it writes and reads.
  Work with_copies(const std::string& method) const {
    Work work = plain_work(layer_, "cudnn " + method);
    work.copied = workspace_;
    work.repacks = needs_copies() && workspace_ > work.bytes / 8 ? 1 : 0;
    return work;
  }

  /// Narrow groups share a tile.
  int64_t groups_in_tile(int64_t most) const {
    const int64_t widest = std::max(layer_.in_per_group(), layer_.out_per_group());
    int64_t count = 1;
    while (count < most && 2 * count * widest <= 64 && layer_.groups % (2 * count) == 0) count *= 2;
    return count;
  }

  /// For depthwise filters and other narrow groups, a thread takes each output or weight.
  Work without_tiles(const std::string& method) const {
    Work work = plain_work(layer_, method);
    work.products = layer_.shared_out(times(layer_.y_size(), layer_.patch_size()));
    work.stored = layer_.shared_out(times(layer_.is_input_grad() ? layer_.x_size() : layer_.y_size()));
    work.copied = layer_.is_channels_last ? 0 : work.bytes;
    work.chain = layer_.is_weight_grad() ? times(layer_.batch, layer_.out_pixels()) : 0;
    return work;
  }

  /// A strided input gradient tries every tap at every pixel.
  int64_t tries() const { return layer_.is_input_grad() ? layer_.strides() : 1; }

  Work direct() const {
    Work work = without_tiles("cudnn direct");
    work.products *= times(tries());
    work.loaded = layer_.is_channels_last ? work.products : 0;
    return work;
  }

  /// It keeps its inputs in registers only under a small, dense filter.
  Work generated() const {
    Work work = without_tiles(layer_.is_channels_last ? "cudnn depthwise pixels" : "cudnn depthwise planes");
    const bool reloads = layer_.dilation_height * layer_.dilation_width > 1 || layer_.filter_taps() > 49 || tries() > 1;
    work.loaded = times(reloads, work.products, tries());
    work.rounds = times(layer_.is_input_grad() && layer_.is_channels_last, work.products);
    work.products *= times(layer_.element);
    return work;
  }

  /// With launches of its own for each group.
  Work in_turn(const std::string& method, int64_t depth) {
    Work work = with_copies(method);
    tiles_.launches = layer_.groups;
    count_tiles(work, layer_, product_of(layer_, 1, layer_.is_weight_grad() ? std::min(depth, layer_.pack()) : depth),
                tiles_);
    if (layer_.groups > 1) work.copied = 2 * work.bytes;
    return work;
  }

  /// cuBLAS multiplies the tensors as they lie, or else their transforms, in 36 products.
  Work library_product() {
    const bool is_plain = layer_.filter_taps() == 1 && layer_.strides() == 1;
    const bool has_parts =
        knob(CUDNN_KNOB_TYPE_WORKSPACE) > 0 && workspace_ >= times(4, layer_.weights(), sizeof(float));
    tiles_.splits = !is_plain ? 16 : layer_.is_weight_grad() && has_parts ? 0 : 1;
    Work work = in_turn(is_plain ? "product" : "winograd", 1);
    if (is_plain && !layer_.has_whole_packs()) work.copied += work.bytes;
    return work;
  }

  Work ampere() {
    constexpr int64_t depths[] = {32, 64, 16};
    const bool gathers = knob(CUDNN_KNOB_TYPE_IDX_MODE) != 0 || layer_.is_weight_grad();
    const int64_t depth = gathers ? layer_.pack() : depths[std::clamp<int64_t>(knob(CUDNN_KNOB_TYPE_TILEK), 0, 2)];
    const int64_t together = groups_in_tile(16);
    if (layer_.is_weight_grad() && tiles_.rows >= tiles_.columns) std::swap(tiles_.rows, tiles_.columns);
    tiles_.batch = layer_.groups / together;
    Work work = with_copies(tries() > 1 ? "ampere strided" : grouped("ampere"));
    count_tiles(work, layer_, product_of(layer_, together, depth), tiles_);
    if (knob(CUDNN_KNOB_TYPE_REDUCTION_MODE) == 0) work.rounds = times(tiles_.splits);  // they add up in turn
    return work;
  }

  /// Whether the workspace has room for a tile's sums, beside any copies of the tensors.
  bool has_room_for_parts() const {
    const int64_t in = padded(layer_.in_per_group(), layer_.pack()),
                  out = padded(layer_.out_per_group(), layer_.pack());
    const int64_t of_group =
        layer_.batch * (layer_.in_pixels() * in + layer_.out_pixels() * out) + layer_.filter_taps() * in * out;
    return workspace_ >
           times(needs_copies(), layer_.groups, of_group, layer_.element) + times(tiles_.rows, tiles_.columns, 4);
  }

  /// A block stays on its multiprocessor, and takes tile after tile. The blocks of a cluster share their loads, and
  /// must lie in one part of the chip, so that large clusters leave a tenth of it idle. The tiles of the last wave may
  /// split their terms among the blocks that are left.
  Work hopper() const {
    const int64_t down = knob(CUDNN_KNOB_TYPE_TILE_CGA_M), across = knob(CUDNN_KNOB_TYPE_TILE_CGA_N);
    const int64_t cluster = std::max<int64_t>(down * across, 1), together = groups_in_tile(8);
    const int64_t usable = cluster <= 2 ? layer_.multiprocessors : layer_.multiprocessors * 10 / 11;
    const int64_t blocks = std::max<int64_t>(usable / cluster, 1) * cluster;
    const int64_t depth = layer_.element == 2 && knob(CUDNN_KNOB_TYPE_TILEK) == 1 ? 64 : 32;
    const ProductSizes product = product_of(layer_, together, depth);
    const int64_t tiles = padded(ceil_div(product.rows, tiles_.rows), std::max<int64_t>(down, 1)) *
                          padded(ceil_div(product.columns, tiles_.columns), std::max<int64_t>(across, 1)) *
                          (layer_.groups / together);
    const int64_t rest = tiles % blocks;
    const bool splits = knob(CUDNN_KNOB_TYPE_WORKSPACE) == 0 && has_room_for_parts() && rest > 0;
    const int64_t parts = splits ? blocks / rest : 1;
    const double waves = times(tiles / blocks) + (rest > 0 ? 1 / times(parts) : 0);
    const double lines = layer_.groups > 1 || cluster == 1
                             ? times(tiles_.rows + tiles_.columns)
                             : times(tiles_.rows) / times(across) + times(tiles_.columns) / times(down);

    const bool gathers = layer_.is_input_grad() && knob(CUDNN_KNOB_TYPE_IDX_MODE) > 0;
    const std::string kind = layer_.is_weight_grad() && layer_.element == 4 ? "hopper tf32" : "hopper";
    Work work = with_copies(gathers                        ? "hopper strided"
                            : splits && layer_.groups == 1 ? kind + " split"
                                                           : grouped(kind));
    const double area = times(tiles_.rows, tiles_.columns), length = times(product.terms, layer_.element);
    work.rounds = splits ? times(area, std::min<int64_t>(parts, 8)) : 0;
    work.products = waves * area * length;
    work.loaded = times(tiles) / times(blocks) * lines * length;
    work.stored = std::ceil(waves) * area;
    work.chain = times(waves, length, tiles_.rows + tiles_.columns);
    return work;
  }

  const Layer& layer_;
  const Suggestion& suggestion_;
  std::map<Knob, int64_t> knobs_;
  double workspace_;
  ProductTiles tiles_;
};

}  // namespace

std::optional<Work> work_of(const Layer& layer, const Suggestion& suggestion, size_t workspace_bytes) {
  return EngineWork(layer, suggestion, workspace_bytes).count();
}

bool is_winograd(const Layer& layer, const Suggestion& suggestion) {
  if (suggestion.has_note(CUDNN_NUMERICAL_NOTE_WINOGRAD)) return true;
  const std::optional<Work> work = work_of(layer, suggestion, 0);
  return layer.filter_taps() > 1 && work && work->method.starts_with("cudnn winograd");
}

}  // namespace cudnn

// All but its depthwise and 1 by 1 engines need channels-last tensors in whole packs.
double least_cudnn_microseconds(const Layer& layer) {
  constexpr double streamed = 3e4, copied = 1.1e4, multiplied = 6e6;  // bytes, by a multiprocessor in a microsecond
  const double bytes = layer.shared_out(plain_work(layer, "").bytes);
  const double terms = layer.shared_out(times(layer.y_size(), layer.patch_size(), layer.element));
  const bool takes_any = (layer.groups > 1 && layer.in_per_group() == 1) || layer.filter_taps() * layer.strides() == 1;
  const double least = (layer.is_weight_grad() ? 7 : 4) + bytes / streamed +
                       terms / multiplied * (layer.is_weight_grad() && layer.element == 4 ? 2 : 1);
  return takes_any || (layer.is_channels_last && layer.has_whole_packs()) ? least : least + 4 + bytes / copied;
}

}  // namespace kiln::detail::conv
