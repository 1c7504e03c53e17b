// A log's numbers as CSV, with a row for each point.
#include <algorithm>
#include <charconv>
#include <istream>

#include "log_format.h"
#include "src/table/cell.h"

namespace kiln::detail {
namespace {

std::string scalars_header() { return "step,tag,value,wall_time\n"; }

std::string row_of(const LogPoint& point) {
  if (!point.png.empty()) return {};
  return std::to_string(point.step) + ',' + csv::text_cell(point.tag) + ',' + csv::real_cell(point.value) + ',' +
         csv::real_cell(point.wall_time) + '\n';
}

// The cell that starts the text. Another program that has saved the file may have dropped its quotes.
std::string first_cell(std::string_view text) {
  if (!text.starts_with('"')) return std::string(text.substr(0, text.find(',')));
  std::string cell;
  for (size_t i = 1; i < text.size(); ++i) {
    if (text.substr(i).starts_with("\"\"")) {
      ++i;
    } else if (text[i] == '"') {
      break;
    }
    cell += text[i];
  }
  return cell;
}

// A row ends at the first line break that is outside quotes.
bool read_row(std::istream& file, LogRecord& record) {
  record = {};
  std::ptrdiff_t quotes = 0;
  do {
    std::string line;
    if (!std::getline(file, line) || file.eof()) return false;
    quotes += std::ranges::count(line, '"');
    record.bytes.append(line) += '\n';
  } while (quotes % 2 != 0);
  const char* const end = record.bytes.data() + record.bytes.size();
  const auto [comma, error] = std::from_chars(record.bytes.data(), end, record.step);
  if (error == std::errc() && *comma == ',') record.tag = first_cell({comma + 1, end});
  return true;
}

}  // namespace

constinit const LogFormat scalars_csv_format{scalars_header, row_of, read_row};

}  // namespace kiln::detail
