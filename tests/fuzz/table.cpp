// Tables. An input's first four bytes choose the options, with zeros for none, and the rest is the file.
#include <algorithm>
#include <cstring>
#include <iomanip>
#include <set>

#include "io/src/text.h"
#include "target.h"

namespace kiln::test::fuzz {
namespace {

constexpr size_t option_bytes = 4;

io::TableOptions options_from(const std::string& input) {
  uint32_t bits = 0;
  std::memcpy(&bits, input.data(), option_bytes);
  const auto take = [&](int count) { return std::exchange(bits, bits >> count) & ((1U << count) - 1); };
  const Texts columns{"1", "2", "x"};
  io::TableOptions options;
  if (const uint32_t choice = take(3)) options.separator = ",;\t| :1"[choice - 1];
  if (const uint32_t choice = take(2)) options.decimal = choice == 1 ? ',' : '.';
  if (const uint32_t choice = take(2)) options.skip_lines = choice - 1;
  if (const uint32_t choice = take(3)) options.max_rows = choice - 1;
  if (const uint32_t choice = take(2)) options.header = choice == 1;
  if (const uint32_t choice = take(2)) options.index_column = choice == 1;
  if (const uint32_t choice = take(2)) options.missing = {Texts{"-", "0", "a"}[choice - 1]};
  if (const uint32_t choice = take(2)) options.text_columns = {columns[choice - 1]};
  if (const uint32_t choice = take(2)) options.skip_columns = {columns[choice - 1]};
  if (const uint32_t choice = take(2)) options.comments = choice == 1;
  if (const uint32_t choice = take(2)) options.empty_rows = choice == 1;
  if (const uint32_t choice = take(2)) options.encoding = Texts{"CP1252", "UTF-16", "SHIFT_JIS"}[choice - 1];
  return options;
}

bool have_same_values(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  return is_floating(a.dtype()) ? is_close(a, b, 0) : has_same_bits(a, b);
}

void check_columns(const io::Table& table) {
  std::set<std::string> names;
  for (const io::Column& column : table.columns) {
    check(detail::is_utf8(column.name) && names.insert(column.name).second, "the names are distinct, and UTF-8");
    check(column.values.shape() == Shape{table.rows()}, "the columns are equally long");
    if (!column.is_text()) continue;
    check(std::ranges::is_sorted(column.classes) && std::ranges::all_of(column.classes, detail::is_utf8),
          "the classes are sorted, and UTF-8");
    for (const int64_t index : column.values.to_vector<int64_t>())
      check(index >= -1 && index < std::ssize(column.classes), "a text's index names a class");
  }
}

std::string cell_of(const io::Column& column, int64_t row) {
  std::ostringstream out;
  const Tensor value = column.values[row];
  if (column.is_text()) {
    if (value.item<int64_t>() >= 0) out << std::quoted(column.classes[value.item<int64_t>()], '"', '"');
  } else if (value.dtype() == DType::f64) {
    out << std::scientific << std::setprecision(17) << value.item<double>();
  } else if (value.dtype() == DType::boolean) {
    out << std::boolalpha << value.item<bool>();
  } else {
    out << value.item<int64_t>();
  }
  return out.str();
}

// The rows are numbered, so that none is blank, and the header is padded, so that the file starts as text does.
void check_round_trip(const io::Table& table) {
  io::TableOptions options{',', '.', 0, table.rows(), true, true};
  std::string text = "row" + std::string(256, ' ');
  for (const io::Column& column : table.columns) {
    const std::string name = "c" + std::to_string(column.number);
    text.append(",").append(name);
    if (column.is_text()) options.text_columns.push_back(name);
  }
  for (int64_t row = 0; row < table.rows(); ++row) {
    text.append("\n").append(std::to_string(row));
    for (const io::Column& column : table.columns) text.append(",").append(cell_of(column, row));
  }
  const io::Table copy = io::load_table(scratch().file(text, "copy"), options);
  check(copy.columns.size() == table.columns.size(), "the columns come back");
  for (size_t i = 0; i < copy.columns.size(); ++i) {
    check(copy.columns[i].classes == table.columns[i].classes, "the classes come back");
    check(have_same_values(copy.columns[i].values, table.columns[i].values), "the values come back");
  }
}

// At a line's end inside quotes, this is dropped each time that the file is read.
bool holds_end_of_file(const io::Column& column) {
  return std::ranges::any_of(column.classes, [](const std::string& name) { return name.find('\x1a') != name.npos; });
}

Texts seeds() {
  const std::string none(option_bytes, '\0');
  return {none + "x,y,kind\n1,2.5,a\n2,-1e3,\"b,\"\"c\"\"\n d\"\n3,NA,\n",
          none + "\xEF\xBB\xBFHarvest\r\n\r\nx;y;\r\n0,18;1.234,5;\r\n0,05;inf;\r\n",
          none + "# x y\n1.5 2\n3.0D+01 4\n",
          bytes({0, 0, 0, 1}) + "sep=|\n|x|x\n0|true|caf\xE9\n1|false|tea\n",
          none + "\"x\" \"y\"\n\"1\" 1 2\n\"2\" 3 4\n",
          bytes({0, 0, 0, 2}) + utf16(u"\uFEFFx\ty\n1\t\U0001F600\n2\t\u00E9\n", false),
          none + "0,1,code\n0.5,1.5,A/5 21\n,,\n2.5,3.5,1138\n# note\n4.5,5.5,PC 17\n",
          none + gzipped("1,2\n3,4\n"),
          bytes({0x81, 0x45, 0x00, 0x00}) + "x,y\n1,-\n2,9007199254740992\nTotal,3\n"};
}

bool run(const std::string& input) {
  if (input.size() < option_bytes) return false;
  const std::string path = scratch().file(input.substr(option_bytes));
  io::Table table;
  if (!accepts(path, [&] { table = io::load_table(path, options_from(input)); })) return false;
  check_columns(table);
  if (std::ranges::none_of(table.columns, holds_end_of_file)) check_round_trip(table);
  Tensor matrix;
  if (input.starts_with(std::string(option_bytes, '\0')) && accepts(path, [&] { matrix = io::load_tensor(path); }))
    check(have_same_values(matrix, table.to_tensor()), "load_tensor gives what to_tensor does");
  return true;
}

}  // namespace

constinit const Target table_target{
    "table", seeds,
    "\"\" \r\n sep= # Total NaN #N/A true -inf 1,234 1.234 1'000 1e999 1e-999 1.5D+03 9223372036854775808 2020 $ % "
    "Unnamed: x.1 \xEF\xBB\xBF \xFF\xFE \xFE\xFF \u00A0 \u2212 \u202F",
    run};

}  // namespace kiln::test::fuzz
