// .npz: a zip archive with one .npy file for each array, named after it.
#include "npz.h"

#include <algorithm>

#include "npy.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/text.h"
#include "zip_reader.h"
#include "zip_writer.h"

namespace kiln::detail {
namespace {

constexpr std::string_view suffix = ".npy";

bool recognises(std::string_view head) { return head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06"); }

// What archivers add when a folder of arrays is zipped.
bool is_clutter(const std::string& name) {
  return name.ends_with('/') || name.starts_with("__MACOSX/") || name.ends_with(".DS_Store");
}

void check_name(const std::string& name) {
  require(is_utf8(name) && name.find('\0') == std::string::npos, "the name ", excerpt(name),
          " is not valid UTF-8, or holds a zero byte");
}

void refuse_other_archives(const std::string& name) {
  if (name.ends_with(suffix)) return;
  require(!name.ends_with("/data.pkl"), "this zip archive is from torch.save, whose pickles kiln does not read; ",
          "write it with safetensors.torch.save_file");
  require(!name.starts_with("xl/workbook."), "this is an Excel workbook; save its sheet as CSV");
  require(!name.ends_with(".csv") && !name.ends_with(".tsv"), "this zip archive holds the table ", excerpt(name),
          "; unpack it first");
}

std::string array_name(const ZipEntry& entry) {
  return entry.name.substr(0, entry.name.size() - (entry.name.ends_with(suffix) ? suffix.size() : 0));
}

StateDict read(InputFile& file, const io::LoadOptions& options) {
  file.limit_growth();
  ZipReader archive(file);
  std::vector<ZipEntry> entries = archive.entries();
  std::erase_if(entries, [](const ZipEntry& entry) { return is_clutter(entry.name); });
  std::vector<std::string> names(entries.size());
  std::ranges::transform(entries, names.begin(), array_name);
  // An archive of another kind is named as such, unless it has arrays that are asked for.
  if (options.names.empty() || std::ranges::find(names, options.names.front()) == names.end()) {
    for (const ZipEntry& entry : entries) refuse_other_archives(entry.name);
  }
  const std::set<std::string> picked = pick(names, options.names);
  std::erase_if(entries, [&](const ZipEntry& entry) { return !picked.contains(array_name(entry)); });
  archive.check(entries);

  StateDict tensors;
  for (const ZipEntry& entry : entries) {
    const std::string name = array_name(entry);
    check_name(name);
    require(!tensors.contains(name), "the archive holds two arrays called ", excerpt(name));
    tensors[name] = with_prefix([&] { return read_npy(*archive.open(entry)); }, "member ", excerpt(entry.name), ": ");
  }
  file.seek(archive.size());
  return tensors;
}

}  // namespace

constinit const Format npz_format{.name = ".npz", .recognises = recognises, .read = read};

void write_npz(const std::string& path, const StateDict& tensors) {
  require(tensors.size() <= ZipReader::max_entries, "there are ", tensors.size(), " arrays, and the limit is ",
          ZipReader::max_entries);
  for (const auto& [name, tensor] : tensors) {
    check_name(name);
    require(name.size() + suffix.size() <= UINT16_MAX, "the name ", excerpt(name), " is too long for a zip archive");
    require(!is_clutter(name + std::string(suffix)), "archivers reserve the name ", excerpt(name));
  }
  ZipWriter archive(path);
  for (const auto& [name, tensor] : tensors) {
    const NpyContent content(tensor);
    const std::string_view data(static_cast<const char*>(content.elements.raw_data()), content.elements.nbytes());
    archive.add(name + std::string(suffix), {content.header, data});
  }
  archive.commit();
}

}  // namespace kiln::detail
