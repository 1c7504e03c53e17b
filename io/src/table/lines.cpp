#include "lines.h"

#include <algorithm>
#include <array>

#include "src/text.h"

namespace kiln::detail::csv {
namespace {

constexpr size_t chunk_bytes = size_t{1} << 16;
constexpr char dos_end_of_file = 0x1A;
constexpr char escape = 0x1B;
constexpr char32_t replacement = 0xFFFD;

// Bytes 0x80 to 0x9F. All others stand for the code of their own value.
constexpr std::u32string_view windows_1252 =
    U"\u20AC\uFFFD\u201A\u0192\u201E\u2026\u2020\u2021\u02C6\u2030\u0160\u2039\u0152\uFFFD\u017D\uFFFD"
    U"\uFFFD\u2018\u2019\u201C\u201D\u2022\u2013\u2014\u02DC\u2122\u0161\u203A\u0153\uFFFD\u017E\u0178";

bool is_binary(char c) {
  return static_cast<uint8_t>(c) < ' ' && (c < '\t' || c > '\r') && c != dos_end_of_file && c != escape;
}

// Without a byte-order mark, from the zero beside each of the first ASCII characters.
std::optional<std::endian> utf16_order(std::string_view head) {
  if (head.starts_with("\xFF\xFE")) return std::endian::little;
  if (head.starts_with("\xFE\xFF")) return std::endian::big;
  if (head.size() < 4) return std::nullopt;
  if (head[1] == 0 && head[3] == 0 && !is_binary(head[0]) && !is_binary(head[2])) return std::endian::little;
  if (head[0] == 0 && head[2] == 0 && !is_binary(head[1]) && !is_binary(head[3])) return std::endian::big;
  return std::nullopt;
}

}  // namespace

// A stray byte is let through, so that the reader can say where it is.
bool is_text(std::string_view head) {
  return utf16_order(head) || std::ranges::count_if(head, is_binary) * 32 <= std::ssize(head);
}

Lines::Lines(InputFile& file) : file_(file), utf16_(utf16_order(file.head(4))) {}

bool Lines::next(std::string_view& line) {
  if (after_return_ && (start_ < buffer_.size() || refill()) && buffer_[start_] == '\n') ++start_;
  size_t length = 0;
  do {
    const char* begin = buffer_.data() + start_;
    const char* end = buffer_.data() + buffer_.size();
    length = std::find_if(begin + length, end, [](char c) { return c == '\n' || c == '\r'; }) - begin;
    require(length <= max_bytes, "line ", number_ + 1, " is longer than the limit of ", max_bytes >> 20, " MiB");
  } while (start_ + length == buffer_.size() && refill());
  if (start_ == buffer_.size()) return false;

  ++number_;
  line = checked(std::string_view(buffer_).substr(start_, length));
  after_return_ = buffer_[start_ + length] == '\r';
  start_ = std::min(start_ + length + 1, buffer_.size());
  return true;
}

// Drops what was read, and adds at least a byte unless the file has ended.
bool Lines::refill() {
  buffer_.erase(0, std::exchange(start_, 0));
  const size_t kept = buffer_.size();
  std::array<char, chunk_bytes> room;
  const std::string_view chunk(room.data(), file_.read_up_to(room.data(), room.size()));
  if (utf16_) {
    append_utf16(chunk);
  } else {
    buffer_ += chunk;
  }
  return buffer_.size() > kept;
}

void Lines::append_utf16(std::string_view bytes) {
  const size_t low = utf16_ == std::endian::little ? 0 : 1;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const char32_t unit = static_cast<uint8_t>(bytes[i + low]) | static_cast<uint8_t>(bytes[i + 1 - low]) << 8;
    const char32_t high = std::exchange(high_surrogate_, 0);
    const bool is_low = (unit & 0xFC00) == 0xDC00;
    if (is_low != (high != 0)) append_utf8(buffer_, replacement);
    if (is_low) {
      if (high != 0) append_utf8(buffer_, 0x10000 + ((high & 0x3FF) << 10 | (unit & 0x3FF)));
    } else if ((unit & 0xFC00) == 0xD800) {
      high_surrogate_ = unit;
    } else {
      append_utf8(buffer_, unit);
    }
  }
  require(bytes.size() % 2 == 0 && (bytes.size() == chunk_bytes || high_surrogate_ == 0),
          "the file is cut short: it ends inside a UTF-16 character");
}

std::string_view Lines::checked(std::string_view line) {
  uint8_t is_unusual = 0;
  for (const char c : line) is_unusual |= static_cast<uint8_t>(static_cast<int8_t>(c) < ' ' && c != '\t');
  if (is_unusual == 0) return line;

  require(line.find('\0') == std::string_view::npos, "line ", number_,
          " holds a zero byte, so the file is damaged or not text");
  while (consume(line, "\xEF\xBB\xBF")) {  // on any line, since files get joined
  }
  if (line.ends_with(dos_end_of_file)) line.remove_suffix(1);
  if (is_utf8(line)) return line;
  converted_.clear();
  for (const char c : line) {
    const auto byte = static_cast<uint8_t>(c);
    append_utf8(converted_, byte >= 0x80 && byte < 0xA0 ? windows_1252[byte - 0x80] : byte);
  }
  return converted_;
}

}  // namespace kiln::detail::csv
