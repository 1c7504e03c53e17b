// TensorBoard's event files. Each record is a length in 8 bytes and then that many bytes of an Event (event.proto),
// and each of the two is followed by its checksum in 4 bytes.
#include "log_format.h"

#ifdef KILN_WITH_EVENTS

#include <arpa/inet.h>
#include <event.pb-c.h>
#include <isa-l/crc.h>

#include <bit>
#include <climits>
#include <cstring>
#include <ctime>
#include <istream>
#include <memory>
#include <string_view>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

constexpr size_t checksum_bytes = sizeof(uint32_t), frame_bytes = sizeof(uint64_t) + checksum_bytes;

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

template <class Number>
Number number_at(std::string_view bytes, size_t offset) {
  Number number{};
  std::memcpy(&number, bytes.data() + offset, sizeof(number));
  return number;
}

uint8_t* as_c_bytes(std::string_view text) { return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data())); }

// The format masks its CRC-32C by a rotation and a sum.
std::string checksum_of(std::string_view bytes) {
  const uint32_t crc = ~crc32_iscsi(as_c_bytes(bytes), static_cast<int>(bytes.size()), ~0U);
  return bytes_of<uint32_t>(std::rotr(crc, 15) + 0xa282ead8U);
}

// Appends the next bytes and their checksum, and says whether they are there and right.
bool read_checked(std::istream& file, size_t count, std::string& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + count + checksum_bytes);
  return file.read(bytes.data() + start, static_cast<std::streamsize>(count + checksum_bytes)) &&
         bytes.ends_with(checksum_of(std::string_view(bytes).substr(start, count)));
}

std::string framed(Tb__Event event, double wall_time) {
  event.has_wall_time = 1;
  event.wall_time = wall_time;
  std::string data(tb__event__get_packed_size(&event), '\0');
  require(data.size() <= INT_MAX, "an event may have 2 GiB at most");
  tb__event__pack(&event, as_c_bytes(data));
  const std::string length = bytes_of<uint64_t>(data.size());
  return length + checksum_of(length) + data + checksum_of(data);
}

std::string version_event() {
  std::string version = "brain.Event:2";
  Tb__Event event;
  tb__event__init(&event);
  event.file_version = version.data();
  return framed(event, static_cast<double>(std::time(nullptr)));
}

// A PNG file starts with its sizes, and a code for its channels.
Tb__Image image_message(std::string_view png) {
  constexpr size_t width_at = 16, height_at = 20, code_at = 25;
  constexpr int has_colour = 2, has_alpha = 4;
  Tb__Image image;
  tb__image__init(&image);
  image.has_height = image.has_width = image.has_colorspace = image.has_encoded_image_string = 1;
  image.width = static_cast<int32_t>(ntohl(number_at<uint32_t>(png, width_at)));
  image.height = static_cast<int32_t>(ntohl(number_at<uint32_t>(png, height_at)));
  image.colorspace = ((png[code_at] & has_colour) != 0 ? 3 : 1) + ((png[code_at] & has_alpha) != 0 ? 1 : 0);
  image.encoded_image_string = {png.size(), as_c_bytes(png)};
  return image;
}

std::string event_of(const LogPoint& point) {
  Tb__Value value;
  tb__value__init(&value);
  value.tag = const_cast<char*>(point.tag.c_str());
  Tb__Image image;
  if (point.png.empty()) {
    value.has_simple_value = 1;
    value.simple_value = static_cast<float>(point.value);
  } else {
    image = image_message(point.png);
    value.image = &image;
  }
  Tb__Value* values = &value;
  Tb__Summary summary;
  tb__summary__init(&summary);
  summary.n_value = 1;
  summary.value = &values;
  Tb__Event event;
  tb__event__init(&event);
  event.has_step = 1;
  event.step = point.step;
  event.summary = &summary;
  return framed(event, point.wall_time);
}

bool read_event(std::istream& file, LogRecord& record) {
  record = {};
  if (!read_checked(file, sizeof(uint64_t), record.bytes)) return false;
  const auto length = number_at<uint64_t>(record.bytes, 0);
  if (length > INT_MAX || !read_checked(file, length, record.bytes)) return false;
  const auto free_event = [](Tb__Event* unpacked) { tb__event__free_unpacked(unpacked, nullptr); };
  const std::unique_ptr<Tb__Event, decltype(free_event)> event(
      tb__event__unpack(nullptr, length, as_c_bytes(record.bytes) + frame_bytes), free_event);
  if (event && event->summary != nullptr && event->summary->n_value == 1 && event->summary->value[0]->tag != nullptr) {
    record.tag = event->summary->value[0]->tag;
    record.step = event->step;
  }
  return true;
}

}  // namespace

constinit const LogFormat event_format{version_event, event_of, read_event};
constinit const bool has_event_libraries = true;

}  // namespace kiln::detail

#else

constinit const kiln::detail::LogFormat kiln::detail::event_format{};
constinit const bool kiln::detail::has_event_libraries = false;

#endif
