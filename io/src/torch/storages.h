#pragma once

#include <bit>
#include <map>
#include <string>
#include <vector>

#include "entries.h"
#include "src/stored_array.h"

namespace kiln::detail {

/// The tensors of a file of torch.save. Each is a view of a storage: a run of elements that lies outside the pickle.
class TorchStorages {
 public:
  /// Checks each chosen tensor against its storage, and all together against the limit on expanded views.
  TorchStorages(const pickle::Reader& reader, const pickle::Value& root, const io::LoadOptions& options);

  /// The size in bytes of each storage that those tensors need, by its key.
  std::map<std::string, uint64_t> sizes() const;
  /// Reads one of them from where the source stands, and adds its tensors.
  void read(const std::string& key, ByteSource& source, std::endian byte_order, StateDict& tensors) const;

  /// The key and the size of the storage that a persistent value describes.
  static const std::string& storage_key(const pickle::Value& storage);
  static uint64_t storage_bytes(const pickle::Value& storage);

 private:
  struct View {
    const StoredType* type;
    int64_t offset;
    std::vector<int64_t> sizes, strides;
    bool is_negated;

    auto operator<=>(const View&) const = default;
  };
  struct Storage {
    uint64_t bytes;
    std::map<View, std::vector<std::string>> names = {};
  };

  void add(const std::string& name, const pickle::Value& tensor);

  std::map<std::string, Storage> storages_;
  double stored_bytes_ = 0, viewed_bytes_ = 0;  // real numbers, which do not overflow
};

}  // namespace kiln::detail
