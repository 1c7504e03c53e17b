// The files of torch.save. Since PyTorch 1.6, one is a zip archive with the pickle as FOLDER/data.pkl and each storage
// as FOLDER/data/KEY. Before that, it was five pickles (a magic number, a version, facts on the system, the content,
// and the storages' keys), and then for each key a count of elements in 8 bytes, and those elements.
#include <algorithm>

#include "src/file_errors.h"
#include "src/format.h"
#include "src/numpy/zip_reader.h"
#include "src/text.h"
#include "storages.h"

namespace kiln::detail {
namespace {

constexpr std::string_view pickle_member = "/data.pkl";

bool is_torch_pickle(const zip_stat_t& entry) {
  const std::string_view name = entry.name;
  return name.ends_with(pickle_member) && name.find('/') + pickle_member.size() == name.size();
}

// The first member's name starts at byte 30, and its length stands at 26.
bool may_be_torch_archive(std::string_view head) {
  if (head.size() < 30 || !head.starts_with("PK\x03\x04")) return false;
  return !head.substr(30, static_cast<uint8_t>(head[26])).ends_with(".npy");
}

bool is_torch_archive(InputFile& file) {
  file.limit_growth();
  const bool has_pickle = std::ranges::any_of(ZipReader(file).entries(), is_torch_pickle);
  file.seek(0);
  return has_pickle;
}

class TorchArchive {
 public:
  explicit TorchArchive(InputFile& file) : archive_(file) {
    const std::vector<zip_stat_t> entries = archive_.entries();
    require(std::ranges::count_if(entries, is_torch_pickle) == 1, "the zip archive holds several of torch.save's");
    std::string_view folder = std::ranges::find_if(entries, is_torch_pickle)->name;
    folder = folder.substr(0, folder.find('/') + 1);
    for (const zip_stat_t& entry : entries) {
      if (std::string_view name = entry.name; consume(name, folder)) members_.emplace(name, entry);
    }
    require(!members_.contains("constants.pkl"),
            "this is a TorchScript archive, as torch.jit.save and LibTorch's torch::save write, which holds a model's "
            "code. Save a state_dict, as in torch.save(torch.jit.load(old).state_dict(), path)");
    archive_.check(entries_of({"data.pkl", "byteorder"}));
  }

  /// Reads a member to its end, unless the pickle ends sooner.
  pickle::Reader::Source source(const std::string& name) {
    const std::shared_ptr<ByteSource> member = open(name);
    return [member, left = members_.at(name).size](void* to, size_t bytes) mutable {
      bytes = std::min<uint64_t>(bytes, left);
      member->read(to, bytes, "the pickle");
      left -= bytes;
      return bytes;
    };
  }

  StateDict read(const TorchStorages& storages) {
    const std::map<std::string, uint64_t> sizes = storages.sizes();
    std::vector<std::string> names;
    for (const auto& [key, bytes] : sizes) {
      const auto found = members_.find(names.emplace_back("data/" + key));
      if (found == members_.end()) fail("the zip archive lacks the storage ", excerpt(names.back()));
      if (found->second.size != bytes)
        fail("the storage ", excerpt(names.back()), " has ", found->second.size, " bytes, but should have ", bytes);
    }
    archive_.check(entries_of(names));
    const std::endian order = byte_order();
    StateDict tensors;
    for (const auto& entry : sizes) {
      const std::string& key = entry.first;
      with_prefix([&] { storages.read(key, *open("data/" + key), order, tensors); }, "storage ", excerpt(key), ": ");
    }
    return tensors;
  }

  uint64_t size() const { return archive_.size(); }

 private:
  std::vector<zip_stat_t> entries_of(const std::vector<std::string>& names) const {
    std::vector<zip_stat_t> entries;
    for (const std::string& name : names) {
      if (members_.contains(name)) entries.push_back(members_.at(name));
    }
    return entries;
  }

  // Where PyTorch is told to compute no checksums, it writes 0.
  std::unique_ptr<ByteSource> open(const std::string& name) {
    const zip_stat_t& entry = members_.at(name);
    return archive_.open(entry, entry.crc != 0);
  }

  std::endian byte_order() {
    if (!members_.contains("byteorder")) return std::endian::little;
    std::string text(sizeof("little"), '\0');
    text.resize(source("byteorder")(text.data(), text.size()));
    require(text == "little" || text == "big", "the zip archive gives the byte order ", excerpt(text));
    return text == "big" ? std::endian::big : std::endian::little;
  }

  ZipReader archive_;
  std::map<std::string, zip_stat_t> members_;
};

StateDict read_torch_archive(InputFile& file, const io::LoadOptions& options) {
  TorchArchive archive(file);
  pickle::Reader reader(archive.source("data.pkl"));
  const pickle::Value& root = reader.next();
  StateDict tensors = archive.read(TorchStorages(reader, root, options));
  file.seek(archive.size());
  return tensors;
}

io::Metadata read_torch_archive_metadata(InputFile& file) {
  TorchArchive archive(file);
  pickle::Reader reader(archive.source("data.pkl"));
  return plain_entries(reader.next());
}

// The magic number follows the protocol, and from protocol 4 on a frame's length too.
bool is_old_torch_file(std::string_view head) {
  const size_t magic = head.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19");
  return head.starts_with('\x80') && (magic == 2 || magic == 11);
}

const pickle::Value& old_torch_content(pickle::Reader& reader) {
  reader.next();
  const int64_t version = reader.next().integer;
  require(version == 1001, "the file has version ", version, " of torch.save's older format, and kiln reads 1001");
  reader.next();
  return reader.next();
}

StateDict read_old_torch_file(InputFile& file, const io::LoadOptions& options) {
  pickle::Reader reader(std::bind_front(&InputFile::read_up_to, &file));
  const pickle::Value& root = old_torch_content(reader);
  const TorchStorages storages(reader, root, options);
  std::map<std::string, uint64_t> wanted = storages.sizes();
  std::map<std::string, const pickle::Value*> described;
  for (const pickle::Value* value : reader.persistents()) {
    if (argument(*value, 0).text == "storage") described.emplace(TorchStorages::storage_key(*value), value);
  }

  std::vector<const pickle::Value*> in_order;
  uint64_t total = 0;
  for (const pickle::Value* key : reader.next().items) {
    const auto node = described.extract(key->text);
    if (node.empty()) fail("the file lists the storage ", excerpt(key->text), " twice, or no tensor has it");
    const uint64_t bytes = TorchStorages::storage_bytes(*in_order.emplace_back(node.mapped()));
    require(bytes <= uint64_t{1} << 60 && total <= uint64_t{1} << 60, "its storages are impossibly large");
    require(!wanted.contains(key->text) || wanted.at(key->text) == bytes, "a storage is given two sizes");
    total += sizeof(uint64_t) + bytes;
  }
  file.seek(reader.position());
  file.expect_remaining(total);

  StateDict tensors;
  for (const pickle::Value* storage : in_order) {
    const std::string& key = TorchStorages::storage_key(*storage);
    int64_t count = 0;
    file.read(&count, sizeof(count), "a storage's size");
    if (count != argument(*storage, 4).integer)
      fail("the storage ", excerpt(key), " has ", count, " elements, but should have ", argument(*storage, 4).integer);
    if (wanted.erase(key) != 0) {
      storages.read(key, file, std::endian::little, tensors);
    } else {
      file.seek(file.position() + TorchStorages::storage_bytes(*storage));
    }
  }
  if (!wanted.empty()) fail("the file lacks the storage ", excerpt(wanted.begin()->first));
  return tensors;
}

io::Metadata read_old_torch_metadata(InputFile& file) {
  pickle::Reader reader(std::bind_front(&InputFile::read_up_to, &file));
  return plain_entries(old_torch_content(reader));
}

}  // namespace

constinit const Format torch_format{.name = "torch.save's",
                                    .recognises = may_be_torch_archive,
                                    .read = read_torch_archive,
                                    .read_metadata = read_torch_archive_metadata,
                                    .confirms = is_torch_archive};

constinit const Format old_torch_format{.name = "torch.save's older one",
                                        .recognises = is_old_torch_file,
                                        .read = read_old_torch_file,
                                        .read_metadata = read_old_torch_metadata};

}  // namespace kiln::detail
