#include "outside_leaves.h"

#include <algorithm>
#include <sstream>
#include <string_view>

#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// All of a leaf's type that does not change with the number of rows.
std::string kind_of(const Tensor& leaf) {
  Shape shape = leaf.shape();
  if (shape.rank() > 0) shape[0] = 0;
  return concat(leaf.dtype(), shape);
}

/// One line, which is the same on two ranks only if their leaves are, and empty if it cannot be shared.
std::string describe(const Tensor& leaf, int64_t rows) {
  const TracerScope untraced(nullptr);
  const Tensor values = leaf.detach().to(Device::cpu()).contiguous();
  const std::string_view bytes(reinterpret_cast<const char*>(address_of(values)), values.nbytes());
  // Zeros for each row, such as a perturbation of the input, are equal only by chance.
  if (leaf.rank() > 1 && leaf.size(0) == rows && bytes.find_first_not_of('\0') == std::string_view::npos) return {};
  return concat(leaf.dtype(), leaf.shape(), std::hash<std::string_view>()(bytes));
}

}  // namespace

void OutsideLeaves::remember(const Tensor& leaf, bool is_shared) {
  known_.push_back({TensorAccess::handle(leaf), is_shared, storage_of(leaf).version()});
}

TensorList OutsideLeaves::find_new(const TensorList& leaves) {
  std::erase_if(known_, [](const Known& known) { return known.leaf.expired(); });
  TensorList found;
  for (const Tensor& leaf : leaves) {
    const auto known =
        std::ranges::find_if(known_, [&](const Known& other) { return other.leaf.lock().get() == &impl_of(leaf); });
    if (known != known_.end()) {
      require_in("DataParallel::backward", known->is_shared || known->version == storage_of(leaf).version(),
                 "the leaf ", leaf.dtype(), ' ', leaf.shape(),
                 " is being updated, but each rank has its own. To train it, make it a parameter of a module that a "
                 "DataParallel wraps. If it is an input, make a new leaf of it for each pass, with detach()");
    } else if (!storage_of(leaf).has_memory() || own_kinds_.contains(kind_of(leaf))) {
      remember(leaf, false);
    } else {
      found.push_back(leaf);
    }
  }
  for (const Tensor& leaf : leaves) {
    if (!storage_of(leaf).has_memory()) own_kinds_.insert(kind_of(leaf));
  }
  return found;
}

void OutsideLeaves::compare(Ranks& ranks, const TensorList& new_leaves, int64_t rows) {
  std::vector<std::string> lines;
  std::string text;
  for (const Tensor& leaf : new_leaves) text += '\n' + lines.emplace_back(describe(leaf, rows)) + '\n';
  const std::vector<std::string> texts = ranks.gather("comparing the leaves outside the wrapped models", text);

  std::vector<bool> is_shared(new_leaves.size());
  std::istringstream lines_of_root(texts[0]);
  for (std::string line; std::getline(lines_of_root, line);) {
    const auto has_line = [&](const std::string& other) { return other.find('\n' + line + '\n') != std::string::npos; };
    const auto own = std::ranges::find(lines, line);
    if (line.empty() || own == lines.end() || !std::ranges::all_of(texts, has_line)) continue;
    own->clear();  // so that two equal leaves are paired in their order
    is_shared[own - lines.begin()] = true;
    remember(new_leaves[own - lines.begin()], true);
  }
  for (size_t i = 0; i < new_leaves.size(); ++i) {
    if (is_shared[i]) continue;
    remember(new_leaves[i], false);
    own_kinds_.insert(kind_of(new_leaves[i]));
    // So that a step whose host code is skipped comes back to `find_new` once the leaf has been updated.
    if (Tracer* tracer = fixed_tracer()) {
      tracer->guard([storage = std::weak_ptr(impl_of(new_leaves[i]).storage), version = known_.back().version] {
        const std::shared_ptr<Storage> held = storage.lock();
        return held == nullptr || held->version() == version;
      });
    }
  }
}

TensorList OutsideLeaves::shared() const {
  TensorList leaves;
  for (const Known& known : known_) {
    std::shared_ptr<TensorImpl> leaf = known.leaf.lock();
    if (leaf != nullptr && known.is_shared) leaves.push_back(TensorAccess::wrap(std::move(leaf)));
  }
  return leaves;
}

}  // namespace kiln::detail
