#include "records.h"

#include <algorithm>
#include <array>

#include "src/text.h"

namespace kiln::detail::csv {
namespace {

// With the no-break, figure, thin, zero-width, narrow and ideographic spaces, and a stray byte-order mark.
constexpr std::array<std::string_view, 11> paddings{" ",      "\t",     "\f",     "\v",     "\u00A0", "\u2007",
                                                    "\u2009", "\u200B", "\u202F", "\u3000", "\uFEFF"};

bool is_visible_ascii(char c) { return static_cast<int8_t>(c) > ' '; }

size_t padding_at_start(std::string_view text) {
  if (text.empty() || is_visible_ascii(text.front())) return 0;
  const auto* found =
      std::ranges::find_if(paddings, [&](std::string_view padding) { return text.starts_with(padding); });
  return found == paddings.end() ? 0 : found->size();
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  while (const size_t bytes = padding_at_start(text)) text.remove_prefix(bytes);
  while (!text.empty() && !is_visible_ascii(text.back())) {
    const auto* found =
        std::ranges::find_if(paddings, [&](std::string_view padding) { return text.ends_with(padding); });
    if (found == paddings.end()) break;
    text.remove_suffix(found->size());
  }
  return text;
}

std::ostream& operator<<(std::ostream& out, const Place& place) {
  return out << "line " << std::to_string(place.line) << ", column " << std::to_string(place.column);
}

size_t Record::used_size() const {
  size_t used = size();
  while (used > 0 && cells_[used - 1].length == 0) --used;
  return used;
}

Record Record::without_mark(char separator) const {
  Record rest = *this;
  std::string_view first = (*this)[0];
  first = trimmed(first.substr(std::min(first.find_first_not_of('#'), first.size())));
  if (first.size() > 1 && first.starts_with('"') && first.ends_with('"')) first = first.substr(1, first.size() - 2);
  rest.cells_[0].start = static_cast<uint32_t>(first.data() - text_.data());
  rest.cells_[0].length = static_cast<uint32_t>(first.size());
  if (first.empty() && separator == ' ' && size() > 1) rest.cells_.erase(rest.cells_.begin());
  return rest;
}

Records::Records(InputFile& file, const io::TableOptions& options, char separator, int64_t skip_lines)
    : lines_(file, options.encoding.value_or("UTF-8")), separator_(separator), comments_(options.comments) {
  while (lines_.number() < skip_lines && lines_.next(rest_)) {
  }
}

bool Records::next(Record& record) {
  if (!lines_.next(rest_)) return false;
  skip_padding();
  record.has_comment_mark_ =
      rest_.starts_with('#') && comments_.value_or(rest_ == "#" || rest_.starts_with("# ") || rest_.starts_with("##"));
  split(record);
  record.next_line_ = lines_.number() + 1;
  return true;
}

void Records::split(Record& record) {
  record.text_.clear();
  record.cells_.clear();
  record.fault_.clear();
  record.line_ = lines_.number();
  while (record.size() < Record::max_cells) {
    skip_padding();
    const size_t start = record.text_.size();
    const Place place{lines_.number(), record.size() + 1};
    const bool is_quoted = consume(rest_, "\"");
    if (is_quoted) append_quoted(record);
    const std::string_view plain = trimmed(take_to_separator());
    if (is_quoted && !plain.empty() && record.fault_.empty()) {
      record.fault_ =
          concat(place, ": ", excerpt(plain), " follows the closing quote; a quote inside quotes is written twice");
    }
    record.text_ += plain;
    const std::string_view cell = trimmed(std::string_view(record.text_).substr(start));
    record.cells_.push_back({static_cast<uint32_t>(cell.data() - record.text_.data()),
                             static_cast<uint32_t>(cell.size()), static_cast<uint32_t>(place.line - record.line_),
                             is_quoted});
    if (separator_ == ' ') skip_padding();
    if (rest_.empty()) return;
    if (separator_ != ' ') rest_.remove_prefix(1);
  }
  record.fault_ = concat("line ", record.line_, " has more than the limit of ", Record::max_cells, " columns");
}

// Reads past the closing quote, which a comment need not have.
void Records::append_quoted(Record& record) {
  const Place place{lines_.number(), record.size() + 1};
  while (true) {
    const size_t quote = rest_.find('"');
    record.text_ += rest_.substr(0, quote);
    if (quote != std::string_view::npos) {
      rest_.remove_prefix(quote + 1);
      if (!consume(rest_, "\"")) return;
      record.text_ += '"';
    } else if (!record.has_comment_mark_ && record.text_.size() <= Lines::max_bytes && lines_.next(rest_)) {
      record.text_ += '\n';
    } else {
      record.fault_ = concat(place, ": the quote that opens here does not close",
                             record.text_.size() > Lines::max_bytes ? " within the limit of a row's size" : "");
      rest_ = {};
      return;
    }
  }
}

void Records::skip_padding() {
  while (const size_t bytes = padding_at_start(rest_)) {
    if (separator_ != ' ' && rest_.front() == separator_) return;
    rest_.remove_prefix(bytes);
  }
}

std::string_view Records::take_to_separator() {
  const char other = separator_ == ' ' ? '\t' : separator_;
  const size_t length =
      std::ranges::find_if(rest_, [&](char c) { return c == separator_ || c == other; }) - rest_.begin();
  return std::exchange(rest_, rest_.substr(length)).substr(0, length);
}

}  // namespace kiln::detail::csv
