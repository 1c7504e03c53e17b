// A table is read in two passes. The first checks every cell, and settles the decimal mark, the columns' types and
// the number of rows. The second fills the tensors, so the text is never in memory as a whole.
#include <algorithm>
#include <cmath>
#include <map>

#include "layout.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/text.h"
#include "survey.h"

namespace kiln::detail::csv {
namespace {

io::TableOptions checked(const io::TableOptions& options) {
  require(options.decimal.value_or('.') == '.' || options.decimal == ',', "the option decimal must be '.' or ','");
  const char separator = options.separator.value_or('\t');
  require(separator == '\t' || (separator >= ' ' && separator <= '~' && separator != '"'),
          "the option separator must be a tab, a space or a visible ASCII character other than a quote");
  require(!options.encoding || !options.encoding->empty(), "the option encoding is empty");
  require(options.skip_lines.value_or(0) >= 0, "the option skip_lines is negative");
  require(options.max_rows.value_or(0) >= 0, "the option max_rows is negative");
  return options;
}

bool is_total(std::string_view cell) {
  if (cell.empty() || is_digit(cell.front())) return false;
  const std::string word = lower_case(cell.substr(0, cell.find(':')));
  return word == "total" || word == "totals" || word == "grand total" || word == "sum";
}

class TableReader {
 public:
  /// Makes the first pass, over the columns that `names` lists if it lists any.
  TableReader(InputFile& file, const io::TableOptions& options, const std::vector<std::string>& names = {})
      : file_(file), options_(checked(options)), layout_(find_layout(file, options)) {
    std::vector<bool> is_skipped = listed_in(options.skip_columns, "skip_columns");
    const std::vector<bool> is_text = listed_in(options.text_columns, "text_columns");
    if (layout_.has_index) is_skipped[0] = true;
    std::vector<std::string> offered;
    for (size_t i = 0; i < layout_.names.size(); ++i) {
      if (!is_skipped[i]) offered.push_back(layout_.names[i]);
    }
    require(!offered.empty(), "the options leave no column");
    const std::set<std::string> picked =
        pick(has_header() ? offered : std::vector<std::string>{Format::unnamed}, names);
    for (size_t i = 0; i < layout_.names.size(); ++i) {
      if (!is_skipped[i] && (!has_header() || picked.contains(layout_.names[i])))
        columns_.push_back({i, ColumnSurvey(layout_.names[i], is_text[i])});
    }
    survey();
  }

  bool has_header() const { return layout_.has_header; }

  /// For a caller who gets no class names, and so cannot tell that a column was text. Follows the second pass.
  void refuse_unlikely_classes() const {
    for (const Column& column : columns_) column.survey.refuse_amounts();
    const Column& first = columns_.front();
    const bool is_prose = first.survey.is_text() && 2 * std::ssize(first.classes) > rows_ + 1;
    require(layout_.names.size() > 1 || first.survey.is_declared_text() || (rows_ > 0 && !is_prose),
            "the file is lines of text with no column of numbers; set the option separator if it has columns, or ",
            "text_columns if each line names a class");
  }

  io::Table read_columns() {
    io::Table table;
    for (Column& column : columns_) {
      column.dtype = column.survey.dtype(decimal_);
      const Tensor values = empty({rows_}, {.dtype = column.dtype});
      column.values = values.raw_data();
      table.columns.push_back({column.survey.name(), static_cast<int64_t>(column.cell + 1), values, {}});
    }
    fill(1);
    for (size_t i = 0; i < columns_.size(); ++i) table.columns[i].classes = keys_of(columns_[i].classes);
    return table;
  }

  /// What `Table::to_tensor` would give, without the columns in between.
  Tensor read_matrix() {
    const bool needs_f64 = std::ranges::any_of(columns_, [&](const Column& column) {
      return column.survey.dtype(decimal_) == DType::f64 || column.survey.has_missing();
    });
    Tensor matrix = empty({rows_, std::ssize(columns_)}, {.dtype = needs_f64 ? DType::f64 : DType::i64});
    for (size_t i = 0; i < columns_.size() && rows_ > 0; ++i) {
      columns_[i].dtype = matrix.dtype();
      columns_[i].values = static_cast<std::byte*>(matrix.raw_data()) + i * size_of(matrix.dtype());
    }
    fill(std::ssize(columns_));
    return matrix;
  }

 private:
  struct Column {
    size_t cell;
    ColumnSurvey survey;
    DType dtype = DType::f64;
    void* values = nullptr;
    std::map<std::string, int64_t, std::less<>> classes = {};  // numbered as they first come

    template <class Value>
    void put(int64_t index, Value value) const {
      if (dtype == DType::f64) static_cast<double*>(values)[index] = static_cast<double>(value);
      if (dtype == DType::i64) static_cast<int64_t*>(values)[index] = static_cast<int64_t>(value);
      if (dtype == DType::boolean) static_cast<bool*>(values)[index] = static_cast<bool>(value);
    }

    // Numbers the classes anew, in the order of their names.
    template <class Value>
    void sort_classes(int64_t rows, int64_t stride) const {
      std::vector<Value> sorted(classes.size());
      Value next = 0;
      for (const auto& entry : classes) sorted[entry.second] = next++;
      for (int64_t row = 0; row < rows; ++row) {
        Value& value = static_cast<Value*>(values)[row * stride];
        if (value >= 0) value = sorted[static_cast<size_t>(value)];
      }
    }
  };

  std::vector<bool> listed_in(const std::vector<std::string>& list, const char* option) const {
    const std::vector<std::string>& names = layout_.names;
    std::vector<bool> is_listed(names.size());
    for (const std::string& name : list) {
      auto index = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
      if (index == names.size() && std::ranges::all_of(name, is_digit)) index = whole_value(name, '.').value_or(0) - 1;
      if (index >= names.size())
        fail("the option ", option, " lists ", excerpt(name), ", but the columns are ", list_of(names));
      is_listed[index] = true;
    }
    return is_listed;
  }

  template <class Visit>
  void for_each_row(const Visit& visit) {
    Records records(file_, options_, layout_.separator, layout_.first_line - 1);
    Record row;
    int64_t blank_line = 0;
    for (int64_t left = options_.max_rows.value_or(INT64_MAX); left > 0 && records.next(row);) {
      if (row.is_empty()) {
        if (!row.fits(layout_.names.size()) || options_.empty_rows == false) continue;
        // In a table of one column, an empty row is a blank line. Those at the file's end are no rows.
        if (row.size() == 1 && !options_.empty_rows) {
          blank_line = blank_line == 0 ? row.line() : blank_line;
          continue;
        }
      }
      if (layout_.is_comment(row, options_)) continue;
      require(blank_line == 0, "line ", blank_line,
              " is blank, which in a table of one column may be a missing value; ",
              "set the option empty_rows to true to keep such rows, or to false to leave them out");
      layout_.check(row);
      visit(row);
      --left;
    }
  }

  // Empty rows among the others are kept. At the table's edge, they may not belong to it.
  void refuse_empty_rows(int64_t line) const {
    require(
        options_.empty_rows.has_value(), "line ", line, " has only separators: it may be a row of missing values, or ",
        "a spreadsheet's margin; set the option empty_rows to true to keep such rows, or to false to leave them out");
  }

  void survey() {
    Example total;
    std::set<std::string> totals;  // one that comes twice is a class
    int64_t empty_end = 0;         // the first of the empty rows that end the table
    for_each_row([&](const Record& row) {
      total = {};
      if (is_total(row[0]) && totals.emplace(row[0]).second) total.keep_first(row.place(0), row[0]);
      empty_end = !row.is_empty() ? 0 : empty_end == 0 ? row.line() : empty_end;
      const bool is_below_title = rows_ == 0 && !has_header() && layout_.first_line > 1 && !options_.skip_lines;
      if (is_below_title && row.is_empty()) refuse_empty_rows(row.line());
      ++rows_;
      for (Column& column : columns_) column.survey.add(row, column.cell, options_.missing);
    });
    require(!total || rows_ < 3 || options_.max_rows, total, " may start a row of totals; set the option max_rows to ",
            rows_ - 1, " to leave it out, or to ", rows_, " to keep it");
    if (empty_end != 0 && !options_.max_rows) refuse_empty_rows(empty_end);

    DecimalSurvey decimals;
    for (Column& column : columns_) {
      column.survey.settle(layout_.has_bare_number);
      if (!column.survey.is_text()) decimals.merge(column.survey.decimals());
    }
    decimal_ = decimals.mark(options_.decimal, layout_.separator);
  }

  // The second pass. A column's values lie `stride` elements apart.
  void fill(int64_t stride) {
    int64_t index = 0;
    for_each_row([&](const Record& row) {
      require(index < rows_, "the file changed while it was read");
      for (Column& column : columns_) store(column, row, index * stride);
      ++index;
    });
    require(index == rows_, "the file changed while it was read");
    for (const Column& column : columns_) {
      if (!column.survey.is_text()) continue;
      column.dtype == DType::f64 ? column.sort_classes<double>(rows_, stride)
                                 : column.sort_classes<int64_t>(rows_, stride);
    }
  }

  void store(Column& column, const Record& row, int64_t index) const {
    const std::string_view cell = row[column.cell];
    const bool is_missing = cell.empty() || std::ranges::find(options_.missing, cell) != options_.missing.end();
    if (column.survey.is_text()) {
      if (is_missing || (column.survey.is_missing_unless_quoted() && !row.is_quoted(column.cell)))
        return column.dtype == DType::f64 ? column.put(index, NAN) : column.put(index, -1);
      auto found = column.classes.find(cell);
      if (found == column.classes.end()) found = column.classes.emplace(cell, std::ssize(column.classes)).first;
      return column.put(index, found->second);
    }
    const auto check = [&](bool holds, const char* fault) {
      if (holds) return;
      fail(row.place(column.cell), ": ", excerpt(cell), fault, "; list column ", excerpt(column.survey.name()),
           " in the option text_columns or skip_columns");
    };
    if (!is_missing && column.survey.is_whole(decimal_) && is_digit(cell.back())) {
      const std::optional<int64_t> whole = whole_value(cell, decimal_);
      check(whole.has_value(), " does not fit in i64, kiln's widest integer");
      check(is_exact_in_f64(*whole) || column.dtype == DType::i64,
            " would be rounded in f64, which fractions or missing cells call for");
      if (column.dtype == DType::i64) return column.put(index, *whole);
    }
    const std::optional<double> real = is_missing ? std::nan("") : real_value(cell, decimal_);
    check(real.has_value(), " is too large for f64");
    column.dtype == DType::f64 ? column.put(index, *real) : column.put(index, *real != 0);
  }

  InputFile& file_;
  io::TableOptions options_;
  Layout layout_;
  std::vector<Column> columns_;
  int64_t rows_ = 0;
  char decimal_ = '.';
};

Tensor read_matrix(InputFile& file, const io::TableOptions& options) {
  TableReader reader(file, options);
  Tensor matrix = reader.read_matrix();
  reader.refuse_unlikely_classes();
  return matrix;
}

StateDict read_named(InputFile& file, const io::LoadOptions& options) {
  TableReader reader(file, options.table, options.names);
  StateDict arrays;
  if (reader.has_header()) {
    for (const io::Column& column : reader.read_columns().columns) arrays[column.name] = column.values;
  } else {
    arrays[Format::unnamed] = reader.read_matrix();
  }
  reader.refuse_unlikely_classes();
  return arrays;
}

}  // namespace
}  // namespace kiln::detail::csv

constinit const kiln::detail::Format kiln::detail::table_format{
    .name = "CSV or TSV", .recognises = csv::is_text, .read = csv::read_named, .read_one = csv::read_matrix};

namespace kiln::io {

Table load_table(const std::string& path, const TableOptions& options) {
  return detail::on_file("io::load_table", path, [&] {
    detail::InputFile file(path);
    const detail::Format& format = format_of(file, options);
    require(&format == &detail::table_format, "the file is no table, but starts as ", format.name,
            " does; io::load reads that format");
    return detail::csv::TableReader(file, options).read_columns();
  });
}

}  // namespace kiln::io
