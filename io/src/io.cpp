#include "kiln/io.h"

#include <algorithm>
#include <array>

#include "file_errors.h"
#include "format.h"
#include "text.h"

namespace kiln::detail {
namespace {

// The first that recognises a file reads it, so the strictest comes first.
constexpr std::array formats{&safetensors_format, &idx_format, &npy_format,    &torch_format,
                             &old_torch_format,   &npz_format, &shards_format, &table_format};

bool has_format(InputFile& file, const Format& format, std::string_view head) {
  return format.recognises(head) && (format.confirms == nullptr || format.confirms(file));
}

void refuse_tar(InputFile& file) {
  constexpr size_t magic_at = 257;
  const std::string head = file.head(magic_at + 5);
  require(head.size() <= magic_at || head.substr(magic_at) != "ustar",
          "this is a tar archive: unpack it first. If it holds weights in the format of PyTorch 0.1, with the members "
          "pickle, tensors and storages, load them with torch.load and save their state_dict again");
}

Tensor only_array(const StateDict& tensors) {
  require(!tensors.empty(), "the file holds no array");
  require(tensors.size() == 1, "the file holds ", tensors.size(), " arrays, from ", excerpt(tensors.begin()->first),
          " to ", excerpt(tensors.rbegin()->first), "; io::load gives them by name");
  return tensors.begin()->second;
}

void write_all(const std::string& path, const StateDict& tensors, const io::Metadata& metadata) {
  refuse_other_extensions(path, {".safetensors", ".npz", ".npy"});
  const std::string name = lower_case(path);
  for (const auto& [key, tensor] : tensors) require(tensor.defined(), "tensor \"", key, "\" is undefined");
  if (!name.ends_with(".npy") && !name.ends_with(".npz")) return write_safetensors(path, tensors, metadata);
  require(metadata.empty(), "NumPy's formats have no place for metadata; name the file .safetensors");
  if (name.ends_with(".npz")) return write_npz(path, tensors);
  require(tensors.size() == 1, "a .npy file holds one array, not ", tensors.size(), "; name the file .npz");
  write_npy(path, tensors.begin()->second);
}

}  // namespace

const Format& format_of(InputFile& file, const io::TableOptions& options) {
  const std::string head = file.head(Format::head_bytes);
  require(!head.empty(), "the file is empty");
  const Stranger* stranger = stranger_of(head);
  const bool is_other_text = stranger != nullptr && stranger->is_text;
  std::string known;
  for (const Format* format : formats) {
    const bool is_table = format == &table_format;
    if (is_table ? !is_other_text && (options.encoding || format->recognises(head)) : has_format(file, *format, head)) {
      require(is_table || options == io::TableOptions{}, "the options are for a table, but the file's format is ",
              format->name);
      return *format;
    }
    known.append(known.empty() ? "" : ", ").append(format->name);
  }
  refuse_tar(file);
  fail("the content is in no format that kiln reads (", known, ")",
       stranger == nullptr ? "; a table in UTF-16 needs the option encoding"
                           : concat("; it seems to be ", stranger->meaning));
}

std::set<std::string> pick(const std::vector<std::string>& names, const std::vector<std::string>& wanted) {
  std::set<std::string> all(names.begin(), names.end());
  if (wanted.empty()) return all;
  for (const std::string& name : wanted) {
    if (!all.contains(name))
      fail("the option names lists ", excerpt(name), ", but the file holds ", all.empty() ? "nothing" : list_of(names));
  }
  return {wanted.begin(), wanted.end()};
}

void require_under_prefix(const std::vector<std::string>& names, const std::string& prefix) {
  std::set<std::string> others;
  for (const std::string& name : names) {
    if (name.starts_with(prefix)) return;
    others.insert(name.substr(0, name.find('.')));
  }
  require(prefix.empty(), "the option prefix is ", excerpt(prefix), ", but the file's arrays are under ",
          others.empty() ? "nothing" : list_of({others.begin(), others.end()}));
}

StateDict read_arrays(const Format& format, InputFile& file, const io::LoadOptions& options) {
  StateDict tensors = format.read(file, options);
  if (&format != &table_format) file.expect_end();  // max_rows may stop above the end
  return tensors;
}

}  // namespace kiln::detail

namespace kiln::io {

using detail::Format;
using detail::InputFile;
using detail::on_file;

Tensor load_tensor(const std::string& path, const TableOptions& options) {
  return on_file("io::load_tensor", path, [&] {
    InputFile file(path);
    const Format& format = format_of(file, options);
    if (format.read_one != nullptr) return format.read_one(file, options);
    return detail::only_array(read_arrays(format, file, {}));
  });
}

StateDict load(const std::string& path, const LoadOptions& options) {
  return on_file("io::load", path, [&] {
    InputFile file(path);
    LoadOptions in_full = options;
    if (!options.prefix.empty() && !options.prefix.ends_with('.')) in_full.prefix += '.';
    for (std::string& name : in_full.names) name.insert(0, in_full.prefix);
    StateDict tensors = read_arrays(format_of(file, options.table), file, in_full);
    if (options.prefix.empty()) return tensors;
    detail::require_under_prefix(detail::keys_of(tensors), in_full.prefix);
    StateDict chosen;
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with(in_full.prefix)) chosen[name.substr(in_full.prefix.size())] = tensor;
    }
    return chosen;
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
