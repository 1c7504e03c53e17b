// The context of the C++ fragment in docs/python-training.md.
#include <kiln/kernel/named_attrs.h>
#include <kiln/kernel/require.h>

using namespace kiln;

struct UnitRows {
  double eps = 0;
};

const Op& unit_rows_op = define_op({.name = "unit_rows", .infer = [](Call& /*call*/) {}});

#include "python_training/1.inc"

int main() { require(make_attrs(named, {{"eps", 0.5}}).as<UnitRows>().eps == 0.5, "eps was not set by its name"); }
