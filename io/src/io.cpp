#include "kiln/io.h"

#include <algorithm>
#include <array>

#include "file_errors.h"
#include "format.h"
#include "numpy/npy.h"
#include "numpy/npz.h"
#include "safetensors.h"
#include "text.h"

namespace kiln::detail {
namespace {

// The first that recognises a file reads it, so the strictest comes first.
constexpr std::array formats{&safetensors_format, &idx_format, &npy_format, &npz_format, &table_format};

struct Signature {
  std::string_view start, meaning;
  bool is_text = false;  // and so would pass for a table
};

// Files that are often passed by mistake.
constexpr std::array<Signature, 16> strangers{{
    {"\x80", "a Python pickle"},
    {"\x89HDF", "an HDF5 file"},
    {"PAR1", "a Parquet file"},
    {"\xD0\xCF\x11\xE0", "an Excel workbook, which can be saved as CSV"},
    {"\x1f\x8b", "gzipped twice"},
    {"BZh", "packed with bzip2"},
    {"\xFD\x37zXZ", "packed with xz"},
    {"\x28\xB5\x2F\xFD", "packed with zstd"},
    {{"\xFF\xFE\0\0", 4}, "text in UTF-32, which can be saved as UTF-8", true},
    {{"\0\0\xFE\xFF", 4}, "text in UTF-32, which can be saved as UTF-8", true},
    {"version https://git-lfs", "a Git LFS pointer, whose content was not fetched", true},
    {"<!", "a web page, as a failed download leaves", true},
    {"<html", "a web page, as a failed download leaves", true},
    {"<?xml", "XML", true},
    {"{", "JSON", true},
    {"[{", "JSON", true},
}};

constexpr std::array other_extensions{".csv", ".gguf",   ".gz",  ".h5", ".hdf5", ".idx", ".json", ".mat",     ".onnx",
                                      ".pb",  ".pickle", ".pkl", ".pt", ".pth",  ".tsv", ".txt",  ".parquet", ".zip"};

Tensor only_array(const StateDict& tensors) {
  require(!tensors.empty(), "the file holds no array");
  require(tensors.size() == 1, "the file holds ", tensors.size(), " arrays, from ", excerpt(tensors.begin()->first),
          " to ", excerpt(tensors.rbegin()->first), "; io::load gives them by name");
  return tensors.begin()->second;
}

StateDict read_all(const Format& format, InputFile& file) {
  StateDict tensors = format.read(file);
  file.expect_end();
  return tensors;
}

void write_all(const std::string& path, const StateDict& tensors, const io::Metadata& metadata) {
  const std::string name = lower_case(path);
  for (const char* extension : other_extensions) {
    require(!name.ends_with(extension), "the extension ", extension,
            " promises another format; name the file .safetensors, .npz or .npy");
  }
  for (const auto& [key, tensor] : tensors) require(tensor.defined(), "tensor \"", key, "\" is undefined");
  if (!name.ends_with(".npy") && !name.ends_with(".npz")) return write_safetensors(path, tensors, metadata);
  require(metadata.empty(), "NumPy's formats have no place for metadata; name the file .safetensors");
  if (name.ends_with(".npz")) return write_npz(path, tensors);
  require(tensors.size() == 1, "a .npy file holds one array, not ", tensors.size(), "; name the file .npz");
  write_npy(path, tensors.begin()->second);
}

}  // namespace

const Format& format_of(InputFile& file) {
  const std::string head = file.head(Format::head_bytes);
  require(!head.empty(), "the file is empty");
  const auto* stranger = std::ranges::find_if(strangers, [&](const Signature& s) { return head.starts_with(s.start); });
  const bool is_other_text = stranger != strangers.end() && stranger->is_text;
  std::string known;
  for (const Format* format : formats) {
    if (format->recognises(head) && (format != &table_format || !is_other_text)) return *format;
    known.append(known.empty() ? "" : ", ").append(format->name);
  }
  fail("the content is in no format that kiln reads (", known, ")",
       stranger == strangers.end() ? "" : concat("; it seems to be ", stranger->meaning));
}

}  // namespace kiln::detail

namespace kiln::io {

using detail::Format;
using detail::InputFile;
using detail::on_file;

Tensor load_tensor(const std::string& path) {
  return on_file("io::load_tensor", path, [&] {
    InputFile file(path);
    const Format& format = format_of(file);
    return format.read_one != nullptr ? format.read_one(file) : detail::only_array(detail::read_all(format, file));
  });
}

StateDict load(const std::string& path) {
  return on_file("io::load", path, [&] {
    InputFile file(path);
    return detail::read_all(format_of(file), file);
  });
}

Metadata load_metadata(const std::string& path) {
  return on_file("io::load_metadata", path, [&] {
    InputFile file(path);
    const Format& format = format_of(file);
    return format.read_metadata != nullptr ? format.read_metadata(file) : Metadata{};
  });
}

void save(const std::string& path, const StateDict& tensors, const SaveOptions& options) {
  on_file("io::save", path, [&] { detail::write_all(path, tensors, options.metadata); });
}

void save_tensor(const std::string& path, const Tensor& tensor, const SaveOptions& options) {
  on_file("io::save_tensor", path, [&] { detail::write_all(path, {{Format::unnamed, tensor}}, options.metadata); });
}

}  // namespace kiln::io
