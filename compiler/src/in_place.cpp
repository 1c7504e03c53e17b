#include "in_place.h"

#include "kiln/detail/cat_pieces.h"

namespace kiln::detail {
namespace {

const Kernel& idle_kernel() {
  static const Kernel kernel{.name = "in_place", .run = [](const Call& /*call*/) {}, .may_overlap = true};
  return kernel;
}

}  // namespace

void mark_in_place(Call& call) { CallAccess::set_kernel(call, idle_kernel()); }

bool is_in_place(const Call& call) { return &CallAccess::kernel(call) == &idle_kernel(); }

std::vector<Inlay> inlays_of(const Call& call) {
  std::vector<Inlay> inlays;
  const auto add = [&](const Tensor& part, const Tensor& piece) {
    inlays.push_back({&storage_of(piece), &storage_of(part), impl_of(part).offset * size_of(part.dtype())});
  };
  if (!is_in_place(call)) return inlays;
  if (call.op().name() == "cat") {
    for_each_piece(call, add);
  } else {
    add(call.input(0), call.output());
  }
  return inlays;
}

}  // namespace kiln::detail
