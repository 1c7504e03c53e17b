#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

namespace kiln::detail {

/// One number or picture of a log.
struct LogPoint {
  std::string tag;
  int64_t step = 0;
  double wall_time = 0;  ///< In seconds since 1970.
  double value = 0;
  std::string png = {};  ///< Empty unless it is a picture.
};

/// A piece of a log's file as it stands there. Its tag is empty if it holds no point, as a header does not.
struct LogRecord {
  std::string bytes, tag;
  int64_t step = 0;
};

/// A kind of file that is a header, and then a record for each point.
struct LogFormat {
  std::string (*header)();
  /// Empty for a point that the format has no place for.
  std::string (*record_of)(const LogPoint& point);
  /// Reads the next record; false at the end, or where one is cut short or damaged.
  bool (*read)(std::istream& file, LogRecord& record);
};

extern const LogFormat scalars_csv_format;
/// Its functions may be called only if `has_event_libraries`.
extern const LogFormat event_format;
extern const bool has_event_libraries;

}  // namespace kiln::detail
