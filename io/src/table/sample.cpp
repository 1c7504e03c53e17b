#include <algorithm>
#include <map>
#include <tuple>

#include "cell.h"
#include "layout.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

constexpr size_t most_rows = 1000;
constexpr size_t least_rows = 8;
constexpr size_t enough_bytes = size_t{1} << 20;

// A space inside may be the true separator, as in "100 200".
bool is_plain_number(std::string_view cell) { return cell.find(' ') == std::string_view::npos && number_form(cell); }

bool has_joined_cells(const Record& row) {
  for (size_t i = 0; i < row.size(); ++i) {
    if (!row.is_quoted(i) && row[i].find_first_of(",;|") != std::string_view::npos && !is_plain_number(row[i]))
      return true;
  }
  return false;
}

// Rows with numbers decide, if there are any, since titles and notes may outnumber them.
size_t common_width(const std::vector<Record>& rows) {
  std::map<size_t, std::pair<size_t, size_t>> votes;
  for (const Record& row : rows) {
    votes[row.size()].first += row.count(is_plain_number) > 0 ? 1 : 0;
    votes[row.size()].second += 1;
  }
  const auto common =
      std::max_element(votes.rbegin(), votes.rend(), [](auto& a, auto& b) { return a.second < b.second; });
  size_t used = 1;
  for (const Record& row : rows) used = std::max(used, row.size() <= common->first ? row.used_size() : 0);
  return used;
}

// With no rows, a comment may still hold the names.
std::vector<Record> comment_as_rows(const Sample& sample) {
  return sample.comment ? std::vector{sample.comment->without_mark(sample.separator)} : std::vector<Record>();
}

Sample sample_with(InputFile& file, const io::TableOptions& options, char separator, int64_t skip_lines) {
  Sample sample{separator, skip_lines + 1};
  Records records(file, options, separator, skip_lines);
  size_t bytes = 0;
  Record record;
  while (sample.rows.size() < (bytes < enough_bytes ? most_rows : least_rows) && records.next(record)) {
    if (record.has_comment_mark() && sample.rows.empty() && !record.without_mark(separator).is_empty())
      sample.comment = record;
    if (record.has_comment_mark() || record.is_empty()) continue;
    bytes += record.bytes();
    sample.rows.push_back(record);
    if (record.size() == Record::max_cells) break;
  }
  sample.width = sample.rows.empty() ? common_width(comment_as_rows(sample)) : common_width(sample.rows);
  return sample;
}

// Counted over the rows that have the sample's width.
struct Score {
  size_t numbers = 0, rows = 0, texts = 0;
  size_t joined = 0;  // rows in which a text still holds a usual separator

  explicit Score(const Sample& sample) {
    const std::vector<Record> comment = comment_as_rows(sample);
    for (const Record& row : sample.rows.empty() ? comment : sample.rows) {
      if (sample.width == 1 || !row.fits(sample.width) || !row.fault().empty()) continue;
      const size_t count = row.count(is_plain_number);
      numbers += count;
      rows += 1;
      texts += row.filled_size() - count;
      joined += has_joined_cells(row) ? 1 : 0;
    }
  }

  bool beats(const Score& other) const { return std::tie(numbers, rows) > std::tie(other.numbers, other.rows); }
  // Spaces also split names and dates, so they must be worse in no way, and clearly better in one.
  bool clearly_beats(const Score& other) const {
    if (other.rows == 0) return numbers > 0;
    if (numbers == 0 || numbers < other.numbers || rows < other.rows || 2 * joined > rows) return false;
    return texts * other.rows < other.texts * rows || (rows > other.rows && numbers > other.numbers);
  }
};

// Cells that are all in quotes show what separates them, whatever the texts below them hold.
bool fits_quoted_header(const Sample& sample) {
  if (sample.rows.empty() || sample.width == 1) return false;
  const Record& header = sample.rows.front();
  for (size_t i = 0; i < header.size(); ++i) {
    if (!header.is_quoted(i)) return false;
  }
  return std::ranges::all_of(sample.rows,
                             [&](const Record& row) { return row.size() == header.size() && row.fault().empty(); });
}

// Excel's way to name the separator: a first line such as "sep=;".
std::optional<char> declared_separator(InputFile& file, const io::TableOptions& options) {
  std::string_view line;
  Lines lines(file, options.encoding.value_or("UTF-8"));
  if (!lines.next(line)) return std::nullopt;
  consume(line, "\"");
  if (line.size() < 5 || lower_case(line.substr(0, 4)) != "sep=") return std::nullopt;
  const bool is_alone = line.find_first_not_of(std::string{line[4], '"', ' '}, 5) == std::string_view::npos;
  return is_alone ? std::optional(line[4]) : std::nullopt;
}

}  // namespace

Sample take_sample(InputFile& file, const io::TableOptions& options) {
  const std::optional<char> declared = declared_separator(file, options);
  const int64_t skip_lines = std::clamp<int64_t>(options.skip_lines.value_or(0), declared ? 1 : 0, INT64_MAX - 1);
  if (options.separator || declared)
    return sample_with(file, options, options.separator ? *options.separator : *declared, skip_lines);

  // A tie goes to the first, which is the less likely to be part of a cell.
  const std::string_view separators = options.decimal == ',' ? "\t;|" : "\t;|,";
  std::optional<Sample> best;
  for (const char separator : separators) {
    Sample sample = sample_with(file, options, separator, skip_lines);
    if (fits_quoted_header(sample)) return sample;
    const bool has_no_better = separator == separators.back() && Score(*best).rows == 0;
    if (!best || has_no_better || Score(sample).beats(Score(*best))) best = std::move(sample);
  }
  Sample spaced = sample_with(file, options, ' ', skip_lines);
  const bool is_too_wide = !spaced.rows.empty() && spaced.rows.back().size() == Record::max_cells && best->width == 1;
  return is_too_wide || Score(spaced).clearly_beats(Score(*best)) ? std::move(spaced) : std::move(*best);
}

}  // namespace kiln::detail::csv
