#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace bench {

using Table = std::vector<std::vector<std::string>>;

std::string fixed(double value, int decimals);

/// Adds an item to a list in words.
void append(std::string& list, const char* separator, const std::string& item);

/// Each row is a name, then `numbers` cells that are set to the right, and then text. A row of two cells is a name and
/// a message, which runs across the columns.
void print_table(std::ostream& out, const Table& rows, size_t numbers);

}  // namespace bench
