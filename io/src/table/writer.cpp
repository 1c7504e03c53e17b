// Names and text are always in quotes, and numbers never, which is how `load_table` and R tell the two apart.
#include <algorithm>
#include <set>

#include "cell.h"
#include "records.h"
#include "src/atomic_file.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/stored_array.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

std::string checked_cell(const std::string& text, const char* what) {
  const auto is_control = [](uint8_t byte) { return byte < ' ' && byte != '\t' && byte != '\n'; };
  const auto check = [&](bool holds, const char* fault) {
    if (!holds) fail(what, ' ', excerpt(text), fault, ", so it would not be read back as it is");
  };
  check(!text.empty(), " is empty");
  check(is_utf8(text), " is not valid UTF-8");
  check(std::ranges::none_of(text, is_control) && text.find("\n\uFEFF") == std::string::npos,
        " holds a control character other than a tab or a line feed");
  check(trimmed(text).size() == text.size(), " starts or ends with a space");
  return text_cell(text);
}

class ColumnWriter {
 public:
  ColumnWriter(const io::Column& column, const io::Column& first) {
    require(column.values.defined(), "its values are undefined");
    require(column.values.rank() == 1, "its values must be [rows], but are ", column.values.shape());
    require(column.values.numel() == first.values.numel(), "it has ", column.values.numel(), " values, but column ",
            excerpt(first.name), " has ", first.values.numel());
    dtype_ = column.values.dtype();
    require(!column.is_text() || !is_floating(dtype_), "it has classes, so its values must be indices, not ", dtype_);
    values_ = elements_to_store(column.values, is_floating(dtype_) ? DType::f64 : DType::i64);
    elements_ = values_.raw_data();
    for (const std::string& name : column.classes) classes_.push_back(checked_cell(name, "the class"));
    if (classes_.empty()) return;
    for (int64_t row = 0; row < values_.numel(); ++row) {
      require(whole(row) >= -1 && whole(row) < std::ssize(classes_), "row ", row, " has the index ", whole(row),
              ", but there are ", classes_.size(), " classes");
    }
  }

  std::string cell(int64_t row) const {
    if (!classes_.empty()) return whole(row) < 0 ? "" : classes_[whole(row)];
    if (is_floating(dtype_)) return real_cell(static_cast<const double*>(elements_)[row]);
    if (dtype_ == DType::boolean) return whole(row) != 0 ? "True" : "False";
    return std::to_string(whole(row));
  }

 private:
  int64_t whole(int64_t row) const { return static_cast<const int64_t*>(elements_)[row]; }

  DType dtype_;
  Tensor values_;
  const void* elements_;
  std::vector<std::string> classes_;  // as cells
};

void write_table(const std::string& path, const io::Table& table) {
  refuse_other_extensions(path, {".csv", ".tsv", ".txt"});
  require(!table.columns.empty(), "the table has no column");
  const char separator = lower_case(path).ends_with(".tsv") ? '\t' : ',';
  std::string text;
  std::set<std::string> names;
  std::vector<ColumnWriter> columns;
  for (const io::Column& column : table.columns) {
    text.append(checked_cell(column.name, "the name")) += separator;
    require(names.insert(column.name).second, "two columns are called ", excerpt(column.name));
    with_prefix([&] { columns.emplace_back(column, table.columns.front()); }, "column ", excerpt(column.name), ": ");
  }
  text.back() = '\n';

  AtomicFile file(path);
  file.write(text);
  for (int64_t row = 0; row < table.rows(); ++row) {
    text.clear();
    for (const ColumnWriter& column : columns) text.append(column.cell(row)) += separator;
    text.back() = '\n';
    file.write(text == "\n" ? "\"\"\n" : std::string_view(text));  // readers pass over a blank line
  }
  file.commit();
}

}  // namespace
}  // namespace kiln::detail::csv

void kiln::io::save_table(const std::string& path, const Table& table) {
  detail::on_file("io::save_table", path, [&] { detail::csv::write_table(path, table); });
}
