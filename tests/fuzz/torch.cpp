// The files of torch.save. An input is a file, and also the pickle of one in each format, since no mutation keeps a
// zip archive's checksums right.
#include <optional>

#include "io/pickles.h"
#include "target.h"

namespace kiln::test::fuzz {
namespace {

using namespace std::string_view_literals;

Texts torch_seeds() {
  using namespace pickled;
  const std::string shorts = storage("ShortStorage", 12), whole_view = view(shorts, 0, {3, 4}, {4, 1});
  const std::string ordered = call(global("collections", "OrderedDict"), "");
  const std::string parameter = call(global("torch._utils", "_rebuild_parameter"), whole_view + "q\x02\x88" + ordered);
  const std::string negated = view(shorts, 2, {2, 3}, {0, 2}, dict(text("neg") + "\x88"));
  const std::string model = ordered + '(' + text("w") + parameter + text("t") + "h\x02" + text("n") + negated + "u}b";
  const std::string plain = "](G12345678NK\x05J1234\x8c\x01x\x94" + call(global("torch", "device"), text("cpu")) + 'e';
  const std::string untyped = storage("UntypedStorage", 24), elements(24, '\1');
  const std::string retyped = tuple(view(untyped, 1, {2}, {3}, global("torch", "uint32")) +
                                    view(untyped, 0, {}, {}, global("torch", "float8_e5m2")));
  return {dict(text("model") + model + whole(1) + plain), retyped, archive(model, elements),
          archive(retyped, elements, {.zip64 = true}, "big"), old_file(model, 12, elements)};
}

std::optional<StateDict> torch_tensors(const std::string& content) {
  const std::string path = scratch().file(content);
  std::optional<StateDict> tensors;
  const bool has_metadata = accepts(path, [&] { io::load_metadata(path); });
  if (!accepts(path, [&] { tensors = io::load(path); })) return tensors;
  check(has_metadata, "the metadata of a file that loads can be read");
  size_t bytes = 0;
  for (const auto& named : *tensors) {
    check(named.second.is_contiguous(), "each tensor is contiguous");
    bytes += named.second.nbytes() + named.first.size();
  }
  if (bytes > 1 << 20 || tensors->contains("__metadata__")) return StateDict();
  io::save(scratch() / "copy", *tensors);
  check_same(io::load(scratch() / "copy"), *tensors);
  return tensors;
}

bool run_torch(const std::string& input) {
  if (input.starts_with("PK") || input.starts_with('\x80')) return torch_tensors(input).has_value();
  const std::string elements = "abcdefghijklmnopqrstuvwx";
  const std::optional<StateDict> zipped = torch_tensors(pickled::archive(input, elements));
  const std::optional<StateDict> old = torch_tensors(pickled::old_file(input, 12, elements));
  // A pickle that ends early leaves the rest of the input to be read as the older format's next parts.
  if (zipped && old && input.find('\x80') == std::string::npos) check_same(*old, *zipped);
  return zipped.has_value();
}

}  // namespace

constinit const Target torch_target{
    "torch", torch_seeds,
    "( t ) ] } e u a s R b Q N 0 1 \x81 \x85 \x86 \x87 \x93 \x94 q\1 h\1 K\0 K\1 K\2 J\xff\xff\xff\xff I7\n "
    "ctorch\nFloatStorage\n ctorch\nBoolStorage\n ctorch\nuint64\n ctorch\nSize\n ctorch\nTensor\n "
    "ctorch._tensor\n_rebuild_from_type_v2\n ctorch.nn.parameter\nParameter\n ccollections\nCounter\n"sv,
    run_torch};

}  // namespace kiln::test::fuzz
