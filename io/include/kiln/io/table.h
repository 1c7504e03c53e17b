#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kiln/tensor.h"

namespace kiln::io {

/// How a table is read. What is left unset, but for the encoding, is found from the content.
/// A column is given by its name, or else by its number in the file, from "1".
struct TableOptions {
  std::optional<char> separator = {};          ///< ' ' stands for any run of spaces and tabs.
  std::optional<char> decimal = {};            ///< '.' or ','. The other then groups thousands.
  std::optional<int64_t> skip_lines = {};      ///< The number of lines above the header, or the first row.
  std::optional<int64_t> max_rows = {};        ///< Stop after so many rows, as above a total or a note.
  std::optional<bool> header = {};             ///< Whether the first row holds the columns' names.
  std::optional<bool> index_column = {};       ///< Whether the first column only labels the rows, and is left out.
  std::vector<std::string> missing = {};       ///< More spellings of a missing cell, such as "-999".
  std::vector<std::string> text_columns = {};  ///< Columns of class names, whatever they look like.
  std::vector<std::string> skip_columns = {};  ///< Columns to leave out.
  std::optional<std::string> encoding = {};    ///< As iconv names it, such as "CP1250" or "UTF-16"; else UTF-8.
  std::optional<bool> comments = {};           ///< Whether a line that starts with # is a comment, or cells.
  std::optional<bool> empty_rows = {};         ///< Whether a row of only empty cells is kept, as missing values.

  bool operator==(const TableOptions&) const = default;
};

/// One column of a table.
struct Column {
  /// From the header; where that gives none, its number.
  std::string name;
  /// Its place in the file, from 1, counting the columns that were left out.
  int64_t number = 0;
  /// [rows], on the CPU. Whole numbers are i64, true and false are bool, and other numbers are f64, as is any of
  /// these with a missing cell, which is NaN. Text is i64: an index into `classes`, or -1 where it is missing.
  Tensor values;
  /// The distinct texts, in UTF-8 and sorted by their bytes. Empty unless the column is text.
  std::vector<std::string> classes = {};

  /// Whether `values` are indices into `classes`.
  bool is_text() const { return !classes.empty(); }
};

/// The content of a CSV or TSV file. Its columns have distinct names and equal lengths.
struct Table {
  std::vector<Column> columns;

  /// The length of each column.
  int64_t rows() const { return columns.empty() ? 0 : columns.front().values.numel(); }
  /// The column of this name, or else of this number; an error that lists the names if there is none.
  const Column& column(const std::string& name) const;
  /// [rows, columns]: i64 if that holds every cell, else f64 with NaN for what is missing. Text gives its index.
  /// An error if f64 would round a whole number.
  Tensor to_tensor() const;
};

/// Reads a table of text, gzipped or not. What is ambiguous or wrong is an error that gives the line and column,
/// and the option that settles it.
Table load_table(const std::string& path, const TableOptions& options = {});

/// Writes a table as CSV in UTF-8, or with tabs if `path` ends in ".tsv", whole or not at all. A column's values may
/// have any dtype and device, and no digit is lost. A name or class that would not be read back as it is, such as an
/// empty one, is an error.
void save_table(const std::string& path, const Table& table);

}  // namespace kiln::io
