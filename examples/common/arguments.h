#pragma once

#include <kiln/io/table.h>

#include <CLI/CLI.hpp>
#include <iostream>

namespace example {

/// Parses a command line, and tells whether to go on: after printing the help for --help, there is nothing to do.
inline bool parse_or_help(CLI::App& app, int argc, const char* const* argv) {
  try {
    app.parse(argc, argv);
    return true;
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return false;
  }
}

/// Adds a flag for each option of the table reader. Add these last.
inline void add_table_flags(CLI::App& app, kiln::io::TableOptions& reading) {
  app.option_defaults()->always_capture_default(false)->group("Where the file does not settle it");
  app.add_option("--separator", reading.separator, "One character; a space stands for any run of them");
  app.add_option("--decimal", reading.decimal, "A point or a comma");
  app.add_option("--skip-lines", reading.skip_lines, "Lines above the header");
  app.add_option("--max-rows", reading.max_rows, "Stop after so many rows");
  app.add_option("--header", reading.header, "true or false: whether the first row holds names");
  app.add_option("--index-column", reading.index_column, "true or false: whether the first column only labels rows");
  app.add_option("--missing", reading.missing, "More spellings of a missing cell")->take_all();
  app.add_option("--text-columns", reading.text_columns, "Columns of class names, whatever they look like")->take_all();
  app.add_option("--skip-columns", reading.skip_columns, "Columns to leave out, such as an id")->take_all();
  app.add_option("--encoding", reading.encoding, "If not UTF-8: such as CP1250 or UTF-16");
  app.add_option("--comments", reading.comments, "true or false: whether a line that starts with # is a comment");
  app.add_option("--empty-rows", reading.empty_rows, "true or false: whether a row of only empty cells is kept");
}

}  // namespace example
