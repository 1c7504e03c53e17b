// A table is read in two passes. The first checks every cell, and settles the decimal mark, the columns' types and
// the number of rows. The second fills the tensors, so the text is never in memory as a whole.
#include <algorithm>
#include <cmath>

#include "layout.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/text.h"
#include "survey.h"

namespace kiln::detail::csv {
namespace {

void check_options(const io::TableOptions& options) {
  require(options.decimal.value_or('.') == '.' || options.decimal == ',', "the option decimal must be '.' or ','");
  const char separator = options.separator.value_or('\t');
  require(separator == '\t' || (separator >= ' ' && separator <= '~' && separator != '"'),
          "the option separator must be a tab, a space or a visible ASCII character other than a quote");
  require(options.skip_lines.value_or(0) >= 0, "the option skip_lines is negative");
  require(options.max_rows.value_or(0) >= 0, "the option max_rows is negative");
}

bool is_total(std::string_view cell) {
  if (cell.empty() || is_digit(cell.front())) return false;
  const std::string word = lower_case(cell.substr(0, cell.find(':')));
  return word == "total" || word == "totals" || word == "grand total" || word == "sum";
}

class TableReader {
 public:
  /// Makes the first pass.
  TableReader(InputFile& file, const io::TableOptions& options)
      : file_(file), options_(options), layout_(find_layout(file, options)) {
    const std::vector<bool> is_skipped = listed_in(options.skip_columns, "skip_columns");
    const std::vector<bool> is_text = listed_in(options.text_columns, "text_columns");
    for (size_t i = layout_.has_index ? 1 : 0; i < layout_.names.size(); ++i) {
      if (!is_skipped[i]) columns_.push_back({i, ColumnSurvey(layout_.names[i], is_text[i])});
    }
    require(!columns_.empty(), "the options leave no column");
    survey();
  }

  bool has_header() const { return layout_.has_header; }

  /// For a caller who gets no class names, and so cannot tell that a column was text.
  void require_numbers() const {
    for (const Column& column : columns_) column.survey.require_numbers_or_classes();
    const bool has_numbers =
        std::ranges::any_of(columns_, [](const Column& column) { return !column.survey.is_text(); });
    require(rows_ > 0 ? has_numbers : columns_.size() > 1,
            "the file is text with no column of numbers; io::load_table reads a table of class names");
  }

  io::Table read_columns() {
    io::Table table;
    for (Column& column : columns_) {
      column.dtype = column.survey.dtype(decimal_);
      const Tensor values = empty({rows_}, {.dtype = column.dtype});
      column.values = values.raw_data();
      table.columns.push_back(
          {column.survey.name(), static_cast<int64_t>(column.cell + 1), values, column.survey.number_classes()});
    }
    fill(1);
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
      columns_[i].survey.number_classes();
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

    template <class Value>
    void put(int64_t index, Value value) const {
      if (dtype == DType::f64) static_cast<double*>(values)[index] = static_cast<double>(value);
      if (dtype == DType::i64) static_cast<int64_t*>(values)[index] = static_cast<int64_t>(value);
      if (dtype == DType::boolean) static_cast<bool*>(values)[index] = static_cast<bool>(value);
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

  // A line such as "#note" is a comment too, unless it can be a row: "#ff0000,1,2" is one.
  bool is_remark(const Record& row) const {
    if (!row[0].starts_with('#') || row.is_quoted(0) || !row.fault().empty()) return false;
    return !row.fits(layout_.names.size());
  }

  template <class Visit>
  void for_each_row(const Visit& visit) {
    Records records(file_, layout_.separator, layout_.first_line - 1);
    Record row;
    for (int64_t left = options_.max_rows.value_or(INT64_MAX); left > 0 && records.next(row);) {
      if (row.is_comment() || is_remark(row)) continue;
      layout_.check(row);
      visit(row);
      --left;
    }
  }

  void survey() {
    DecimalSurvey decimals;
    Example total;
    for_each_row([&](const Record& row) {
      total = {};
      if (is_total(row[0]) && !columns_.front().survey.has_class(row[0])) total.keep_first(row.place(0), row[0]);
      ++rows_;
      for (Column& column : columns_)
        column.survey.add(row[column.cell], row.place(column.cell), options_.missing, decimals);
    });
    require(!total || rows_ < 3 || options_.max_rows, total.place, ": ", total.text,
            " may start a row of totals; set the option max_rows to ", rows_ - 1, " to leave it out, or to ", rows_,
            " to keep it");
    decimal_ = decimals.mark(options_.decimal, layout_.separator);
  }

  // The second pass. A column's values lie `stride` elements apart.
  void fill(int64_t stride) {
    int64_t index = 0;
    for_each_row([&](const Record& row) {
      require(index < rows_, "the file changed while it was read");
      for (const Column& column : columns_) store(column, row, index * stride);
      ++index;
    });
    require(index == rows_, "the file changed while it was read");
  }

  void store(const Column& column, const Record& row, int64_t index) const {
    const std::string_view cell = row[column.cell];
    if (column.survey.is_text()) {
      const int64_t number = column.survey.class_of(cell);
      return number < 0 && column.dtype == DType::f64 ? column.put(index, NAN) : column.put(index, number);
    }
    const auto check = [&](bool holds, const char* fault) {
      if (holds) return;
      fail(row.place(column.cell), ": ", excerpt(cell), fault, "; list column ", excerpt(column.survey.name()),
           " in the option text_columns or skip_columns");
    };
    const bool is_missing = cell.empty() || std::ranges::find(options_.missing, cell) != options_.missing.end();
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

Tensor read_matrix(InputFile& file) {
  TableReader reader(file, {});
  reader.require_numbers();
  return reader.read_matrix();
}

StateDict read_arrays(InputFile& file) {
  TableReader reader(file, {});
  reader.require_numbers();
  if (!reader.has_header()) return {{Format::unnamed, reader.read_matrix()}};
  StateDict arrays;
  for (const io::Column& column : reader.read_columns().columns) arrays[column.name] = column.values;
  return arrays;
}

}  // namespace
}  // namespace kiln::detail::csv

constinit const kiln::detail::Format kiln::detail::table_format{
    .name = "CSV or TSV", .recognises = csv::is_text, .read = csv::read_arrays, .read_one = csv::read_matrix};

namespace kiln::io {

Table load_table(const std::string& path, const TableOptions& options) {
  return detail::on_file("io::load_table", path, [&] {
    detail::csv::check_options(options);
    detail::InputFile file(path);
    const detail::Format& format = format_of(file);
    require(&format == &detail::table_format, "the file's format is ", format.name, ", which io::load reads");
    return detail::csv::TableReader(file, options).read_columns();
  });
}

}  // namespace kiln::io
