// minizip finds and walks the directory, and zlib unpacks each member straight into its tensor. minizip's own
// unpacking is not used: the 1.1 that Debian 12 ships misses zip64 sizes and offsets on 64-bit systems.
#include "zip_reader.h"

#include <minizip/unzip.h>

#include <algorithm>
#include <cstring>

#include "src/text.h"
#include "zip_stream.h"

namespace kiln::detail {
namespace {

constexpr size_t buffer_bytes = size_t{1} << 16;
constexpr size_t largest_step = size_t{1} << 30;

// From PKWARE's APPNOTE, sections 4.3 and 4.5.3.
constexpr uint32_t member_signature = 0x04034b50;
constexpr uint32_t end_signature = 0x06054b50;
constexpr uint32_t zip64_end_signature = 0x06064b50;
constexpr uint64_t member_header_bytes = 30;
constexpr uint64_t directory_entry_bytes = 46;
constexpr uint64_t end_record_bytes = 22;
constexpr uint16_t zip64_tag = 1;

void require_intact(bool holds, const char* fault) {
  require(holds, "the zip archive is cut short or damaged: ", fault);
}

class Member final : public ByteSource {
 public:
  Member(ZipReader& archive, const ZipEntry& entry, uint64_t offset)
      : archive_(archive), entry_(entry), offset_(offset), end_(offset + entry.packed_size) {
    if (entry.is_deflated() && inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Member() override {
    if (entry_.is_deflated()) inflateEnd(&stream_);
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  void read(void* to, size_t bytes, const char* what) override {
    require(bytes <= entry_.size - position_, "it is cut short: it ends after ", entry_.size, " bytes, inside ", what);
    for (size_t done = 0; done < bytes; done += largest_step) {
      auto* next = static_cast<Bytef*>(to) + done;
      const auto step = static_cast<uInt>(std::min(bytes - done, largest_step));
      entry_.is_deflated() ? unpack(next, step) : fetch(next, step);
      crc_ = crc32(crc_, next, step);
    }
    position_ += bytes;
    require_intact(position_ < entry_.size || crc_ == entry_.crc, "the checksum is wrong");
  }

 private:
  uint64_t remaining(uint64_t /*expected*/) override { return entry_.size - position_; }

  void fetch(Bytef* to, size_t bytes) {
    require_intact(archive_.read_at(offset_, to, bytes) == bytes, "the data ends early");
    offset_ += bytes;
  }

  void unpack(Bytef* to, uInt bytes) {
    stream_.next_out = to;
    stream_.avail_out = bytes;
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        packed_.resize(std::min<uint64_t>(buffer_bytes, end_ - offset_));
        fetch(packed_.data(), packed_.size());
        stream_.next_in = packed_.data();
        stream_.avail_in = static_cast<uInt>(packed_.size());
      }
      const int status = inflate(&stream_, Z_NO_FLUSH);
      require_intact(status == Z_OK || (status == Z_STREAM_END && stream_.avail_out == 0),
                     stream_.msg != nullptr ? stream_.msg : "the data ends early");
    }
  }

  ZipReader& archive_;
  const ZipEntry& entry_;
  uint64_t offset_, end_;
  uint64_t position_ = 0;
  uLong crc_ = 0;
  z_stream stream_{};
  std::vector<Bytef> packed_;
};

// The size, the packed size and the offset, each only if it did not fit in 32 bits.
std::vector<uint64_t> zip64_numbers(std::string_view extra) {
  struct {
    uint16_t tag, bytes;
  } field{};
  while (extra.size() >= sizeof(field)) {
    std::memcpy(&field, extra.data(), sizeof(field));
    const std::string_view data = extra.substr(sizeof(field), field.bytes);
    if (field.tag == zip64_tag && data.size() >= sizeof(uint64_t)) {
      std::vector<uint64_t> numbers(data.size() / sizeof(uint64_t));
      std::memcpy(numbers.data(), data.data(), numbers.size() * sizeof(uint64_t));
      return numbers;
    }
    extra.remove_prefix(sizeof(field) + data.size());
  }
  return {};
}

}  // namespace

ZipReader::ZipReader(InputFile& file) : file_(file), size_(file.size()) {
  if (file.is_gzipped()) {
    window_.resize(size_);
    file.read(window_.data(), size_, "the archive");
  }
  read_directory();
}

size_t ZipReader::read_at(uint64_t offset, void* to, size_t bytes) {
  if (offset >= size_ || bytes == 0) return 0;
  bytes = std::min<uint64_t>(bytes, size_ - offset);
  if (offset < window_offset_ || offset + bytes > window_offset_ + window_.size()) {
    file_.seek(offset);
    if (bytes >= buffer_bytes) return file_.read_up_to(to, bytes);
    window_.resize(std::min<uint64_t>(buffer_bytes, size_ - offset));
    file_.read(window_.data(), window_.size(), "the archive");
    window_offset_ = offset;
  }
  std::memcpy(to, window_.data() + (offset - window_offset_), bytes);
  return bytes;
}

template <class Number>
Number ZipReader::number_at(uint64_t offset) {
  Number number = 0;
  require_intact(read_at(offset, &number, sizeof(number)) == sizeof(number), "a header lies past its end");
  return number;
}

void ZipReader::read_directory() {
  if (size_ >= end_record_bytes && number_at<uint32_t>(0) == end_signature) return;  // no members
  ZipStream stream(size_, [this](uint64_t offset, void* to, size_t bytes) { return read_at(offset, to, bytes); });
  zlib_filefunc64_def callbacks = stream.callbacks();
  const std::unique_ptr<void, int (*)(unzFile)> directory(unzOpen2_64("", &callbacks), unzClose);
  stream.rethrow();
  require_intact(directory != nullptr, "it does not end with its directory");

  unz_global_info64 stated{};
  unzGetGlobalInfo64(directory.get(), &stated);
  uint64_t end = 0;
  for (int status = unzGoToFirstFile(directory.get()); status == UNZ_OK; status = unzGoToNextFile(directory.get())) {
    require(stated.number_entry <= max_entries && entries_.size() < max_entries, "the archive has more than ",
            max_entries, " members, which is the limit");
    entries_.push_back(current_entry(directory.get(), end));
  }
  stream.rethrow();
  // Else a wrong count of entries would hide arrays.
  const auto next = number_at<uint32_t>(end);
  require_intact(next == end_signature || next == zip64_end_signature, "its directory breaks off");
}

// Sets `end` to where the entry ends.
ZipEntry ZipReader::current_entry(void* directory, uint64_t& end) {
  unz_file_info64 info{};
  unzGetCurrentFileInfo64(directory, &info, nullptr, 0, nullptr, 0, nullptr, 0);
  std::string name(info.size_filename, '\0');
  std::string extra(info.size_file_extra, '\0');
  const int status =
      unzGetCurrentFileInfo64(directory, &info, name.data(), name.size(), extra.data(), extra.size(), nullptr, 0);
  require_intact(status == UNZ_OK, "its directory breaks off");

  const uint64_t start = unzGetOffset64(directory);
  end = start + directory_entry_bytes + name.size() + extra.size() + info.size_file_comment;
  const std::vector<uint64_t> wide = zip64_numbers(extra);
  size_t used = 0;
  const auto number = [&](uint64_t place) -> uint64_t {
    const auto narrow = number_at<uint32_t>(start + place);
    return narrow == UINT32_MAX && used < wide.size() ? wide[used++] : narrow;
  };
  const uint64_t size = number(24);
  const uint64_t packed_size = number(20);
  return {name,
          number(42),
          packed_size,
          size,
          static_cast<uint32_t>(info.crc),
          static_cast<uint16_t>(info.compression_method),
          (info.flag & 1) != 0};
}

// Members that overlap could multiply a small file many times over, so their sizes must add up to no more than it.
void ZipReader::check(const std::vector<ZipEntry>& members) const {
  uint64_t packed = 0;
  uint64_t unpacked = 0;
  for (const ZipEntry& entry : members) {
    require(!entry.is_encrypted, "member ", excerpt(entry.name), " is encrypted");
    require(entry.method == 0 || entry.is_deflated(), "member ", excerpt(entry.name), " is packed by method ",
            entry.method, ", and kiln reads stored and deflated members");
    require_intact(entry.packed_size <= size_ - packed, "its members claim more bytes than it has");
    packed += entry.packed_size;
    const bool is_possible = entry.is_deflated() ? entry.size / ByteSource::best_deflate_ratio <= entry.packed_size
                                                 : entry.size == entry.packed_size;
    require(is_possible, "member ", excerpt(entry.name), " claims ", entry.size, " bytes, which its ",
            entry.packed_size, " cannot hold");
    if (entry.is_deflated()) unpacked += entry.size;
    require(unpacked <= ByteSource::max_unpacked_bytes, "its deflated members may hold ",
            ByteSource::max_unpacked_bytes >> 30, " GiB at most; write it with numpy.savez");
  }
}

std::unique_ptr<ByteSource> ZipReader::open(const ZipEntry& entry) {
  const uint64_t header = entry.header_offset;
  require_intact(number_at<uint32_t>(header) == member_signature, "a member is not where the directory says");
  std::string name(number_at<uint16_t>(header + 26), '\0');
  read_at(header + member_header_bytes, name.data(), name.size());
  require_intact(name == entry.name, "a member has another name than the directory gives it");
  const uint64_t data = header + member_header_bytes + name.size() + number_at<uint16_t>(header + 28);
  return std::make_unique<Member>(*this, entry, data);
}

}  // namespace kiln::detail
