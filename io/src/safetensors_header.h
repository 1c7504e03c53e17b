#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kiln/io.h"

namespace kiln::detail {

/// What the JSON at the start of a safetensors file says.
struct SafetensorsHeader {
  static constexpr uint64_t max_bytes = 100'000'000;  // the reference implementation's limit
  static constexpr size_t max_depth = 16;
  static constexpr size_t max_values = 4'000'000;
  static constexpr const char* metadata_key = "__metadata__";

  struct Entry {
    std::string dtype;
    std::vector<uint64_t> shape, data_offsets;
  };

  /// An error unless each name comes once, each tensor has its three fields, and the metadata is all text.
  static SafetensorsHeader parse(const std::string& text);
  /// All its text must be UTF-8.
  std::string to_json() const;

  std::map<std::string, Entry> tensors;
  io::Metadata metadata;
};

}  // namespace kiln::detail
