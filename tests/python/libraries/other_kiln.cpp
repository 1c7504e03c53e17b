// Stands for another release of libkiln, and for a library that is linked to it.
#include "kiln/kernel/op.h"

#ifdef KILN_IS_THE_USER
extern "C" size_t count_ops() { return kiln::all_ops().size(); }
#else
std::vector<const kiln::Op*> kiln::all_ops() { return {}; }
#endif
