#include "simulator/symbols.h"

#include <cxxabi.h>
#include <link.h>

#include <cstdlib>
#include <fstream>
#include <memory>

#include "simulator/launch.h"
#include "simulator/simulator.h"

extern "C" const char __executable_start[], __data_start[], edata[];  // from the linker

namespace simulator {
namespace {

template <class T>
std::vector<T> read(std::ifstream& file, size_t offset, size_t bytes) {
  std::vector<T> items(bytes / sizeof(T));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(items.data()), static_cast<std::streamsize>(bytes));
  if (!file) throw Fault("the simulator cannot read its own program, /proc/self/exe");
  return items;
}

/// "tile" from the mangled form of "(anonymous namespace)::product<4>(float*)::tile".
std::string plain_name(const char* mangled) {
  const std::unique_ptr<char, void (*)(void*)> full(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  std::string name;
  int depth = 0;
  for (const char* c = full ? full.get() : mangled; *c != 0; ++c) {
    if (*c == '(' || *c == '<') ++depth;
    if (depth == 0) name += *c;
    if (*c == ')' || *c == '>') --depth;
  }
  return name.substr(name.find_last_of(": ") + 1);
}

struct Table {
  std::vector<Elf64_Sym> symbols;
  std::vector<char> names;
  uintptr_t load_address = 0;

  Table() {
    std::ifstream file("/proc/self/exe", std::ios::binary);
    const Elf64_Ehdr header = read<Elf64_Ehdr>(file, 0, sizeof(Elf64_Ehdr))[0];
    const auto sections = read<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr& section : sections) {
      if (section.sh_type != SHT_SYMTAB) continue;
      symbols = read<Elf64_Sym>(file, section.sh_offset, section.sh_size);
      names = read<char>(file, sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
    }
    if (symbols.empty()) throw Fault("the simulator needs its program's symbols, but they have been stripped");
    if (header.e_type == ET_DYN) load_address = reinterpret_cast<uintptr_t>(__executable_start);
  }

  Symbol describe(const Elf64_Sym& symbol) const {
    return {load_address + symbol.st_value, symbol.st_size, plain_name(&names[symbol.st_name])};
  }
};

const Table& table() {
  static const Table table;
  return table;
}

}  // namespace

const std::vector<Symbol>& shared_variables() {
  static const std::vector<Symbol> variables = [] {
    std::vector<Symbol> found;
    for (const Elf64_Sym& symbol : table().symbols) {
      const uintptr_t start = table().load_address + symbol.st_value;
      if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT && symbol.st_size > 0 && symbol.st_value % shared_spacing == 0 &&
          start >= reinterpret_cast<uintptr_t>(edata) && start != reinterpret_cast<uintptr_t>(&position) &&
          start != reinterpret_cast<uintptr_t>(dynamic_shared_memory)) {
        found.push_back(table().describe(symbol));
      }
    }
    return found;
  }();
  return variables;
}

std::string kernel_name(const void* kernel) {
  for (const Elf64_Sym& symbol : table().symbols) {
    if (symbol.st_size > 0 && table().load_address + symbol.st_value == reinterpret_cast<uintptr_t>(kernel))
      return table().describe(symbol).name;
  }
  return "a kernel";
}

bool is_constant(uintptr_t address) {
  return address >= reinterpret_cast<uintptr_t>(__executable_start) &&
         address < reinterpret_cast<uintptr_t>(__data_start);
}

uintptr_t address_in_file(uintptr_t address) { return address - table().load_address; }

}  // namespace simulator
