#include <algorithm>
#include <cmath>
#include <locale>
#include <random>

#include "tables.h"

namespace kiln::test {
namespace {

TEST(Table, ReadsOneTableInManyForms) {
  for (const std::string& form : Texts{
           "x,n,kind\n1.5,2,a\n-3,40,b\n",
           "x,n,kind\r\n1.5,2,a\r\n-3,40,b",
           "x,n,kind\r1.5,2,a\r-3,40,b\r\x1a",
           "\xEF\xBB\xBFx,n,kind\r\r\n\n1.5,2,a\n  \n,\n-3,40,b\n\n",
           "x;n;kind\n1,5;2;a\n-3;40;b\n",
           "x\tn\tkind\n1,5\t2\ta\n\u22123\t+40\tb\n",
           "x|n|kind|\n1.5|2|a|\n-3|40|b|\n",
           "x,n,kind\n1.5,2,a,\n-3,40,b,,\n",
           "   x    n  kind \n 1,5 \t  2  a\n  -3   40  b\n",
           "sep=:\nx:n:kind\n15e-1:2:a\n-0.3D+01:40:b\n",
           "\"x\",\"n\",\"kind\"\n\"1,5\",\"2\",\"a\"\n\"-3\", \"40\" ,\"b\"\n",
           "x , n ,\u00A0kind\n1.5\u00A0,\t2, a\n-3.,040 ,b\u202F\n",
           "Results\nx,n,kind\n1.5,2,a\n-3,40,b\n",
           "Results, 2024\nby hand\n\nx,n,kind\n1.5,2,a\n-3,40,b\n",
           "Results;;\n;;\nx;n;kind\n1,5;2;a\n-3;40;b\n",
           "My first results\n\nx n kind\n1.5 2 a\n-3 40 b\n",
           "# made \"today\n# x n kind\n1.5 2 a\n#note\n-3 40 b\n# the end\n",
           ",x,n,kind\n7,1.5,2,a\n3,-3,40,b\n",
           "\"x\" \"n\" \"kind\"\n\"1\" 1.5 2 \"a\"\n\"2\" -3 40 \"b\"\n",
           "     x   n kind\n0  1.5   2    a\n1 -3.0  40    b",
           gzipped("x,n,kind\n1.5,2,a\n-3,40,b\n"),
       }) {
    EXPECT_EQ(shown(form), "x=1.5 -3|n=2 40|kind=a b") << form;
  }
}

TEST(Table, FindsWhetherThereIsAHeader) {
  EXPECT_EQ(shown("1,2\n3,4\n"), "1=1 3|2=2 4");
  EXPECT_EQ(shown("1,5;a\n2,5;b\n"), "1=1.5 2.5|2=a b");
  EXPECT_EQ(shown("Some results\n1,2,3\n"), "1=1|2=2|3=3");
  EXPECT_EQ(shown("my value\n1\n\"\"\n3\n"), "my value=1 nan 3");
  EXPECT_EQ(shown("colour,size\nred,big\n"), "colour=red|size=big");
  EXPECT_EQ(shown("red,big\nred,small\n"), "1=red red|2=big small");
  EXPECT_EQ(shown(",0,1\n0,5,6\n"), "0=5|1=6");
  EXPECT_EQ(shown(",y\n0.5,1\n"), "1=0.5|y=1");
  EXPECT_EQ(shown("x,x,,x.1\n1,2,3,4\n"), "x=1|x.2=2|3=3|x.1=4");
  EXPECT_EQ(shown("#,colour\n1,red\n"), "#=1|colour=red");
  EXPECT_EQ(shown("colour,n\n#f00,1\n"), "colour=#f00|n=1");
  EXPECT_EQ(shown("a,b\n"), "a|b");
}

TEST(Table, KeepsTextAsItWasMeant) {
  EXPECT_EQ(shown("n,\"a, \"\"b\"\"\"\n1,\"two\r\n\n# lines\"\n2,5\" disk\n"),
            "n=1 2|a, \"b\"=two\n\n# lines 5\" disk");
  EXPECT_EQ(shown("n,land\n1,NA\n2,\n3,FR\n"), "n=1 2 3|land=NA - FR");
  EXPECT_EQ(shown("day,n\n2024-01-02 10:00,1\n"), "day=2024-01-02 10:00|n=1");
}

TEST(Table, DecodesWhatTheOptionNames) {
  const std::string polish = "miasto,n\nRadom,1\n\xA3\xF3\x64\x9F,2\n", russian = "n,\xE3\xEE\xF0\xEE\xE4\n1,\xFF\n";
  EXPECT_EQ(shown(polish, {.encoding = "CP1250"}), "miasto=Radom \u0141\u00F3d\u017A|n=1 2");
  EXPECT_EQ(shown(gzipped(russian), {.encoding = "windows-1251"}), "n=1|\u0433\u043E\u0440\u043E\u0434=\u044F");
  EXPECT_EQ(shown("\x80,n\n1,2", {.encoding = "CP1252"}), "\u20AC=1|n=2");
  EXPECT_EQ(shown("n,t\n1,a", {.encoding = "CP1258"}), "n=1|t=a");  // its decoder holds the last letter back
  for (const bool is_big : {false, true}) {
    EXPECT_EQ(shown(utf16(u"\uFEFF\U0001F525\t\u732B\r\n1\t2", is_big), {.encoding = "UTF-16"}),
              "\U0001F525=1|\u732B=2");
    EXPECT_EQ(shown(utf16(u"x,n\n1,2", is_big), {.encoding = is_big ? "UTF-16BE" : "UTF-16LE"}), "x=1|n=2");
    EXPECT_TRUE(is_refused(utf16(u"\uFEFFx,n\n1,2\n", is_big), {"UTF-16", "option encoding"}));
    EXPECT_TRUE(is_refused(utf16(u"x,n\n1,2\n", is_big), {"UTF-16", "option encoding"}));
  }
  EXPECT_TRUE(stops(polish, {"line 3 is not valid UTF-8", "option encoding"}));
  EXPECT_TRUE(is_refused(russian, {"line 1", "option encoding"}));
  EXPECT_TRUE(stops("n,t\r1,a\r\xC5", {"line 3", "option encoding"}));
  EXPECT_TRUE(stops("n,t\n1,\xF4\x90\x80\x80\n", {"line 2", "option encoding"}));
  EXPECT_TRUE(stops(utf16(u"\uFEFFa,b\n1,2", false) + "3", {"line 2 is not valid UTF-16"}, {.encoding = "UTF-16"}));
  EXPECT_TRUE(stops("a,b\n1,2\n", {"option encoding", "\"runes\""}, {.encoding = "runes"}));
}

// Characters straddle the reader's buffers, and grow as they are decoded.
TEST(Table, DecodesLongFiles) {
  std::string narrow = "n,t\n", wide = narrow;
  for (int row = 0; row < 20'000; ++row) {
    narrow += "1,\x80\x80\x80\x80\n";
    wide += "1,\u20AC\u20AC\u20AC\u20AC\n";
  }
  for (const io::Table& table : {table_of(narrow, {.encoding = "CP1252"}), table_of(wide)}) {
    EXPECT_EQ(table.rows(), 20'000);
    EXPECT_EQ(table.column("t").classes, Texts{"\u20AC\u20AC\u20AC\u20AC"});
  }
  EXPECT_TRUE(stops(wide + "1,\x80\n", {"line 20002", "option encoding"}));
}

TEST(Table, GivesEachColumnItsType) {
  const io::Table table = table_of("i,f,b,gap,t\n9223372036854775807,0.1,TRUE,1,pear\n-1,1e-400,false,NA,fig\n");
  EXPECT_TRUE(has_same_bits(table.column("i").values, tensor<int64_t>({INT64_MAX, -1})));
  EXPECT_TRUE(has_same_bits(table.column("f").values, tensor<double>({0.1, 0})));
  EXPECT_TRUE(has_same_bits(table.column("b").values, tensor<int64_t>({1, 0}).to(DType::boolean)));
  EXPECT_TRUE(has_values(table.column("gap").values, {1, NAN}));
  EXPECT_TRUE(has_same_bits(table.column("t").values, tensor<int64_t>({1, 0})));
  EXPECT_EQ(table.column("t").classes, (Texts{"fig", "pear"}));
  EXPECT_TRUE(fails_with([&] { table.column("z"); }, {"\"z\"", "\"gap\""}));
  EXPECT_TRUE(fails_with([&] { table.to_tensor(); }, {"would round", "\"i\""}));
  EXPECT_EQ(shown("a,b,c\ninf,,true\n-Infinity,nan,?\n2,#N/A,False\n"), "a=inf -inf 2|b=nan nan nan|c=1 nan 0");
}

TEST(Table, ReadsThousandsOnlyWhereTheFileShowsThem) {
  EXPECT_EQ(shown("a;b\n1.234,5;1.234\n1 000;1,234\n"), "a=1234.5 1000|b=1234 1.234");
  EXPECT_EQ(shown("a,b\n\"1,234,567\",\"1,234\"\n1'000.5,1.234\n"), "a=1234567 1000.5|b=1234 1.234");
  EXPECT_EQ(shown("a,b\n1.234,5.678\n"), "a=1.234|b=5.678");
  EXPECT_TRUE(stops("a;b\n7;1,234\n", {"line 2, column 2", "\"1,234\" is ambiguous", "decimal"}));
  EXPECT_TRUE(stops("a;b\n7;1.234\n", {"line 2, column 2", "ambiguous"}));
  EXPECT_TRUE(stops("a;b\n0,5;1.234\n", {"line 2, column 2", "ambiguous"}));
  EXPECT_TRUE(stops("a;b\n0,5;2\n3;4.5\n", {"line 3, column 2", "line 2, column 1"}));
  EXPECT_TRUE(stops("x\n1,5\n2,25\n", {"line 2, column 1", "\"1,5\"", "decimal"}));
}

TEST(Table, OptionsSettleWhatIsAmbiguous) {
  EXPECT_EQ(shown("a;b\n7;1,234\n", {.decimal = ','}), "a=7|b=1.234");
  EXPECT_EQ(shown("a;b\n7;1,234\n", {.decimal = '.'}), "a=7|b=1234");
  EXPECT_EQ(shown("x\n1,5\n2,25\n", {.decimal = ','}), "x=1.5 2.25");
  EXPECT_EQ(shown("id,2020\n1,5\n", {.header = true}), "id=1|2020=5");
  EXPECT_EQ(shown("1:2\n3:4\n5:6\n", {.separator = ':', .skip_lines = 1}), "1=3 5|2=4 6");
  EXPECT_EQ(shown("k,n\na,1\nb,2\nTotal,3\nby hand\n", {.max_rows = 2}), "k=a b|n=1 2");
  EXPECT_EQ(shown("k,n\nsum,1\nmax,2\nsum,3\n"), "k=sum max sum|n=1 2 3");
  EXPECT_EQ(table_of(",a,b\n0,5,6\n").column("3").name, "b");
  EXPECT_EQ(shown(",a\n0,5\n", {.index_column = false}), "1=0|a=5");
  EXPECT_EQ(shown("a,b,c\n-9,007,$1\n2,x,$2\n", {.missing = {"-9"}, .text_columns = {"b"}, .skip_columns = {"3"}}),
            "a=nan 2|b=007 x");
  EXPECT_TRUE(stops("a,b\n1,2\n", {"\"c\"", "\"a\", \"b\""}, {.text_columns = {"c"}}));
  EXPECT_TRUE(stops("a;b\n1;2,5\n", {"line 2, column 2"}, {.decimal = '.'}));
  EXPECT_TRUE(stops("a,b\n1,2\n", {"option decimal"}, {.decimal = ';'}));
}

TEST(Table, SaysWhereItIsWrong) {
  EXPECT_TRUE(is_refused("a,b\n1,2\n\n3,oops\n", {"line 4, column 2", "\"oops\" is not a number"}));
  EXPECT_TRUE(stops("a,b\n1,oops\n3,4\n", {"line 2, column 2", "\"oops\""}));
  EXPECT_TRUE(stops("a,b,c\n1,2,3\n4,5", {"line 3, column 3", "2 cells", "may be cut"}));
  EXPECT_TRUE(stops("a,b,c\n1,2", {"line 1", "3 cells"}));
  EXPECT_TRUE(stops("a,b\n1,2\n3,4\n5,6,7\n", {"line 4, column 3", "3 cells"}));
  EXPECT_TRUE(stops("a,b\n1,x\n2,\"y\n3,z\n", {"line 3, column 2", "does not close"}));
  EXPECT_TRUE(stops("a,b\n1,x\n2,\"y\"z\n", {"line 3, column 2", "closing quote"}));
  EXPECT_TRUE(stops("t,n\n\"x\ny\",5%\n", {"line 3, column 2", "not a plain number"}));
  EXPECT_TRUE(stops("k,n\na,1\nb,2\nTotal,3\n", {"line 4, column 1", "max_rows to 2"}));
  EXPECT_TRUE(stops("id,2020\n1,5\n", {"line 1, column 1", "option header"}));
  EXPECT_TRUE(stops("land,2019,2020\nFR,15,2\n", {"line 1, column 2", "option header"}));
  EXPECT_TRUE(stops("0,1\n0.5,0.25\n", {"line 1, column 1", "option header"}));
  EXPECT_TRUE(stops("a\n9223372036854775808\n", {"line 2, column 1", "i64"}));
  EXPECT_TRUE(stops("a\n9007199254740993\nNA\n", {"line 2, column 1", "rounded"}));
  EXPECT_TRUE(stops("a\n1e999\n", {"line 2, column 1", "too large"}));
  EXPECT_TRUE(stops(std::string(40, '\n') + bytes({'1', 0}), {"line 41", "zero byte"}));
  EXPECT_TRUE(stops("\n \n", {"no table"}));
}

TEST(Table, LoadsAsOneArrayOrAsNamedOnes) {
  const Folder folder;
  EXPECT_TRUE(has_same_bits(io::load_tensor(folder.file("n,t\n1,b\n2,a\n")), tensor<int64_t>({1, 1, 2, 0}, {2, 2})));
  EXPECT_TRUE(has_same_bits(array_in("n,t\n7,true\n8,false\n"), tensor<int64_t>({7, 1, 8, 0}, {2, 2})));
  EXPECT_TRUE(has_values(io::load_tensor(folder.file("n,t\n1,b\n2,\n")), {1, 0, 2, NAN}));
  EXPECT_TRUE(has_same_bits(loaded("0.5 2\n").at("data"), tensor<double>({0.5, 2}, {1, 2})));
  EXPECT_TRUE(has_same_bits(loaded(gzipped("x,y\n0.5,2\n")).at("y"), tensor<int64_t>({2})));
  EXPECT_EQ(io::load_tensor(folder.file("a,b,c\n")).shape(), Shape({0, 3}));
  EXPECT_TRUE(is_refused("0.5,9007199254740993\n", {"line 1, column 2", "rounded"}));
}

TEST(Table, TakesItsOptionsInEveryLoad) {
  const Folder folder;
  const std::string path = folder.file("7,8\n1,2\n3,4\n5,6\n");
  EXPECT_TRUE(has_values(io::load_tensor(path, {.max_rows = 2, .header = true}), {1, 2, 3, 4}));
  EXPECT_TRUE(has_values(io::load(path, {.names = {"8"}, .table = {.max_rows = 1, .header = true}}).at("8"), {2}));
  io::save_tensor(folder / "a.npy", ones({3}));
  EXPECT_TRUE(fails_with([&] { io::load_tensor(folder / "a.npy", {.max_rows = 2}); }, {"for a table", ".npy"}));
}

TEST(Table, IgnoresTheLocale) {
  struct Continental : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const Folder folder;
  const std::locale previous = std::locale::global(std::locale(std::locale::classic(), new Continental));
  EXPECT_EQ(shown("x,y\n1.5,1.234\n"), "x=1.5|y=1.234");
  EXPECT_NO_THROW(io::save_tensor(folder / "a.npy", zeros({1000})));
  std::locale::global(previous);
  EXPECT_EQ(io::load_tensor(folder / "a.npy").numel(), 1000);
}

// The tables are larger than the reader's sample and its buffer.
TEST(Table, ReadsRandomNumbersBackExactly) {
  std::mt19937_64 random(5);
  for (int round = 0; round < case_count(8, 400); ++round) {
    const char separator = ",;\t| "[random() % 5];
    const char decimal = separator != ',' && random() % 2 == 0 ? ',' : '.';
    const std::string line_end = Texts{"\n", "\r\n", "\r"}[random() % 3];
    const auto width = static_cast<int64_t>(2 + random() % 4);
    std::vector<double> values(2000 * width);
    std::ostringstream text;
    text.precision(17);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::ldexp(std::normal_distribution<>()(random), static_cast<int>(random() % 200) - 100);
      text << values[i] << ((i + 1) % width == 0 ? line_end : std::string{separator});
    }
    std::string content = text.str();
    std::ranges::replace(content, '.', decimal);
    EXPECT_TRUE(has_same_bits(loaded(content).at("data"), tensor<double>(values, {2000, width}))) << round;
    EXPECT_TRUE(is_refused(content + "1", {"line 2001, column 2"})) << round;
  }
}

}  // namespace
}  // namespace kiln::test
