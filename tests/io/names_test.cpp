// Loading some of a file's arrays by name, and arrays from several files through their index.
#include "formats.h"

namespace kiln::test {
namespace {

TEST(Names, PickArraysAndLeaveTheOthersUnread) {
  const std::string seven = npy("|u1", "(1,)", "\7");
  const std::string tensors =
      safetensors("{" + json_entry("a", "C64", "[1]", 0, 8) + "," + json_entry("x", "U8", "[1]", 8, 9) + "," +
                      json_entry("z", "F4", "[2]", 9, 10) + "}",
                  "12345678\7z");
  const std::string archive = zip({{"a.npy", npy("<U1", "(1,)", "abcd")}, {"x.npy", seven}, {"notes.csv", "a,b"}});
  for (const std::string& content :
       {tensors, gzipped(tensors), archive, gzipped(archive), std::string("a,x,z\n$5,7,1e999\n")}) {
    const Folder folder;
    const std::string path = folder.file(content);
    const StateDict picked = io::load(path, {.names = {"x", "x"}});
    EXPECT_EQ(picked.size(), 1U);
    EXPECT_TRUE(has_values(picked.at("x"), {7}));
    EXPECT_TRUE(is_refused(content));
    EXPECT_TRUE(fails_with([&] { io::load(path, {.names = {"x", "y"}}); }, {"names lists \"y\"", "\"a\", \"x\""}));
  }
}

TEST(Names, OfAnArrayThatHasNoneIsData) {
  for (const std::string& content : {npy("|u1", "(1,)", "\7"), idx(0x08, {1}, "\7"), std::string("7\n")}) {
    const Folder folder;
    const std::string path = folder.file(content);
    EXPECT_TRUE(has_values(io::load(path, {.names = {"data"}}).at("data"), {7}));
    EXPECT_TRUE(fails_with([&] { io::load(path, {.names = {"x"}}); }, {"\"x\"", "holds \"data\""}));
  }
}

class Shards : public ::testing::Test {
 protected:
  void SetUp() override {
    io::save(folder / "one.safetensors", {{"a", full({1}, 1.0)}, {"b", full({1}, 2.0)}});
    io::save(folder / "two.safetensors", {{"c", full({1}, 3.0)}});
  }

  std::string index(const std::string& entries) const {
    return folder.file(R"({"metadata": {"a": [{"b": 1}]}, "weight_map": {)" + entries + "}}", "model.index.json");
  }
  ::testing::AssertionResult refuses(const std::string& entries, std::initializer_list<std::string_view> mentions) {
    return fails_with([&] { io::load(index(entries)); }, mentions);
  }

  const Folder folder;
  const std::string first = R"("a": "one.safetensors", "b": "one.safetensors")";
};

TEST_F(Shards, LoadAsOneFile) {
  std::filesystem::create_directory(folder / "inner");
  std::filesystem::create_symlink("../two.safetensors", folder / "inner/link");
  const StateDict all = io::load(index(first + R"(, "c": "inner/link")"));
  EXPECT_EQ(all.size(), 3U);
  EXPECT_TRUE(has_values(cat({all.at("a"), all.at("b"), all.at("c")}), {1, 2, 3}));
}

TEST_F(Shards, NamesNeedOnlyTheirOwn) {
  const StateDict picked = io::load(index(first + R"(, "c": "absent")"), {.names = {"b"}});
  EXPECT_EQ(picked.size(), 1U);
  EXPECT_TRUE(has_values(picked.at("b"), {2}));
}

TEST_F(Shards, MustAgreeWithTheirIndex) {
  io::save(folder / "both.safetensors", {{"b", ones({1})}, {"c", ones({1})}});
  EXPECT_TRUE(refuses(first + R"(, "c": "absent")", {"model.index.json", "shard \"absent\"", "No such file"}));
  EXPECT_TRUE(refuses(first + R"(, "d": "one.safetensors")", {"one.safetensors", "lacks \"d\""}));
  EXPECT_TRUE(refuses(first + R"(, "a": "two.safetensors")", {"lists \"a\" twice"}));
  EXPECT_TRUE(refuses(first + R"(, "c": "both.safetensors")", {"both.safetensors", "holds \"b\"", "one.safetensors"}));
  EXPECT_TRUE(refuses(R"("a": "one.safetensors")", {"holds \"b\"", "does not list"}));
}

TEST_F(Shards, TheIndexMustBeSoundAndStayInItsFolder) {
  for (const std::string& outside : {folder / "two.safetensors", std::string("x/../../two.safetensors"), std::string()})
    EXPECT_TRUE(refuses(R"("c": ")" + outside + '"', {"inside the index's folder"}));
  EXPECT_TRUE(refuses(R"("c": "model.index.json")", {"a shard is safetensors"}));
  EXPECT_TRUE(refuses(R"("c": ["two.safetensors"])", {"no file's name for \"c\""}));
  EXPECT_TRUE(refuses(R"("c": )", {"not one valid JSON object"}));
  EXPECT_TRUE(is_refused(R"({"weight_map": ["a"]})", {"must be a JSON object"}));
  EXPECT_TRUE(is_refused(R"({"hidden_size": 768})", {"JSON", "weight_map"}));
  EXPECT_TRUE(is_refused(R"({"a": )" + std::string(100'000, '['), {"16 levels"}));
}

}  // namespace
}  // namespace kiln::test
