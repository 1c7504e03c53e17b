#pragma once

#include <iconv.h>

#include <memory>
#include <string>
#include <string_view>

#include "src/input_file.h"

namespace kiln::detail::csv {

/// Whether a file that starts so can be text.
bool is_text(std::string_view head);

/// A text file's lines from its start, in UTF-8 and without their ends (LF, CR LF or CR).
class Lines {
 public:
  static constexpr size_t max_bytes = size_t{16} << 20;

  Lines(InputFile& file, std::string encoding);

  /// False at the end. `line` is valid until the next call.
  bool next(std::string_view& line);
  /// The latest line's number, from 1.
  int64_t number() const { return number_; }

 private:
  bool refill();
  std::string_view checked(std::string_view line) const;
  [[noreturn]] void refuse(int64_t line) const;

  InputFile& file_;
  std::string encoding_;
  std::unique_ptr<void, int (*)(iconv_t)> decoder_{nullptr, iconv_close};
  std::string undecoded_, buffer_;
  size_t start_ = 0;
  bool after_return_ = false;
  int64_t number_ = 0;
};

}  // namespace kiln::detail::csv
