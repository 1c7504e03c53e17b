// `index` and `index_put_`, composed of views and `index_select`, so that gradients flow through the first.
#include <algorithm>
#include <utility>

#include "kiln/kernel.h"

namespace kiln {
namespace {

using Key = std::vector<indexing::TensorIndex>;

template <class... Parts>
void require_of_key(bool condition, const Parts&... parts) {
  if (!condition) throw IndexingError(detail::concat(parts...));
}

void require_entry(int64_t entry, int64_t least, int64_t size) {
  require_of_key(entry >= least && entry < size, "index ", entry, " is out of range for a dimension of size ", size);
}

Tensor select_entry(const Tensor& x, int dim, int64_t entry) {
  require_entry(entry, -x.size(dim), x.size(dim));
  return x.select(dim, entry);
}

Tensor select_slice(const Tensor& x, int dim, const indexing::Slice& slice) {
  require_of_key(slice.step > 0, "a slice's step must be positive, not ", slice.step, "; flip reverses");
  const int64_t size = x.size(dim);
  const bool is_whole = (slice.start == 0 || slice.start <= -size) && slice.stop >= size && slice.step == 1;
  return is_whole ? x : x.slice(dim, slice.start, slice.stop, std::min(slice.step, size + 1));
}

/// Null unless this part of a key is a mask.
const Tensor* mask_in(const indexing::TensorIndex& part) {
  const Tensor* tensor = std::get_if<Tensor>(&part);
  return tensor != nullptr && tensor->dtype() == DType::boolean ? tensor : nullptr;
}

/// For each dimension of a mask, the places along it of the elements that are true.
TensorList places_in_mask(const Tensor& mask, Device device) {
  const std::vector<uint8_t> flags = mask.to_vector<uint8_t>();
  std::vector<int64_t> rest;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != 0) rest.push_back(static_cast<int64_t>(i));
  }
  const Shape count{static_cast<int64_t>(rest.size())};
  TensorList places(mask.rank());
  std::vector<int64_t> along(rest.size());
  for (int dim = mask.rank() - 1; dim > 0; --dim) {
    const int64_t size = mask.size(dim);
    for (size_t i = 0; i < rest.size(); ++i) along[i] = std::exchange(rest[i], rest[i] / size) % size;
    places[dim] = tensor(along, count, {.device = device});
  }
  places[0] = tensor(rest, count, {.device = device});
  return places;
}

/// Counts negative indices from the end, and leaves those out of range as they are, for the error to name.
Tensor without_negatives(const Tensor& entries, int64_t size) {
  return where(entries < -size, entries, where(entries < 0, entries + size, entries));
}

/// `shape`, with the sizes of `part` in place of dimension `dim`.
Shape with_dim_as(Shape shape, int dim, const Shape& part) {
  shape.erase(dim);
  for (const int64_t size : part) shape.insert(dim++, size);
  return shape;
}

/// `index_select`, for indices of any shape.
Tensor take_entries(const Tensor& x, int dim, const Tensor& entries) {
  try {
    if (entries.rank() == 1) return index_select(x, dim, entries);
    return index_select(x, dim, entries.flatten()).reshape(with_dim_as(x.shape(), dim, entries.shape()));
  } catch (const Error& error) {
    require_of_key(std::string_view(error.what()).find(" is outside ") == std::string_view::npos, error.what());
    throw;
  }
}

/// A tensor after the parts of a key that give views, and the index tensors that are left, with their dimensions.
struct KeyedView {
  Tensor view;
  Shape dims = {};
  TensorList indices = {};
};

/// The number of dimensions that `Ellipsis` stands for.
int spare_dims(const Tensor& x, const Key& key) {
  int used = 0;
  bool has_ellipsis = false;
  for (const indexing::TensorIndex& part : key) {
    if (const auto* gap = std::get_if<indexing::Gap>(&part)) {
      if (*gap == indexing::Ellipsis) require_of_key(!std::exchange(has_ellipsis, true), "a key may have only one ...");
    } else {
      const Tensor* mask = mask_in(part);
      used += mask != nullptr ? mask->rank() : 1;
    }
  }
  require_of_key(used <= x.rank(), "too many indices for a tensor of shape ", x.shape(), ": ", used);
  return x.rank() - used;
}

KeyedView apply_views(const Tensor& x, const Key& key, bool is_writing) {
  const int spare = spare_dims(x, key);
  KeyedView keyed{x};
  Tensor& view = keyed.view;
  int dim = 0;
  const auto leave_for_later = [&](const Tensor& entries) {
    keyed.dims.push_back(dim++);
    keyed.indices.push_back(entries);
  };
  for (const indexing::TensorIndex& part : key) {
    if (const auto* entry = std::get_if<int64_t>(&part)) {
      view = select_entry(view, dim, *entry);
    } else if (const auto* slice = std::get_if<indexing::Slice>(&part)) {
      view = select_slice(view, dim++, *slice);
    } else if (const auto* gap = std::get_if<indexing::Gap>(&part)) {
      if (*gap == indexing::None) view = view.unsqueeze(dim);
      dim += *gap == indexing::None ? 1 : spare;
    } else if (const Tensor* mask = mask_in(part)) {
      const Shape covered = view.shape().slice(dim, dim + mask->rank());
      require_of_key(mask->shape() == covered, "the mask is ", mask->shape(), " but the dimensions that it covers are ",
                     covered);
      if (covered.empty()) view = view.unsqueeze(dim);
      for (const Tensor& places : places_in_mask(covered.empty() ? mask->unsqueeze(0) : *mask, x.device()))
        leave_for_later(places);
    } else {
      const auto& given = std::get<Tensor>(part);
      require_of_key(given.dtype() == DType::i64 || given.dtype() == DType::i32,
                     "an index tensor must be i64, i32 or bool, not ", given.dtype());
      if (given.rank() == 0 && is_writing) {
        view = select_entry(view, dim, given.item<int64_t>());
        continue;
      }
      const Tensor entries = without_negatives(given.to(DType::i64).to(x.device()), view.size(dim));
      if (entries.rank() == 0) {  // it counts as an integer, but reading does not need its value on the host
        view = take_entries(view, dim, entries);
      } else {
        leave_for_later(entries);
      }
    }
  }
  return keyed;
}

/// One index tensor in place of several.
struct MergedKey {
  Tensor view;     ///< With the indexed dimensions side by side. As in NumPy, those that lay apart go to the front.
  Tensor flat;     ///< That, with those flattened into one.
  int dim;         ///< Where that one is.
  Tensor entries;  ///< The indices along it.
};

MergedKey merge_indices(const KeyedView& keyed) {
  const auto& [x, dims, indices] = keyed;
  const int count = dims.rank(), first = static_cast<int>(dims[0]);
  if (count == 1) return {x, x, first, indices[0]};
  try {
    Shape common;
    for (const Tensor& each : indices) common = broadcast_shapes(common, each.shape());
  } catch (const Error& error) {
    throw IndexingError(detail::concat("the index tensors do not broadcast together: ", error.what()));
  }

  // Each index looks its offset up, since arithmetic would carry one that is out of range into the next dimension.
  Tensor entries;
  for (int i = 0; i < count; ++i) {
    int64_t step = 1;
    for (const int64_t later : dims.slice(i + 1, count)) step *= x.size(later);
    const Tensor offsets = take_entries(arange(x.size(dims[i]), {.device = x.device()}) * step, 0, indices[i]);
    entries = i == 0 ? offsets : entries + offsets;
  }
  if (dims[-1] - first < count) return {x, x.flatten(first, dims[-1]), first, entries};
  Shape order = dims;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) order.push_back(dim);
  }
  const Tensor moved = x.permute(order);
  return {moved, moved.flatten(0, count - 1), 0, entries};
}

/// Broadcasts a value that may also have more leading dimensions of size 1.
Tensor fitted_to(const Shape& shape, Tensor value) {
  while (value.rank() > shape.rank() && value.size(0) == 1) value = value.squeeze(0);
  return value.expand(shape);
}

/// No op scatters, so each place gathers the value that is written to it last, if there is one.
void put_entries(const MergedKey& merged, const Tensor& value) {
  const auto& [view, flat, dim, entries] = merged;
  const int64_t size = flat.size(dim);
  const Tensor source = fitted_to(with_dim_as(flat.shape(), dim, entries.shape()), value)
                            .reshape(with_dim_as(flat.shape(), dim, {entries.numel()}));
  std::vector<int64_t> last(static_cast<size_t>(size), -1);
  int64_t position = 0;
  for (const int64_t entry : entries.to_vector<int64_t>()) {
    require_entry(entry, 0, size);
    last[entry] = position++;
  }
  if (position == 0) return;
  const Tensor writers = tensor(last, {size}, {.device = flat.device()});
  const Tensor is_written = (writers >= 0).view(with_dim_as(Shape::filled(flat.rank() - dim, 1), 0, {size}));
  view.copy_(where(is_written, index_select(source, dim, clamp(writers, 0)), flat).reshape(view.shape()));
}

}  // namespace

Tensor index(const Tensor& x, const Key& key) {
  const KeyedView keyed = apply_views(x, key, false);
  if (keyed.indices.empty()) return keyed.view.is_same(x) ? x.view(x.shape()) : keyed.view;
  const MergedKey merged = merge_indices(keyed);
  return take_entries(merged.flat, merged.dim, merged.entries);
}

void index_put_(const Tensor& x, const Key& key, const Operand& value) {
  const Tensor* mask = key.size() == 1 ? mask_in(key[0]) : nullptr;
  if (mask != nullptr && !value.is_tensor() && mask->shape() == x.shape()) {
    x.copy_(masked_fill(x, mask->to(x.device()), value.number()));  // needs no read on the host
    return;
  }
  const KeyedView keyed = apply_views(x, key, true);
  if (keyed.indices.empty() && !value.is_tensor()) {
    keyed.view.fill_(value.number());
    return;
  }
  const Tensor source =
      value.is_tensor() ? value.tensor().to(x.device()).to(x.dtype()) : full({}, value.number(), x.options());
  if (keyed.indices.empty()) {
    keyed.view.copy_(fitted_to(keyed.view.shape(), source));
  } else {
    put_entries(merge_indices(keyed), source);
  }
}

}  // namespace kiln
