#include "overhead.h"

#include <kiln/kiln.h>

int main(int argc, char** /*argv*/) {
  const auto full = [](int64_t count, float value) { return kiln::full({count}, value); };
  argc > 1 ? footprint::report_overheads(full) : footprint::run_one_op(full);
}
