// `index` and `index_put_` take a key apart into a view, and the index tensors that pick elements of it.
#include <algorithm>
#include <utility>

#include "keys/keyed_elements.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using Key = std::vector<indexing::TensorIndex>;

template <class... Parts>
void require_of_key(bool condition, const Parts&... parts) {
  if (!condition) throw IndexingError(detail::concat(parts...));
}

Tensor select_entry(const Tensor& x, int dim, int64_t entry) {
  const int64_t size = x.size(dim);
  require_of_key(entry >= -size && entry < size, "index ", entry, " is out of range for a dimension of size ", size);
  return x.select(dim, entry);
}

Tensor select_slice(const Tensor& x, int dim, const indexing::Slice& slice) {
  require_of_key(slice.step > 0, "a slice's step must be positive, not ", slice.step, "; flip reverses");
  if (detail::is_exporting()) return x.slice(dim, slice.start, slice.stop, slice.step);
  const int64_t size = x.size(dim);
  const bool is_whole = (slice.start == 0 || slice.start <= -size) && slice.stop >= size && slice.step == 1;
  return is_whole ? x : x.slice(dim, slice.start, slice.stop, std::min(slice.step, size + 1));
}

/// Null unless this part of a key is a mask.
const Tensor* mask_in(const indexing::TensorIndex& part) {
  const Tensor* tensor = std::get_if<Tensor>(&part);
  return tensor != nullptr && tensor->dtype() == DType::boolean ? tensor : nullptr;
}

/// Counts negative indices from the end, and leaves those out of range as they are, for the error to name.
Tensor without_negatives(const Tensor& entries, int64_t size) {
  return where(entries < -size, entries, where(entries < 0, entries + size, entries));
}

/// Runs `body`, whose error at an index out of range becomes an IndexingError.
template <class Body>
auto with_indexing_errors(const Body& body) {
  try {
    return body();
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

/// Indexed dimensions that lie side by side, with indices that are vectors of one length.
struct JoinedKey {
  Tensor view;
  int first_dim;
  TensorList indices = {};
  Shape shape = {};  ///< Of the elements that they pick.
};

/// As in NumPy, indexed dimensions that lay apart go to the front.
JoinedKey joined(const KeyedView& keyed) {
  const auto& [x, dims, indices] = keyed;
  Shape common;
  try {
    for (const Tensor& each : indices) common = broadcast_shapes(common, each.shape());
  } catch (const Error& error) {
    throw IndexingError(detail::concat("the index tensors do not broadcast together: ", error.what()));
  }
  JoinedKey key{x, static_cast<int>(dims[0])};
  if (dims[-1] - dims[0] >= dims.rank()) {
    Shape order = dims;
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (std::ranges::find(dims, dim) == dims.end()) order.push_back(dim);
    }
    key = {x.permute(order), 0};
  }
  for (const Tensor& each : indices)
    key.indices.push_back(each.rank() == 1 && each.shape() == common ? each : each.expand(common).flatten());
  key.shape = key.view.shape().slice(0, key.first_dim);
  for (const int64_t size : common) key.shape.push_back(size);
  for (const int64_t size : key.view.shape().slice(key.first_dim + dims.rank(), x.rank())) key.shape.push_back(size);
  return key;
}

/// One index into a contiguous tensor is the commonest key, and `index_select` has the fastest kernels for it.
Tensor read_picked(const KeyedView& keyed) {
  const JoinedKey key = joined(keyed);
  const Tensor picked = with_indexing_errors([&] {
    if (key.indices.size() > 1 || !(key.view.is_contiguous() || detail::is_exporting()))
      return detail::read_keyed(key.view, key.first_dim, key.indices);
    return index_select(key.view, key.first_dim, without_negatives(key.indices[0], key.view.size(key.first_dim)));
  });
  return picked.shape() == key.shape ? picked : picked.view(key.shape);
}

/// Broadcasts a value that may also have more leading dimensions of size 1.
Tensor fitted_to(const Shape& shape, Tensor value) {
  while (value.rank() > shape.rank() && value.size(0) == 1) value = value.squeeze(0);
  return value.shape() == shape ? value : value.expand(shape);
}

void write_picked(const KeyedView& keyed, const Tensor& value) {
  const JoinedKey key = joined(keyed);
  const Shape& whole = key.view.shape();
  const Shape rows{whole.slice(0, key.first_dim).numel(), key.indices[0].numel(),
                   whole.slice(key.first_dim + keyed.dims.rank(), whole.rank()).numel()};
  const Tensor values = value.rank() == 0 ? value.expand(rows) : fitted_to(key.shape, value).reshape(rows);
  with_indexing_errors([&] { detail::write_keyed(key.view, key.first_dim, key.indices, values); });
}

/// Whether the key has a mask, or an index tensor with dimensions.
bool has_arrays(const Key& key) {
  return std::ranges::any_of(key, [](const indexing::TensorIndex& part) {
    const Tensor* tensor = std::get_if<Tensor>(&part);
    return tensor != nullptr && (tensor->rank() > 0 || tensor->dtype() == DType::boolean);
  });
}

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
      for (const Tensor& places : unbind(nonzero(covered.empty() ? mask->unsqueeze(0) : *mask).to(x.device()), 1))
        leave_for_later(places);
    } else {
      const auto& given = std::get<Tensor>(part);
      require_of_key(given.dtype() == DType::i64 || given.dtype() == DType::i32,
                     "an index tensor must be i64, i32 or bool, not ", given.dtype());
      const Tensor entries = given.to(DType::i64).to(x.device());
      // One of rank 0 counts as an integer. Only beside arrays does that differ from counting as an array.
      if (given.rank() > 0 || !has_arrays(key)) {
        leave_for_later(entries);
      } else if (is_writing) {
        view = select_entry(view, dim, given.item<int64_t>());
      } else {
        view = read_picked({view, {dim}, {entries}});
      }
    }
  }
  return keyed;
}

}  // namespace

Tensor index(const Tensor& x, const Key& key) {
  const KeyedView keyed = apply_views(x, key, false);
  if (keyed.indices.empty()) return keyed.view.is_same(x) ? x.view(x.shape()) : keyed.view;
  return read_picked(keyed);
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
    write_picked(keyed, source);
  }
}

}  // namespace kiln
