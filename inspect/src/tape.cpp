#include "kiln/tape.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "kiln/detail/counted.h"
#include "kiln/detail/readable_bytes.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tensor_access.h"
#include "printable.h"

namespace kiln {
namespace {

using detail::concat;
using detail::counted;
using detail::Edge;
using detail::impl_of;
using detail::printable;
using detail::TapeEntry;

std::string type_of(const TapeEntry::Info& info) {
  return concat(info.dtype, ' ', info.shape, info.device.is_cuda() ? concat(" on ", info.device) : "");
}

std::string type_of(const Tensor& tensor) { return type_of({true, tensor.shape(), tensor.dtype(), tensor.device()}); }

/// A line for each tensor that the entry keeps, with the size of the storage that it keeps alive.
std::vector<std::string> kept_by(const TapeEntry& entry) {
  if (entry.is_released()) return {"freed by a backward pass"};
  std::vector<std::string> lines;
  for (const TapeEntry::Kept& kept : entry.all_kept()) {
    lines.push_back(concat("keeps ", kept.is_output ? "output " : "input ", kept.index, " (",
                           detail::readable_bytes(detail::storage_of(kept.tensor).bytes()),
                           kept.is_intact() ? ")" : ", overwritten since)"));
  }
  return lines;
}

/// The entries and leaves that some results reach, numbered in the order of recording, and what to call each value.
class Listing {
 public:
  Listing(const char* caller, const TensorList& results, const std::vector<nn::NamedTensor>& names) {
    for (size_t i = 0; i < results.size(); ++i) require_in(caller, results[i].defined(), "result ", i, " is undefined");
    for (const auto& entry : detail::entries_behind(results)) entries_.push_back(entry.get());
    for (size_t i = 0; i < entries_.size(); ++i) {
      places_[entries_[i]] = i;
      for (const Edge& edge : entries_[i]->edges()) add_leaf(edge.leaf);
    }
    for (const Tensor& result : results) add_leaf(Edge::to(result).leaf);
    for (const auto& [name, tensor] : names) {
      if (tensor.defined() && !name.empty()) names_.try_emplace(key_of(Edge::to(tensor)), printable(name));
    }
  }

  const std::vector<const TapeEntry*>& entries() const { return entries_; }
  const TensorList& leaves() const { return leaves_; }

  /// The number of the entry or the leaf that an edge leads to.
  size_t place_of(const Edge& edge) const { return places_.at(key_of(edge).first); }

  std::string leaf_name(size_t leaf) const { return name_or({&impl_of(leaves_[leaf]), 0}, concat("leaf", leaf)); }

  std::string output_name(size_t entry, size_t output) const {
    return name_or({entries_[entry], output},
                   entries_[entry]->output_count() == 1 ? concat('%', entry) : concat('%', entry, '.', output));
  }

  std::string name_of(const Edge& edge) const {
    return edge.entry != nullptr ? output_name(place_of(edge), edge.output) : leaf_name(place_of(edge));
  }

  /// Each storage counts once, however many entries keep it.
  std::string summary() const {
    std::unordered_set<const detail::Storage*> seen;
    size_t bytes = 0;
    for (const TapeEntry* entry : entries_) {
      for (const TapeEntry::Kept& kept : entry->all_kept()) {
        const detail::Storage& storage = detail::storage_of(kept.tensor);
        if (seen.insert(&storage).second) bytes += storage.bytes();
      }
    }
    return concat(counted(entries_.size(), "entry", "entries"), ", ", counted(leaves_.size(), "leaf", "leaves"), ", ",
                  detail::readable_bytes(bytes), " kept");
  }

 private:
  using Key = std::pair<const void*, size_t>;  // an entry and an output, or a leaf and 0

  static Key key_of(const Edge& edge) {
    if (edge.leaf.defined()) return {&impl_of(edge.leaf), 0};
    return {edge.entry.get(), edge.output};
  }

  void add_leaf(const Tensor& leaf) {
    if (leaf.defined() && places_.try_emplace(&impl_of(leaf), leaves_.size()).second) leaves_.push_back(leaf);
  }

  std::string name_or(const Key& key, const std::string& otherwise) const {
    const auto found = names_.find(key);
    return found != names_.end() ? found->second : otherwise;
  }

  std::vector<const TapeEntry*> entries_;
  TensorList leaves_;
  std::unordered_map<const void*, size_t> places_;
  std::map<Key, std::string> names_;
};

bool is_tracked(const Edge& edge) { return edge.entry != nullptr || edge.leaf.defined(); }

std::string untracked_note(const TensorList& results, size_t i) {
  return concat("result ", i, ", ", type_of(results[i]), ", does not require a gradient");
}

void write_entry(std::ostream& out, const Listing& listing, size_t place) {
  const TapeEntry& entry = *listing.entries()[place];
  for (size_t i = 0; i < entry.output_count(); ++i)
    out << (i > 0 ? ", " : "") << listing.output_name(place, i) << ": " << type_of(entry.output_info(i));
  out << " = " << printable(entry.op().name()) << '(';
  for (size_t i = 0; i < entry.edges().size(); ++i) {
    const Edge& edge = entry.edges()[i];
    out << (i > 0 ? ", " : "")
        << (is_tracked(edge)     ? listing.name_of(edge)
            : entry.has_input(i) ? type_of(entry.input_info(i))
                                 : "_");
  }
  out << ')';
  if (!entry.module().empty()) out << " in " << printable(entry.module());
  for (const std::string& line : kept_by(entry)) out << "; " << line;
  out << '\n';
}

/// Lines of printable text as a DOT string. Graphviz also reads backslashes and entities inside one.
std::string dot_label(const std::vector<std::string>& lines) {
  std::string label = "label=\"";
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) label += "\\n";
    for (const char letter : lines[i]) {
      if (letter == '"' || letter == '\\') label += '\\';
      label += letter;
      if (letter == '&') label += "amp;";
    }
  }
  return label + '"';
}

void draw_entry(std::ostream& out, const Listing& listing, size_t place) {
  const TapeEntry& entry = *listing.entries()[place];
  std::vector<std::string> lines = {printable(entry.op().name())};
  if (!entry.module().empty()) lines[0] += " in " + printable(entry.module());
  for (size_t i = 0; i < entry.output_count(); ++i)
    lines.push_back(listing.output_name(place, i) + ": " + type_of(entry.output_info(i)));
  std::ranges::move(kept_by(entry), std::back_inserter(lines));
  const char* const look = entry.is_released()        ? ", style=\"rounded,dashed\", fontcolor=gray40"
                           : entry.all_kept().empty() ? ""
                                                      : ", fillcolor=moccasin";
  out << "  op" << place << " [" << dot_label(lines) << look << "];\n";

  for (size_t i = 0; i < entry.edges().size(); ++i) {
    if (!entry.has_input(i)) continue;
    const Edge& edge = entry.edges()[i];
    std::string from, label = entry.edges().size() > 1 ? concat(' ', i) : "";
    if (is_tracked(edge)) {
      from = concat(edge.entry != nullptr ? "op" : "leaf", listing.place_of(edge));
      if (edge.entry != nullptr && edge.entry->output_count() > 1) label += concat(" (", listing.name_of(edge), ')');
    } else {
      from = concat("constant", place, '_', i);
      out << "  " << from << " [" << dot_label({type_of(entry.input_info(i))}) << ", shape=plain, style=\"\"];\n";
    }
    out << "  " << from << " -> op" << place << " [" << dot_label({label}) << "];\n";
  }
}

}  // namespace

std::string tape_text(const TensorList& results, const std::vector<nn::NamedTensor>& names) {
  const Listing listing("tape_text", results, names);
  std::ostringstream out;
  out << listing.summary() << '\n';
  for (size_t i = 0; i < listing.leaves().size(); ++i)
    out << listing.leaf_name(i) << ": " << type_of(listing.leaves()[i]) << '\n';
  for (size_t i = 0; i < listing.entries().size(); ++i) write_entry(out, listing, i);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].requires_grad()) out << untracked_note(results, i) << '\n';
  }
  return std::move(out).str();
}

std::string tape_dot(const TensorList& results, const std::vector<nn::NamedTensor>& names) {
  const Listing listing("tape_dot", results, names);
  std::ostringstream out;
  out << "digraph tape {\n  graph [" << dot_label({listing.summary()}) << ", labelloc=t, fontname=Helvetica];\n"
      << "  node [shape=box, style=\"rounded,filled\", fillcolor=gray95, fontname=Helvetica, fontsize=11];\n"
      << "  edge [fontname=Helvetica, fontsize=9];\n";
  for (size_t i = 0; i < listing.leaves().size(); ++i) {
    out << "  leaf" << i << " [" << dot_label({listing.leaf_name(i), type_of(listing.leaves()[i])})
        << ", style=filled, fillcolor=lightblue];\n";
  }
  for (size_t i = 0; i < listing.entries().size(); ++i) draw_entry(out, listing, i);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].requires_grad()) {
      out << (results[i].is_leaf() ? "  leaf" : "  op") << listing.place_of(Edge::to(results[i])) << " [penwidth=2];\n";
    } else {
      out << "  result" << i << " [" << dot_label({untracked_note(results, i)}) << "];\n";
    }
  }
  out << "}\n";
  return std::move(out).str();
}

}  // namespace kiln
