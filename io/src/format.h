#pragma once

#include <set>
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
  /// A format with names reads only those that `pick` gives. It may leave out those that lack the prefix, which
  /// is empty or ends in a dot, and which the option `names` already has in front.
  StateDict (*read)(InputFile& file, const io::LoadOptions& options);
  /// Null for a format that has none.
  io::Metadata (*read_metadata)(InputFile& file) = nullptr;
  /// Null unless the content as one array differs from the only array of `read`.
  Tensor (*read_one)(InputFile& file, const io::TableOptions& options) = nullptr;
  /// Null unless the head cannot settle it. It leaves the file at its start.
  bool (*confirms)(InputFile& file) = nullptr;
};

extern const Format idx_format;
extern const Format npy_format;
extern const Format npz_format;
extern const Format old_torch_format;
extern const Format safetensors_format;
extern const Format shards_format;
extern const Format table_format;
extern const Format torch_format;

/// Each checks the names and metadata, then replaces the file at `path` in one step.
void write_npy(const std::string& path, const Tensor& tensor);
void write_npz(const std::string& path, const StateDict& tensors);
void write_safetensors(const std::string& path, const StateDict& tensors, const io::Metadata& metadata);

/// The format of a file's content; an error that says what it seems to be if it has none.
const Format& format_of(InputFile& file, const io::TableOptions& options = {});

/// A kind of file that is often passed by mistake, and the bytes that show it.
struct Stranger {
  std::string_view bytes, meaning;
  bool is_text = false;  ///< And so would pass for a table.
  size_t offset = 0;
};
/// Null if a file that starts so is none of those.
const Stranger* stranger_of(std::string_view head);

/// Fails if the path ends as the files of a well-known format do, unless that is one of `own`. A name that promises
/// nothing, such as "model", "model.bin" or "run.ckpt", passes.
void refuse_other_extensions(const std::string& path, std::initializer_list<std::string_view> own);

/// Those of a file's names that are wanted, or all if `wanted` is empty. An error if the file lacks one.
std::set<std::string> pick(const std::vector<std::string>& names, const std::vector<std::string>& wanted);

/// An error, which lists the prefixes that there are, unless `prefix` is empty or starts one of the names.
void require_under_prefix(const std::vector<std::string>& names, const std::string& prefix);

/// What `io::load` gives for a file in this format.
StateDict read_arrays(const Format& format, InputFile& file, const io::LoadOptions& options);

}  // namespace kiln::detail
