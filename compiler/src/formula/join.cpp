// Two formulas are lined up by a storage that both reach: each position of one, the guest, is given the position of the
// other, the host, that reaches the same element. The host's nodes can then be said over the guest's axes.
#include "join.h"

#include <algorithm>

#include "../passes/views.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;
using Store = Formula::Store;

/// A launch with more formulas than this is cut no further.
constexpr size_t most_pieces = 16;

bool is_alike(const Array& a, const Array& b) {
  return shares_storage(a.tensor, b.tensor) && a.tensor.dtype() == b.tensor.dtype();
}

/// The host's position is `start`, plus `steps[i]` along its axis `targets[i]` for each step along the guest's axis i.
struct Alignment {
  Shape start, targets = {}, steps = {};
  /// Unless it is -1, the guest leaves the host's array along this axis, at entry `cut`, and the rest means nothing.
  int cut_axis = -1;
  int64_t cut = 0;

  Array moved(const Array& array) const {
    Array result{array.tensor, array.offset, steps};
    for (int axis = 0; axis < start.rank(); ++axis) result.offset += start[axis] * array.strides[axis];
    for (int axis = 0; axis < steps.rank(); ++axis) result.strides[axis] *= array.strides[targets[axis]];
    return result;
  }

  Node moved(Node node) const {
    if (node.has_array()) node.array = moved(node.array);
    const Axes reduced = std::exchange(node.reduced, 0);
    for (int axis = 0; axis < steps.rank(); ++axis) {
      if (steps[axis] != 0 && has_dim(reduced, static_cast<int>(targets[axis]))) node.reduced |= 1U << axis;
    }
    return node;
  }

  /// Whether it meets each of the host's positions, and again only along axes with no steps.
  bool covers(const Shape& host, const Shape& guest) const {
    Shape reached = Shape::filled(host.rank(), 1);
    for (int round = 0; round < guest.rank(); ++round) {
      for (int axis = 0; axis < guest.rank(); ++axis) {
        if (steps[axis] == reached[targets[axis]]) reached[targets[axis]] *= guest[axis];
      }
    }
    int64_t count = 1;
    for (int axis = 0; axis < guest.rank(); ++axis) count *= steps[axis] != 0 ? guest[axis] : 1;
    return reached == host && count == host.numel();
  }
};

/// Reads an offset in the host's array as a number with a digit for each axis.
struct Digit {
  int axis;
  int64_t stride, size, start = 0;
};

/// From the highest. The lowest has stride 1, if need be as a digit of no axis that must stay 0.
std::vector<Digit> digits_of(const Shape& sizes, const Array& array) {
  std::vector<Digit> digits;
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    if (array.strides[axis] != 0) digits.push_back({axis, array.strides[axis], sizes[axis]});
  }
  std::ranges::sort(digits, std::greater(), &Digit::stride);
  if (digits.empty() || digits.back().stride > 1) digits.push_back({-1, 1, 1});
  return digits;
}

/// Lines up `array` of the guest with `hosted`. It splits each axis of the guest that runs through several digits.
std::optional<Alignment> align(const Shape& host_sizes, const Array& hosted, Formula& guest, Array array) {
  std::vector<Digit> digits = digits_of(host_sizes, hosted);
  Alignment alignment{Shape::filled(host_sizes.rank(), 0)};
  int64_t rest = array.offset - hosted.offset;
  for (Digit& digit : digits) {
    digit.start = rest / digit.stride;
    if (rest < 0 || digit.start >= digit.size) return {};
    if (digit.axis >= 0) alignment.start[digit.axis] = digit.start;
    rest %= digit.stride;
  }
  Shape places;  // of each axis among the digits
  while (places.rank() < guest.sizes.rank()) {
    const int axis = places.rank();
    const int64_t stride = array.strides[axis], size = guest.sizes[axis];
    size_t place = 0;
    while (stride != 0 && digits[place].stride > stride) ++place;
    if (stride % digits[place].stride != 0) return {};
    if (place > 0 && stride * (size - 1) >= digits[place - 1].stride) {
      const int64_t inner = digits[place - 1].stride / stride;
      if (digits[place - 1].stride % stride != 0 || size % inner != 0 || guest.sizes.rank() == max_rank) return {};
      guest.split_axis(axis, inner);
      array.strides.insert(axis, stride * inner);
      continue;
    }
    places.push_back(static_cast<int64_t>(place));
    alignment.targets.push_back(std::max(digits[place].axis, 0));
    alignment.steps.push_back(stride / digits[place].stride);
  }
  for (int place = 0; place < std::ssize(digits) && alignment.cut_axis < 0; ++place) {
    int64_t last = digits[place].start, step = 0;
    int widest = -1;
    for (int axis = 0; axis < places.rank(); ++axis) {
      if (places[axis] != place) continue;
      last += alignment.steps[axis] * (guest.sizes[axis] - 1);
      if (alignment.steps[axis] > step) std::tie(step, widest) = std::pair(alignment.steps[axis], axis);
    }
    if (last < digits[place].size) continue;
    alignment.cut_axis = widest;
    alignment.cut = std::max<int64_t>(guest.sizes[widest] - 1 - (last - digits[place].size) / step, 1);
  }
  return alignment;
}

/// The same where the host must be met whole. The axes along which it repeats an element, such as those that it
/// reduces, go with those along which the guest does, and a guest with none gains one.
std::optional<Alignment> align_whole(const Formula& host, Array hosted, Formula& guest, Array array) {
  if (const int64_t repeats = host.count(~hosted.axes()); repeats > 1) {
    if (guest.count(~array.axes()) == 1 && guest.sizes.rank() < max_rank) {
      guest.add_axis(repeats);
      array.strides.insert(0, 0);
    }
    if (guest.count(~array.axes()) != repeats) return {};
    const auto set_apart = [](Array& repeating, const Shape& sizes) {  // as if the repeats lay beyond the storage
      auto stride = static_cast<int64_t>(storage_of(repeating.tensor).bytes());
      for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
        if (repeating.strides[axis] == 0 && sizes[axis] > 1)
          repeating.strides[axis] = std::exchange(stride, stride * sizes[axis]);
      }
    };
    set_apart(hosted, host.sizes);
    set_apart(array, guest.sizes);
  }
  const std::optional<Alignment> alignment = align(host.sizes, hosted, guest, array);
  return alignment && alignment->cut_axis < 0 && alignment->covers(host.sizes, guest.sizes) ? alignment : std::nullopt;
}

/// Whether `user` reaches an element that `writer` stores. Within one formula, the very same array may be loaded.
bool clashes(const Formula& writer, const Formula& user) {
  return std::ranges::any_of(writer.stores, [&](const Store& store) {
    const auto loads = [&](const Node& node) {
      return node.kind == Node::Kind::load && may_overlap(writer, store.array, user, node.array) &&
             (&writer != &user || node.array != store.array);
    };
    const auto stores = [&](const Store& other) {
      return &other != &store && may_overlap(writer, store.array, user, other.array);
    };
    return std::ranges::any_of(user.nodes, loads) || std::ranges::any_of(user.stores, stores);
  });
}

bool is_safe(const FormulaList& formulas) {
  return std::ranges::none_of(formulas, [&](const Formula& writer) {
    return std::ranges::any_of(formulas, [&](const Formula& user) { return clashes(writer, user); });
  });
}

int add_with(Formula& formula, Node node, const std::vector<int>& places) {
  for (int& operand : node.operands) operand = operand == Node::number ? operand : places[operand];
  return formula.add(std::move(node));
}

/// Appends the guest's work to `result`. `known(load)` gives the node that has a load's value, if there is one.
template <class Known>
void append(Formula& result, const Formula& guest, const Known& known) {
  std::vector<int> places;
  for (const Node& node : guest.nodes) {
    const std::optional<int> place = node.kind == Node::Kind::load ? known(node) : std::nullopt;
    places.push_back(place ? *place : add_with(result, node, places));
  }
  for (const Store& store : guest.stores) {
    std::erase_if(result.stores, [&](const Store& earlier) { return earlier.array == store.array; });
    result.stores.push_back({store.array, places[store.node]});
  }
}

std::optional<Formula> join_by(const Formula& host, const Array& hosted, Formula guest, const Array& array) {
  const std::optional<Alignment> alignment = align_whole(host, hosted, guest, array);
  if (!alignment) return {};
  Formula joined{guest.device, guest.sizes};
  std::vector<int> places;
  places.reserve(host.nodes.size());
  for (const Node& node : host.nodes) places.push_back(add_with(joined, alignment->moved(node), places));
  for (const Store& store : host.stores) joined.stores.push_back({alignment->moved(store.array), places[store.node]});
  append(joined, guest, [&](const Node& load) -> std::optional<int> {
    const auto store = std::ranges::find(joined.stores, load.array, &Store::array);
    return store != joined.stores.end() ? std::optional(store->node) : std::nullopt;
  });
  if (clashes(joined, joined)) return {};
  joined.simplify();
  return joined;
}

/// Tries the arrays that they share, from the largest, which leaves the least to guess.
std::optional<Formula> join_two(const Formula& host, const Formula& guest) {
  std::vector<std::pair<const Array*, const Array*>> shared;
  for (const Node& load : guest.nodes) {
    if (load.kind != Node::Kind::load) continue;
    for (const Store& store : host.stores) {
      if (is_alike(store.array, load.array)) shared.emplace_back(&store.array, &load.array);
    }
    for (const Node& node : host.nodes) {
      if (node.kind == Node::Kind::load && is_alike(node.array, load.array))
        shared.emplace_back(&node.array, &load.array);
    }
  }
  std::ranges::stable_sort(shared, std::greater(), [&](const auto& pair) { return host.count(pair.first->axes()); });
  for (const auto& [hosted, array] : shared) {
    if (std::optional<Formula> joined = join_by(host, *hosted, guest, *array)) return joined;
  }
  return {};
}

/// A store that has the first element of a load.
struct Source {
  const Formula* host;
  const Store* store;
  Alignment alignment;
  Formula guest;  // with its axes split to suit
};

std::optional<Source> find_source(const FormulaList& hosts, const Formula& guest, const Node& load) {
  for (const Formula& host : hosts) {
    for (const Store& store : host.stores) {
      if (load.kind != Node::Kind::load || !is_alike(store.array, load.array)) continue;
      Formula split = guest;
      if (const std::optional<Alignment> alignment = align(host.sizes, store.array, split, load.array))
        return Source{&host, &store, *alignment, std::move(split)};
    }
  }
  return {};
}

/// The guests in pieces, so that a load of what a `cat` or a `pad` wrote reads within one of its stores.
std::optional<FormulaList> cut_to_fit(const FormulaList& hosts, FormulaList guests) {
  for (size_t i = 0; i < guests.size(); ++i) {
    for (size_t node = 0; node < guests[i].nodes.size();) {
      const std::optional<Source> source = find_source(hosts, guests[i], guests[i].nodes[node]);
      const int axis = source ? source->alignment.cut_axis : -1;
      if (!source || axis < 0) {
        ++node;
        continue;
      }
      const Formula& whole = source->guest;
      const auto reduces = [&](const Node& other) { return has_dim(other.reduced, axis); };
      const auto repeats = [&](const Store& store) { return store.array.strides[axis] == 0; };
      if (guests.size() >= most_pieces || std::ranges::any_of(whole.nodes, reduces) ||
          std::ranges::any_of(whole.stores, repeats)) {
        return {};
      }
      guests[i] = whole.part(axis, 0, source->alignment.cut);
      guests.push_back(whole.part(axis, source->alignment.cut, whole.sizes[axis]));
    }
  }
  return guests;
}

/// The source's guest, with the host's nodes in place of its load at `place`.
std::optional<Formula> recompute_load(const Source& source, size_t place) {
  const Formula &host = *source.host, &guest = source.guest;
  const int root = source.store->node;
  const auto other_store = [&](int node) {
    return std::ranges::find_if(host.stores, [&](const Store& store) {
      return node != root && store.node == node && !shares_storage(store.array.tensor, source.store->array.tensor);
    });
  };
  std::vector<bool> is_needed(root + 1);
  is_needed[root] = true;
  for (int node = root; node >= 0; --node) {
    if (!is_needed[node] || other_store(node) != host.stores.end()) continue;
    const Node& needed = host.nodes[node];
    const auto overwrites = [&](const Store& store) { return may_overlap(host, store.array, host, needed.array); };
    if (needed.kind == Node::Kind::reduction) return {};
    if (needed.kind == Node::Kind::load && std::ranges::any_of(host.stores, overwrites)) return {};
    for (const int operand : needed.operands) {
      if (operand != Node::number) is_needed[operand] = true;
    }
  }
  Formula result{guest.device, guest.sizes};
  std::vector<int> places(root + 1);
  for (int node = 0; node <= root; ++node) {
    if (!is_needed[node]) continue;
    const auto store = other_store(node);
    const Node& own = host.nodes[node];
    places[node] = add_with(
        result,
        source.alignment.moved(store != host.stores.end() ? Node{Node::Kind::load, own.dtype, store->array} : own),
        places);
  }
  append(result, guest,
         [&](const Node& load) { return &load == &guest.nodes[place] ? std::optional(places[root]) : std::nullopt; });
  return result;
}

}  // namespace

// Two arrays are apart if their spans are, or if they are in each period of some stride, as the halves of rows are.
bool may_overlap(const Formula& first, const Array& a, const Formula& second, const Array& b) {
  if (!shares_storage(a.tensor, b.tensor)) return false;
  if (a.tensor.dtype() != b.tensor.dtype()) return true;
  const auto are_apart = [&](int64_t period) {
    const auto span = [&](const Formula& formula, const Array& array) {
      int64_t last = array.offset % period;
      for (int axis = 0; axis < formula.sizes.rank(); ++axis)
        last += array.strides[axis] % period * (formula.sizes[axis] - 1);
      return std::pair(array.offset % period, last);
    };
    if (period == 0) return false;
    const auto [a_first, a_last] = span(first, a);
    const auto [b_first, b_last] = span(second, b);
    return std::max(a_last, b_last) < period && (a_last < b_first || b_last < a_first);
  };
  return !are_apart(INT64_MAX) && std::ranges::none_of(a.strides, are_apart) &&
         std::ranges::none_of(b.strides, are_apart);
}

std::optional<FormulaList> join(FormulaList first, const FormulaList& second) {
  std::optional<FormulaList> pieces = cut_to_fit(first, second);
  if (!pieces) return {};
  for (Formula& piece : *pieces) {
    auto host = std::ranges::find_if(
        first, [&](const Formula& other) { return clashes(other, piece) || clashes(piece, other); });
    const bool must_join = host != first.end();
    if (!must_join) host = first.begin();
    // Formulas that only share a load join if they walk the same positions.
    const bool may_join = must_join || host->count() == piece.count();
    if (std::optional<Formula> joined = may_join ? join_two(*host, piece) : std::nullopt) {
      *host = std::move(*joined);
    } else if (must_join) {
      return {};
    } else {
      first.push_back(std::move(piece));
    }
  }
  return is_safe(first) ? std::optional(std::move(first)) : std::nullopt;
}

std::optional<FormulaList> recompute(const FormulaList& writer, const Tensor& tensor, const FormulaList& reader) {
  std::optional<FormulaList> pieces = cut_to_fit(writer, reader);
  if (!pieces) return {};
  for (Formula& piece : *pieces) {
    const auto reads_it = [&](const Node& node) {
      return node.kind == Node::Kind::load && shares_storage(node.array.tensor, tensor);
    };
    for (int64_t left = std::ranges::count_if(piece.nodes, reads_it); left > 0; --left) {
      const auto load = std::ranges::find_if(piece.nodes, reads_it);
      if (load == piece.nodes.end()) break;
      const std::optional<Source> source = find_source(writer, piece, *load);
      if (!source || source->alignment.cut_axis >= 0) return {};
      std::optional<Formula> result = recompute_load(*source, load - piece.nodes.begin());
      if (!result) return {};
      piece = std::move(*result);
    }
    if (std::ranges::any_of(piece.nodes, reads_it)) return {};
  }
  return is_safe(*pieces) ? pieces : std::nullopt;
}

}  // namespace kiln::detail
