// A library that load_library must refuse whole: one good op, one good kernel, a taken name and a stray kernel.
#include "kiln/kernel/op.h"

namespace {

void do_nothing(const kiln::Call& /*call*/) {}

const kiln::Op& innocent = kiln::define_op({.name = "innocent", .infer = do_nothing});
const kiln::Kernel& usurper = kiln::add_kernel("sqrt", {.name = "usurper", .priority = 100, .run = do_nothing});
const kiln::Op& taken = kiln::define_op({.name = "sqrt", .infer = do_nothing});
const kiln::Kernel& stray = kiln::add_kernel("misspelt", {.name = "stray", .run = do_nothing});

}  // namespace
