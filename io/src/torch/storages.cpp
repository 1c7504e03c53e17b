// A tensor is made from (storage, offset, sizes, strides, requires_grad, hooks), then its dtype if the storage has no
// type, then its flags if it has any. A storage is described as ("storage", class, key, device, count of elements);
// before PyTorch 1.6, a part of it may follow, as (key, offset, count).
#include "storages.h"

#include <array>

#include "kiln/detail/tensor_access.h"
#include "kiln/ops/arithmetic.h"
#include "src/file_errors.h"
#include "src/text.h"

namespace kiln::detail {
namespace {

using pickle::argument;

// An expanded view repeats elements, and overlapping views do too.
constexpr double freely_viewed_bytes = 32 << 20, max_view_growth = 16;

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

const StoredType& torch_type(const pickle::Value& global) {
  const std::string_view name = last_part(global.text) == "UntypedStorage" ? "uint8" : last_part(global.text);
  const ElementType* found =
      find_element_type([&](const ElementType& type) { return type.torch_storage == name || type.in_python == name; });
  if (name.empty() || found == nullptr) fail("kiln has no dtype that holds ", excerpt(global.text));
  return found->stored;
}

// A storage of a type that kiln lacks may still have to be passed over.
uint64_t element_bytes(const pickle::Value& storage) {
  constexpr std::array<std::pair<std::string_view, uint64_t>, 7> unread{{{"ComplexFloatStorage", 8},
                                                                         {"ComplexDoubleStorage", 16},
                                                                         {"QInt32Storage", 4},
                                                                         {"QInt8Storage", 1},
                                                                         {"QUInt8Storage", 1},
                                                                         {"QUInt4x2Storage", 1},
                                                                         {"QUInt2x4Storage", 1}}};
  for (const auto& [name, bytes] : unread) {
    if (name == last_part(argument(storage, 1).text)) return bytes;
  }
  return torch_type(argument(storage, 1)).size;
}

int64_t count_in(const pickle::Value& value) {
  require(value.kind == pickle::Kind::integer && value.integer >= 0 && value.integer <= int64_t{1} << 59,
          "a size, stride or offset is not a whole number from 0 to 2^59");
  return value.integer;
}

std::vector<int64_t> counts_in(const pickle::Value& value) {
  const pickle::Value& tuple = pickle::maker_of(value) == "torch.Size" ? argument(value, 0) : value;
  require(tuple.kind == pickle::Kind::tuple, "its sizes or strides are no tuple");
  require(tuple.items.size() <= max_rank, "it has ", tuple.items.size(), " dimensions, and a tensor at most ",
          max_rank);
  std::vector<int64_t> counts;
  counts.reserve(tuple.items.size());
  for (const pickle::Value* item : tuple.items) counts.push_back(count_in(*item));
  return counts;
}

// PyTorch negates some views by this flag alone.
bool has_neg_flag(const pickle::Value& flags) {
  constexpr size_t most_items = 8;
  for (size_t i = 0; i + 1 < std::min(flags.items.size(), most_items); i += 2) {
    if (flags.items[i]->text == "neg") return flags.items[i + 1]->integer != 0;
  }
  return false;
}

class BytesInMemory final : public ByteSource {
 public:
  explicit BytesInMemory(std::string_view bytes) : rest_(bytes) {}
  void read(void* to, size_t bytes, const char* /*what*/) override {
    rest_.remove_prefix(rest_.copy(static_cast<char*>(to), bytes));
  }

 private:
  uint64_t remaining(uint64_t /*expected*/) override { return rest_.size(); }

  std::string_view rest_;
};

}  // namespace

TorchStorages::TorchStorages(const pickle::Reader& reader, const pickle::Value& root, const io::LoadOptions& options) {
  for (const auto& entry : tensor_entries(reader, root, options))
    with_prefix([&] { add(entry.first, *entry.second); }, "tensor ", excerpt(entry.first), ": ");
  const double most = freely_viewed_bytes + max_view_growth * stored_bytes_;
  require(viewed_bytes_ <= most, "its expanded or overlapping views would make tensors of ", viewed_bytes_,
          " bytes from ", stored_bytes_, ", and the limit is 32 MiB more than ", max_view_growth,
          " times that; call contiguous() on them before saving");
}

void TorchStorages::add(const std::string& name, const pickle::Value& tensor) {
  const pickle::Value call{.kind = pickle::Kind::call, .arguments = tensor_arguments(tensor)};
  const pickle::Value& storage = argument(call, 0);
  require(storage.kind == pickle::Kind::persistent, "it has no storage");
  const bool has_dtype = argument(call, 6).kind == pickle::Kind::global;
  View view{&torch_type(has_dtype ? argument(call, 6) : argument(storage, 1)), count_in(argument(call, 1)),
            counts_in(argument(call, 2)), counts_in(argument(call, 3)),
            has_neg_flag(argument(call, has_dtype ? 7 : 6))};
  if (const pickle::Value& part = argument(storage, 5); part.items.size() == 3) view.offset += count_in(*part.items[1]);
  require(view.sizes.size() == view.strides.size(), "it has ", view.sizes.size(), " sizes but ", view.strides.size(),
          " strides");
  require(!view.is_negated || view.type->dtype != DType::boolean, "it is bool, but marked as negated");

  const uint64_t bytes = storage_bytes(storage);
  const int64_t count = StoredArray(*view.type, {view.sizes.begin(), view.sizes.end()}).shape().numel();
  const auto stored = static_cast<int64_t>(bytes / view.type->size);
  bool is_inside = view.offset < stored;
  int64_t last = view.offset;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] <= 1) view.strides[dim] = 0;
    if (view.strides[dim] == 0) continue;
    is_inside = is_inside && view.sizes[dim] - 1 <= (stored - 1 - last) / view.strides[dim];
    if (is_inside) last += (view.sizes[dim] - 1) * view.strides[dim];
  }
  require(is_inside || count == 0, "it reaches past the ", stored, " elements of its storage");

  const auto [found, is_new] = storages_.try_emplace(storage_key(storage), Storage{bytes});
  require(found->second.bytes == bytes, "another tensor gives its storage another size");
  const auto loaded_size = static_cast<double>(size_of(view.type->dtype));
  if (is_new) stored_bytes_ += static_cast<double>(stored) * loaded_size;
  std::vector<std::string>& names = found->second.names[view];
  if (names.empty()) viewed_bytes_ += static_cast<double>(count) * loaded_size;
  names.push_back(name);
}

const std::string& TorchStorages::storage_key(const pickle::Value& storage) {
  constexpr size_t longest_key = 100;
  const pickle::Value& key = argument(storage, 2);
  require(key.kind == pickle::Kind::text && key.text.size() <= longest_key, "a storage has no proper key");
  return key.text;
}

uint64_t TorchStorages::storage_bytes(const pickle::Value& storage) {
  return static_cast<uint64_t>(count_in(argument(storage, 4))) * element_bytes(storage);
}

std::map<std::string, uint64_t> TorchStorages::sizes() const {
  std::map<std::string, uint64_t> sizes;
  for (const auto& [key, storage] : storages_) sizes[key] = storage.bytes;
  return sizes;
}

// A storage is read straight into a tensor, which a view of all of it keeps. Any other view is copied out.
void TorchStorages::read(const std::string& key, ByteSource& source, std::endian byte_order, StateDict& tensors) const {
  const Storage& storage = storages_.at(key);
  const StoredType* type = storage.names.begin()->first.type;
  const bool has_one_type = storage.names.rbegin()->first.type == type && storage.bytes % type->size == 0;
  std::string bytes(has_one_type ? 0 : storage.bytes, '\0');
  if (!has_one_type) source.read(bytes.data(), bytes.size(), "the data");

  Tensor elements;
  bool is_kept = false;
  for (const auto& [view, names] : storage.names) {
    if (!elements.defined() || view.type != type) {
      type = view.type;
      BytesInMemory copy(bytes);
      elements = StoredArray(*type, {storage.bytes / type->size}, byte_order).read(has_one_type ? source : copy);
    }
    const Layout layout{view.sizes, view.strides, view.offset, type->dtype, Device::cpu()};
    Tensor tensor = empty({0}, elements.options());
    if (layout.shape.numel() > 0) tensor = make_tensor(layout, impl_of(elements).storage);
    const bool is_whole = tensor.numel() == elements.numel() && tensor.is_contiguous() && !std::exchange(is_kept, true);
    tensor = (is_whole ? elements : tensor.clone()).view(layout.shape);
    if (view.is_negated) tensor = neg(tensor);
    for (const std::string& name : names) tensors[name] = tensor.detach();
  }
}

}  // namespace kiln::detail
