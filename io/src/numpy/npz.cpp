// .npz: a zip archive with one .npy file for each array, named after it.
#include <algorithm>
#include <array>

#include "src/atomic_file.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/stored_array.h"
#include "src/text.h"
#include "zip_reader.h"

namespace kiln::detail {
namespace {

constexpr std::string_view npy_suffix = ".npy";

bool is_zip(std::string_view head) { return head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06"); }

// What archivers add when a folder of arrays is zipped.
bool is_clutter(std::string_view name) {
  return name.ends_with('/') || name.starts_with("__MACOSX/") || name.ends_with(".DS_Store");
}

void check_member_name(const std::string& name) {
  require(is_utf8(name) && name.find('\0') == std::string::npos, "the name ", excerpt(name),
          " is not valid UTF-8, or holds a zero byte");
}

void refuse_other_archives(std::string_view name) {
  if (name.ends_with(npy_suffix)) return;
  require(!name.ends_with("/archive_format") && !name.ends_with("/.data/version"),
          "this zip archive is from torch.export or torch.package; save a state_dict with torch.save");
  require(!name.ends_with(".pt") && !name.ends_with(".pth"), "this zip archive holds ", excerpt(name),
          "; unpack it first");
  require(!name.starts_with("xl/workbook."), "this is an Excel workbook; save its sheet as CSV");
  require(!name.ends_with(".csv") && !name.ends_with(".tsv"), "this zip archive holds the table ", excerpt(name),
          "; unpack it first");
}

std::string array_name(const zip_stat_t& entry) {
  const std::string_view name = entry.name;
  return std::string(name.substr(0, name.size() - (name.ends_with(npy_suffix) ? npy_suffix.size() : 0)));
}

StateDict read_npz(InputFile& file, const io::LoadOptions& options) {
  file.limit_growth();
  ZipReader archive(file);
  std::vector<zip_stat_t> entries = archive.entries();
  std::erase_if(entries, [](const zip_stat_t& entry) { return is_clutter(entry.name); });
  std::vector<std::string> names(entries.size());
  std::ranges::transform(entries, names.begin(), array_name);
  // An archive of another kind is named as such, unless it has arrays that are asked for.
  if (options.names.empty() || std::ranges::find(names, options.names.front()) == names.end()) {
    for (const zip_stat_t& entry : entries) refuse_other_archives(entry.name);
  }
  const std::set<std::string> picked = pick(names, options.names);
  std::erase_if(entries, [&](const zip_stat_t& entry) { return !picked.contains(array_name(entry)); });
  archive.check(entries);

  StateDict tensors;
  for (const zip_stat_t& entry : entries) {
    const std::string name = array_name(entry);
    check_member_name(name);
    require(!tensors.contains(name), "the archive holds two arrays called ", excerpt(name));
    tensors[name] = with_prefix([&] { return read_npy(*archive.open(entry)); }, "member ", excerpt(entry.name), ": ");
  }
  file.seek(archive.size());
  return tensors;
}

// The source through which libzip writes the archive.
ZipArchive::Source archive_source(AtomicFile& file) {
  return [&file, position = uint64_t{0}](zip_source_cmd_t command, void* data, uint64_t bytes) mutable -> int64_t {
    switch (command) {
      case ZIP_SOURCE_TELL_WRITE: return static_cast<int64_t>(position);
      case ZIP_SOURCE_SEEK_WRITE: return ZipArchive::seek(position, file.size(), data, bytes);
      case ZIP_SOURCE_WRITE:
        file.write_at(std::exchange(position, position + bytes), data, bytes);
        return static_cast<int64_t>(bytes);
      default: return 0;
    }
  };
}

// The source of a tensor's .npy file. A copy of the elements, where one is needed, lives only while it is open.
ZipArchive::Source member_source(const Tensor& tensor) {
  return [&tensor, header = npy_header_of(tensor), elements = std::optional<Tensor>(),
          unread = std::array<std::string_view, 2>()](zip_source_cmd_t command, void* data,
                                                      uint64_t bytes) mutable -> int64_t {
    switch (command) {
      case ZIP_SOURCE_STAT:
        return ZipArchive::state_size(data, header.size() + tensor.numel() * size_of(npy_dtype_of(tensor)));
      case ZIP_SOURCE_OPEN: {
        const Tensor& stored = elements.emplace(elements_to_store(tensor, npy_dtype_of(tensor)));
        unread = {header, {static_cast<const char*>(stored.raw_data()), stored.nbytes()}};
        return 0;
      }
      case ZIP_SOURCE_READ: {
        std::string_view& part = unread[unread[0].empty() ? 1 : 0];
        const size_t count = part.copy(static_cast<char*>(data), bytes);
        part.remove_prefix(count);
        return static_cast<int64_t>(count);
      }
      case ZIP_SOURCE_CLOSE: elements.reset(); return 0;
      default: return 0;
    }
  };
}

}  // namespace

constinit const Format npz_format{.name = ".npz", .recognises = is_zip, .read = read_npz};

void write_npz(const std::string& path, const StateDict& tensors) {
  require(tensors.size() <= ZipReader::max_entries, "there are ", tensors.size(), " arrays, and the limit is ",
          ZipReader::max_entries);
  for (const auto& [name, tensor] : tensors) {
    check_member_name(name);
    require(name.size() + npy_suffix.size() <= UINT16_MAX, "the name ", excerpt(name),
            " is too long for a zip archive");
    require(!is_clutter(name + std::string(npy_suffix)), "archivers reserve the name ", excerpt(name));
  }
  AtomicFile file(path);
  ZipArchive archive(archive_source(file), ZIP_TRUNCATE, "cannot write the zip archive: ");
  for (const auto& named : tensors) {
    with_prefix([&] { archive.add(named.first + std::string(npy_suffix), member_source(named.second)); }, "array ",
                excerpt(named.first), ": ");
  }
  archive.close();
  constexpr std::array<char, 22> empty_directory{'P', 'K', 5, 6};  // libzip writes no archive that has no members
  if (tensors.empty()) file.write(empty_directory.data(), empty_directory.size());
  file.commit();
}

}  // namespace kiln::detail
