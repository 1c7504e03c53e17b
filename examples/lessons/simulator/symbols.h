#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace simulator {

/// A function or variable of this program.
struct Symbol {
  uintptr_t start;
  size_t bytes;
  std::string name;  ///< As the source has it, with no scope or parameters.
};

/// Every `__shared__` variable. A plain compiler tells their sizes only to the program's symbol table.
const std::vector<Symbol>& shared_variables();

std::string kernel_name(const void* kernel);

/// Whether this is in the program's code or read-only data, as a table of constants is.
bool is_constant(uintptr_t address);

/// An address of the program's code, as tools that read its file know it.
uintptr_t address_in_file(uintptr_t address);

}  // namespace simulator
