#include "lines.h"

#include <algorithm>
#include <array>

#include "src/text.h"

namespace kiln::detail::csv {
namespace {

constexpr size_t chunk_bytes = size_t{1} << 16;
constexpr char dos_end_of_file = 0x1A;
constexpr char escape = 0x1B;

bool is_binary(char c) {
  return static_cast<uint8_t>(c) < ' ' && (c < '\t' || c > '\r') && c != dos_end_of_file && c != escape;
}

}  // namespace

// A stray byte is let through, so that the reader can say where it is.
bool is_text(std::string_view head) { return std::ranges::count_if(head, is_binary) * 32 <= std::ssize(head); }

Lines::Lines(InputFile& file, std::string encoding) : file_(file), encoding_(std::move(encoding)) {
  iconv_t decoder = iconv_open("UTF-8", encoding_.c_str());
  if (reinterpret_cast<intptr_t>(decoder) == -1)
    fail("the option encoding is ", excerpt(encoding_), ", which this system lacks; `iconv -l` lists the names");
  decoder_.reset(decoder);
  file.seek(0);
}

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

// Drops what was read, and adds at least a byte unless the file has ended. Decoding stops before invalid bytes, so
// they are an error only once the lines above them have been read.
bool Lines::refill() {
  buffer_.erase(0, std::exchange(start_, 0));
  std::array<char, chunk_bytes> room;
  while (true) {
    undecoded_.append(room.data(), file_.read_up_to(room.data(), room.size() - undecoded_.size()));
    const size_t given = undecoded_.size();
    char *from = undecoded_.data(), *to = room.data();
    size_t left = given, space = room.size();
    iconv(decoder_.get(), given > 0 ? &from : nullptr, &left, &to, &space);  // null asks for what it holds back
    undecoded_.erase(0, given - left);
    buffer_.append(room.data(), to);
    if (to != room.data() || given == 0) return to != room.data();
    if (left == given) refuse(number_ + 1);
  }
}

std::string_view Lines::checked(std::string_view line) const {
  uint8_t is_unusual = 0;
  for (const char c : line) is_unusual |= static_cast<uint8_t>(static_cast<int8_t>(c) < ' ' && c != '\t');
  if (is_unusual == 0) return line;

  require(line.find('\0') == std::string_view::npos, "line ", number_,
          " holds a zero byte, so the file is damaged, or is in UTF-16 and needs the option encoding");
  // iconv has checked the line, but lets codes past Unicode's last through. They start with 0xF4 or more.
  if (std::ranges::any_of(line, [](uint8_t byte) { return byte >= 0xF4; }) && !is_utf8(line)) refuse(number_);
  while (consume(line, "\uFEFF")) {  // a byte-order mark, on any line since files get joined
  }
  if (line.ends_with(dos_end_of_file)) line.remove_suffix(1);
  return line;
}

void Lines::refuse(int64_t line) const {
  fail("line ", line, " is not valid ", encoding_, "; set the option encoding to the one that the file was saved in, ",
       "such as CP1252 (Western European), CP1250 (Central European), CP1251 (Cyrillic) or UTF-16");
}

}  // namespace kiln::detail::csv
