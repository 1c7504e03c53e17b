#pragma once

#include <string_view>

#include "input_file.h"
#include "kiln/io.h"

namespace kiln::detail {

/// One file format. To add one, define it in a file of its own, declare it below and list it in io.cpp.
struct Format {
  /// How many of a file's first bytes `recognises` sees, if there are so many.
  static constexpr size_t head_bytes = 256;
  /// The name of an array in a format that has no names.
  static constexpr const char* unnamed = "data";

  std::string_view name;
  bool (*recognises)(std::string_view head);
  StateDict (*read)(InputFile& file);
  /// Null for a format that has none.
  io::Metadata (*read_metadata)(InputFile& file) = nullptr;
  /// Null unless the content as one array differs from the only array of `read`.
  Tensor (*read_one)(InputFile& file) = nullptr;
};

extern const Format idx_format;
extern const Format npy_format;
extern const Format npz_format;
extern const Format safetensors_format;
extern const Format table_format;

/// The format of a file's content; an error that says what it seems to be if it has none.
const Format& format_of(InputFile& file);

}  // namespace kiln::detail
