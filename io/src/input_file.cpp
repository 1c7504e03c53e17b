#include "input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

namespace kiln::detail {
namespace {

constexpr size_t largest_read = size_t{1} << 30;
constexpr unsigned gzip_buffer = 1U << 17;
// Content that states no size may grow by any ratio up to `freely_unpacked` bytes, and by `max_growth` beyond.
constexpr uint64_t freely_unpacked = uint64_t{256} << 20;
constexpr uint64_t max_growth = 256;

// A safetensors header's length can spell gzip's magic number, but byte 8 of a gzip file is only ever 0, 2 or 4.
bool is_gzip(const std::array<uint8_t, 9>& start) {
  return start[0] == 0x1f && start[1] == 0x8b && start[2] == Z_DEFLATED && start[8] <= 4;
}

}  // namespace

void ByteSource::expect_remaining(uint64_t bytes) {
  const uint64_t left = remaining(bytes);
  require(left >= bytes, "the file is cut short: its header promises ", bytes, " bytes of data, but only ", left,
          " follow");
  require(left == bytes, "the file goes on past the ", bytes, " bytes of data that its header promises");
}

// O_NONBLOCK, so that a named pipe is refused instead of waited for.
InputFile::InputFile(const std::string& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  require_system(descriptor_.is_open() && fstat(descriptor_.get(), &status) == 0, "open the file");
  require_regular_file(status);
  stored_bytes_ = static_cast<uint64_t>(status.st_size);

  std::array<uint8_t, 9> start{};
  descriptor_.read_at(0, start.data(), start.size());
  if (!is_gzip(start)) return;
  Descriptor copy(fcntl(descriptor_.get(), F_DUPFD_CLOEXEC, 0));
  gzip_.reset(gzdopen(copy.get(), "rb"));
  require_system(gzip_ != nullptr, "start unpacking the file");
  copy.release();
  gzbuffer(gzip_.get(), static_cast<unsigned>(std::min<uint64_t>(gzip_buffer, stored_bytes_ + 4096)));
}

std::string InputFile::head(size_t bytes) {
  seek(0);
  std::string start(bytes, '\0');
  start.resize(read_up_to(start.data(), bytes));
  seek(0);
  return start;
}

void InputFile::read(void* to, size_t bytes, const char* what) {
  const size_t count = read_up_to(to, bytes);
  require(count == bytes, "the file is cut short: it ends after ", position_, " bytes, inside ", what);
}

void InputFile::limit_growth() {
  limits_growth_ = true;
  if (!gzip_ || stored_bytes_ * best_deflate_ratio <= freely_unpacked) return;
  // Unpacking alone reaches the limit many times sooner than a parser would.
  while (packed_position() * max_growth <= freely_unpacked && skip_some()) {
  }
  seek(0);
}

uint64_t InputFile::size() { return gzip_ ? position_ + count_unpacked(max_unpacked_bytes) : stored_bytes_; }

void InputFile::expect_end() {
  char extra = 0;
  require(read_up_to(&extra, 1) == 0, "the file goes on past the data that its header promises");
}

size_t InputFile::read_up_to(void* to, size_t bytes) {
  size_t done = 0;
  while (done < bytes) {
    void* next = static_cast<std::byte*>(to) + done;
    const size_t wanted = std::min(bytes - done, largest_read);
    const size_t count = gzip_ ? unpack(next, wanted) : descriptor_.read_at(position_, next, wanted);
    if (count == 0) break;
    done += count;
    position_ += count;
  }
  if (!gzip_) return done;
  require(position_ <= max_unpacked_bytes, "a gzipped file may hold ", max_unpacked_bytes >> 30,
          " GiB at most; unpack it first");
  require(!limits_growth_ || position_ <= freely_unpacked || position_ <= max_growth * packed_position(), "past ",
          freely_unpacked >> 20, " MiB, a gzipped table or archive may unpack to ", max_growth,
          " times its size at most; unpack it first");
  return done;
}

size_t InputFile::unpack(void* to, size_t bytes) {
  const int count = gzread(gzip_.get(), to, static_cast<unsigned>(bytes));
  int status = Z_OK;
  const std::string_view message = gzerror(gzip_.get(), &status);
  require_system(status != Z_ERRNO, "read the file");
  require(status != Z_BUF_ERROR, "the file is cut short: its gzip stream has no end");
  // zlib puts the descriptor's number before its reason.
  if (count < 0) fail("the gzip stream is damaged: ", message.substr(message.find(' ') + 1));
  return static_cast<size_t>(count);
}

void InputFile::seek(uint64_t position) {
  if (gzip_) require_system(gzseek(gzip_.get(), static_cast<z_off_t>(position), SEEK_SET) >= 0, "rewind the file");
  position_ = position;
}

// A whole gzip file of one member ends with its unpacked size modulo 2^32, which settles it. Any other is counted.
uint64_t InputFile::remaining(uint64_t expected) {
  if (!gzip_) return stored_bytes_ - position_;
  require(expected <= max_unpacked_bytes, "its header promises ", expected,
          " bytes of data, and a gzipped file may hold ", max_unpacked_bytes >> 30,
          " GiB at most; if that is right, unpack it first");
  uint32_t trailer = 0;
  descriptor_.read_at(stored_bytes_ - sizeof(trailer), &trailer, sizeof(trailer));
  const bool is_possible = expected / best_deflate_ratio <= stored_bytes_;
  if (is_possible && trailer == static_cast<uint32_t>(position_ + expected)) return expected;
  return count_unpacked(expected);
}

// False at the end.
bool InputFile::skip_some() {
  std::array<std::byte, 1 << 15> discarded;
  return read_up_to(discarded.data(), discarded.size()) != 0;
}

// A pass that keeps nothing, and stops just past `enough`.
uint64_t InputFile::count_unpacked(uint64_t enough) {
  const uint64_t start = position_;
  while (position_ - start <= enough && skip_some()) {
  }
  const uint64_t left = position_ - start;
  seek(start);
  return left;
}

}  // namespace kiln::detail
