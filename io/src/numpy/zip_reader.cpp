#include "zip_reader.h"

#include <algorithm>

#include "src/text.h"

namespace kiln::detail {
namespace {

constexpr const char* zip_damage = "the zip archive is cut short or damaged: ";

class ZipMember final : public ByteSource {
 public:
  ZipMember(const ZipArchive& archive, const zip_stat_t& entry, bool has_crc)
      : archive_(archive),
        file_(zip_fopen_index(archive.get(), entry.index, 0), zip_fclose),
        size_(entry.size),
        has_crc_(has_crc) {
    archive.check(file_ != nullptr);
  }

  void read(void* to, size_t bytes, const char* what) override {
    constexpr size_t largest_step = size_t{1} << 30;  // before 1.10, libzip miscounts what it unpacks past 4 GiB
    require(bytes <= size_ - position_, "it is cut short: it ends after ", size_, " bytes, inside ", what);
    for (size_t done = 0; done < bytes;) {
      const size_t count = read_up_to(static_cast<char*>(to) + done, std::min(bytes - done, largest_step));
      require(count > 0, zip_damage, "the data ends early");
      done += count;
    }
    position_ += bytes;
    char extra = 0;  // libzip checks the CRC when it meets the end
    require(position_ < size_ || !has_crc_ || read_up_to(&extra, 1) == 0, zip_damage, "the data goes on past its size");
  }

 private:
  uint64_t remaining(uint64_t /*expected*/) override { return size_ - position_; }

  size_t read_up_to(void* to, size_t bytes) {
    const int64_t count = zip_fread(file_.get(), to, bytes);
    archive_.check(count >= 0, zip_file_get_error(file_.get()));
    return static_cast<size_t>(count);
  }

  const ZipArchive& archive_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_;
  uint64_t size_, position_ = 0;
  bool has_crc_;
};

std::string unpacked_archive(InputFile& file, uint64_t size) {
  std::string content(file.is_gzipped() ? size : 0, '\0');
  file.read(content.data(), content.size(), "the archive");
  return content;
}

}  // namespace

ZipReader::ZipReader(InputFile& file)
    : file_(file),
      size_(file.size()),
      window_(unpacked_archive(file, size_)),
      archive_(std::bind_front(&ZipReader::answer, this), ZIP_RDONLY, zip_damage) {}

int64_t ZipReader::answer(zip_source_cmd_t command, void* data, uint64_t bytes) {
  switch (command) {
    case ZIP_SOURCE_STAT: return ZipArchive::state_size(data, size_);
    case ZIP_SOURCE_TELL: return static_cast<int64_t>(position_);
    case ZIP_SOURCE_SEEK: return ZipArchive::seek(position_, size_, data, bytes);
    case ZIP_SOURCE_READ: {
      if (!first_read_) first_read_ = position_;
      const size_t count = read_at(position_, data, bytes);
      position_ += count;
      return static_cast<int64_t>(count);
    }
    default: return 0;
  }
}

size_t ZipReader::read_at(uint64_t offset, void* to, size_t bytes) {
  constexpr size_t window_bytes = size_t{1} << 16;
  bytes = std::min<uint64_t>(bytes, size_ - offset);
  if (offset < window_offset_ || offset + bytes > window_offset_ + window_.size()) {
    file_.seek(offset);
    if (bytes >= window_bytes) return file_.read_up_to(to, bytes);
    window_.resize(std::min<uint64_t>(window_bytes, size_ - offset));
    file_.read(window_.data(), window_.size(), "the archive");
    window_offset_ = offset;
  }
  return window_.copy(static_cast<char*>(to), bytes, offset - window_offset_);
}

std::vector<zip_stat_t> ZipReader::entries() const {
  const auto count = static_cast<size_t>(zip_get_num_entries(archive_.get(), 0));
  require(count <= max_entries, "the archive has more than ", max_entries, " members, which is the limit");
  // The data of a file that is cut short may hold what looks like an empty directory.
  require(count > 0 || file_.head(4) == "PK\5\6", zip_damage, "it does not end with its directory");
  std::vector<zip_stat_t> entries(count);
  for (size_t i = 0; i < count; ++i)
    archive_.check(zip_stat_index(archive_.get(), i, ZIP_FL_ENC_RAW, &entries[i]) == 0);
  return entries;
}

// Members that overlap could multiply a small file many times over, so their sizes must add up to no more than it.
void ZipReader::check(const std::vector<zip_stat_t>& members) const {
  uint64_t packed = 0;
  uint64_t unpacked = 0;
  for (const zip_stat_t& entry : members) {
    const std::string name = excerpt(entry.name);
    const bool is_deflated = entry.comp_method == ZIP_CM_DEFLATE;
    require(entry.encryption_method == ZIP_EM_NONE, "member ", name, " is encrypted");
    require(is_deflated || entry.comp_method == ZIP_CM_STORE, "member ", name, " is packed by method ",
            entry.comp_method, ", and kiln reads stored and deflated members");
    require(entry.comp_size <= size_ - packed, zip_damage, "its members claim more bytes than it has");
    packed += entry.comp_size;
    require(
        is_deflated ? entry.size / ByteSource::best_deflate_ratio <= entry.comp_size : entry.size == entry.comp_size,
        "member ", name, " claims ", entry.size, " bytes, which its ", entry.comp_size, " cannot hold");
    if (is_deflated) unpacked += entry.size;
    require(unpacked <= ByteSource::max_unpacked_bytes, "its deflated members may hold ",
            ByteSource::max_unpacked_bytes >> 30, " GiB at most; write it with numpy.savez");
  }
}

// No checksum covers a name, but the member's header repeats it. libzip compares the two only under ZIP_CHECKCONS,
// which also refuses sound archives, such as macOS makes. So the name is sought where libzip reads that header.
std::unique_ptr<ByteSource> ZipReader::open(const zip_stat_t& entry, bool has_crc) {
  constexpr size_t bytes_before_name = 30;
  first_read_.reset();
  auto member = std::make_unique<ZipMember>(archive_, entry, has_crc);
  if (!first_read_) return member;  // it is empty
  std::string header(bytes_before_name + std::string_view(entry.name).size(), '\0');
  read_at(*first_read_, header.data(), header.size());
  require(header.find(entry.name) != std::string::npos, zip_damage,
          "a member has another name than the directory gives it");
  return member;
}

}  // namespace kiln::detail
