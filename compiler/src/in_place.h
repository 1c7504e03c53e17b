#pragma once

#include <vector>

#include "program.h"

/// A `cat` or a `copy` has nothing to do if the memory plan lays each of its pieces inside the whole. It stays in the
/// program, with a kernel that does nothing, since it still says which calls wait for which.
namespace kiln::detail {

/// A storage that lies `offset` bytes into another.
struct Inlay {
  const Storage* piece;
  const Storage* whole;
  size_t offset;
};

/// The call is a `cat` whose pieces are runs of its result, or a `copy` of a run of its source's storage. Each piece
/// covers its own storage.
void mark_in_place(Call& call);
bool is_in_place(const Call& call);

/// Empty unless the call is marked.
std::vector<Inlay> inlays_of(const Call& call);

}  // namespace kiln::detail
