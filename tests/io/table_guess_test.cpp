// What a table's content settles is read right, and what it leaves open is an error that names the option.
#include <cmath>
#include <random>

#include "tables.h"

namespace kiln::test {
namespace {

// A table whose column "v" holds these cells, `times` over.
std::string with_cells(const Texts& cells, int times = 1) {
  std::string text = "n,v\n";
  for (int i = 0; i < times; ++i) {
    for (const std::string& cell : cells) text.append("1,").append(cell).append("\n");
  }
  return text;
}

TEST(TableGuess, PlainTextIsTextThoughSomeOfItIsNumbers) {
  for (const Texts& cells : std::vector<Texts>{
           {"K/9 120", "30417", "ZB 5", "881"},
           {"Masters", "11th", "7th-8th"},
           {"2024-01-02", "2024-02-03"},
           {"1.2.2024", "13.2.2024"},
           {"12:30", "8:05"},
           {"4", "f", "r", "f"},
           {"0", "1", "0", "2", "1", "3+"},
           {"2", "4", "more", "2", "4"},
           {"$40", "9.99", "Heat", "Up", "Cars"},
           {"1,5", "2.5", "A7", "B8", "C9"},
           {"36 months", "60 months"},
       }) {
    Texts quoted_commas = cells;
    for (std::string& cell : quoted_commas) {
      if (cell.find(',') != std::string::npos) cell.insert(0, 1, '"').push_back('"');
    }
    const std::string content = with_cells(quoted_commas, 3);
    const io::Table table = table_of(content);
    const io::Column& column = table.column("v");
    ASSERT_TRUE(column.is_text()) << content;
    const std::vector<int64_t> indices = column.values.to_vector<int64_t>();
    for (size_t i = 0; i < indices.size(); ++i) EXPECT_EQ(column.classes.at(indices[i]), cells[i % cells.size()]);
    EXPECT_TRUE(has_same_bits(array_in(content), table.to_tensor())) << content;
  }
}

TEST(TableGuess, ManyDifferentCodesAmongNumbersAreText) {
  Texts cells;
  for (int i = 0; i < 600; ++i) cells.push_back(i % 40 == 39 ? "V" + std::to_string(i) : std::to_string(i) + ".5");
  EXPECT_EQ(table_of(with_cells(cells)).column("v").classes.size(), 600U);
}

TEST(TableGuess, QuotesMarkTextWhereNumbersHaveNone) {
  EXPECT_EQ(shown("n,v\n1,\"4\"\n2,\"rotary\"\n3,\"6\"\n"), "n=1 2 3|v=4 rotary 6");
  EXPECT_EQ(shown("n,v\n1,\"NA\"\n2,NA\n3,\"FR\"\n"), "n=1 2 3|v=NA - FR");
  EXPECT_TRUE(has_values(array_in("n,v\n1,\"b\"\n2,NA\n3,\"a\"\n"), {1, 1, 2, NAN, 3, 0}));
  EXPECT_TRUE(has_values(array_in("n,v\n1,\"10\"\n2,\"9\"\n"), {1, 10, 2, 9}));
  EXPECT_TRUE(stops("n,v\n\"1\",\"4\"\n\"2\",\"oops\"\n\"3\",\"6\"\n", {"line 3, column 2"}));
}

TEST(TableGuess, StrayCellsAmongNumbersAreAnError) {
  for (const char* marker : {"-", ".", "unknown", "n.d.", "#DIV/0!", "<0.5"})
    EXPECT_TRUE(stops(with_cells({"3", marker, marker}, 9), {"line 3, column 2", "missing", "text_columns"})) << marker;
  EXPECT_TRUE(stops(with_cells({"0.5", "trace", "2.5", "trace", "trace"}), {"line 3, column 2"}));
  EXPECT_TRUE(stops(with_cells({"31", "4O", "52", "18"}), {"line 3, column 2"}));
  EXPECT_TRUE(stops(with_cells({"31", "40 kg", "52 kg", "18"}), {"line 3, column 2"}));
  EXPECT_TRUE(stops(with_cells({"$5", "$6", "free"}), {"line 2, column 2", "not a plain number"}));
}

TEST(TableGuess, OnlyWhatMayBeClassesLoadsWithoutItsNames) {
  EXPECT_TRUE(has_values(array_in("cap,stem\nx,k\nb,k\n"), {1, 0, 0, 0}));
  EXPECT_TRUE(has_values(array_in("dog\ncat\ndog\n"), {1, 0, 1}));
  EXPECT_TRUE(is_refused("1:2\n3:4\n1:2\n5:6\n7:8\n", {"no column of numbers", "separator"}));
  EXPECT_TRUE(is_refused(with_cells({"12 kg", "7.5 kg"}), {"line 2, column 2", "amount", "text_columns"}));
  EXPECT_EQ(shown(with_cells({"12 kg", "7.5 kg"})), "n=1 1|v=12 kg 7.5 kg");
}

TEST(TableGuess, SpacesInsideCellsAreNoSeparator) {
  EXPECT_EQ(shown("1st class,man,yes\n2nd class,man,no\n"), "1=1st class 2nd class|2=man man|3=yes no");
  EXPECT_EQ(shown("Route 66 east,a,b,c\nRoute 9 west,a,b,c\n"), "1=Route 66 east Route 9 west|2=a a|3=b b|4=c c");
  EXPECT_EQ(shown("52, ?, 9th, <=50K\n38, Private, HS-grad, >50K\n"), "1=52 38|2=? Private|3=9th HS-grad|4=<=50K >50K");
}

TEST(TableGuess, AHeaderOfNumbersIsFoundOrAnError) {
  EXPECT_EQ(shown("0,1,kind\n0.5,1.5,a\n2.5,3.5,b\n"), "0=0.5 2.5|1=1.5 3.5|kind=a b");
  EXPECT_EQ(shown("0,1,y\n5,3,1\n8,2,0\n"), "0=5 8|1=3 2|y=1 0");
  EXPECT_EQ(shown("0\ncat\ndog\ncat\n"), "0=cat dog cat");
  EXPECT_EQ(shown("land,2019,2020\nFR,1.5,2.5\n"), "land=FR|2019=1.5|2020=2.5");
  EXPECT_EQ(shown(",1990,2000\nFR,15,25\n"), "1990=15|2000=25");
  EXPECT_EQ(shown("\"\",\"16.5\",\"17\"\n\"a\",3,4\n"), "16.5=3|17=4");
  for (const char* open :
       {"0,1,2\n5,3,8\n", "0,1,2,kind\n5,3,8,a\n", "0\n0.5\n0.25\n", "1,2,3,4\n9,4,4,7\n", "400,450,500\n0.1,0.2,0.3\n",
        "400,450,500\n1,7,3\n2,5,9\n", "2020,2019\n5,6\n", "1.5,2,2.5,3,4,5,6,8\n3,1,4,1,5,9,2,6\n",
        ",10,20\nash,5,6\nelm,7,8\n", "2024-01-02,a\n2024-01-03,b\n", "owl\ncat\ndog\nfox\ncat\nelk\n"}) {
    EXPECT_TRUE(stops(open, {"line 1", "option header"})) << open;
    EXPECT_EQ(table_of(open, {.header = false}).rows(), table_of(open, {.header = true}).rows() + 1);
  }
  for (const char* rows : {"1,2,3\n4,5,6\n", "0,1,2\n3,4,5\n", "0,1\n1,1\n", "0,0\n0.5,0.25\n", "0\n1\n"})
    EXPECT_EQ(table_of(rows).rows(), 2) << rows;
}

TEST(TableGuess, RandomFractionsAreNoHeader) {
  std::mt19937 random(4);
  for (int round = 0; round < case_count(100, 2000); ++round) {
    const int64_t rows = 1 + static_cast<int64_t>(random() % 4), width = 1 + static_cast<int64_t>(random() % 6);
    std::string text;
    for (int64_t i = 1; i <= rows * width; ++i)
      text.append(std::to_string(std::normal_distribution<>()(random))).push_back(i % width == 0 ? '\n' : ',');
    EXPECT_EQ(array_in(text).shape(), Shape({rows, width})) << text;
  }
}

TEST(TableGuess, APointBesideWholeNumbersMayGroupThousands) {
  for (const char* content : {"n,v\n1,1.200\n2,950\n", "n\tv\n1\t1.200\n2\t950\n"})
    EXPECT_TRUE(stops(content, {"line 2, column 2", "\"1.200\" is ambiguous", "decimal"}));
  EXPECT_EQ(shown("v\n1.200\n950\n", {.decimal = ','}), "v=1200 950");
  EXPECT_EQ(shown("v\n1.200\n950\n", {.decimal = '.'}), "v=1.2 950");
  EXPECT_EQ(shown("v\n1.200\n950\n0.5\n"), "v=1.2 950 0.5");
  EXPECT_EQ(shown("v\n1.200\n950\n1400\n"), "v=1.2 950 1400");
  EXPECT_EQ(shown("n,v\n950,1.200\n"), "n=950|v=1.2");
}

TEST(TableGuess, ANumberSignMayStartAName) {
  EXPECT_EQ(shown("# of baths,rent\n1.5,700\n"), "# of baths=1.5|rent=700");
  EXPECT_EQ(shown("# beds;rent\n2;700\n"), "# beds=2|rent=700");
  EXPECT_EQ(shown("# beds,rent\n2,700\n", {.header = true}), "# beds=2|rent=700");
  EXPECT_EQ(shown("# beds,rent\n2,700\n", {.comments = true}), "beds=2|rent=700");
  EXPECT_EQ(shown("# x,y\n1,2\n"), "x=1|y=2");
  EXPECT_EQ(shown("# x,y\n1,2\n", {.comments = false}), "# x=1|y=2");
  EXPECT_EQ(shown("# time,speed\n1.0e+00,2.5e+00\n"), "time=1|speed=2.5");
  EXPECT_EQ(shown("# by hand, twice\nx,y\n1,2\n# so far, so good\n# note,\n3,4\n"), "x=1 3|y=2 4");
  EXPECT_TRUE(stops("# note\nlabel\ncat\n", {"line 2", "option header"}));
}

TEST(TableGuess, ANumberSignMayStartARow) {
  for (const char* open :
       {"song,n\n# 1 hit,5\nb,6\n", "piece,n\n##ing,5\nb,6\n", "x,n\n# 3,5\n4,6\n", "a 1\n# 5\nb 6\n"})
    EXPECT_TRUE(stops(open, {"line 2, column 1", "option comments"})) << open;
  EXPECT_TRUE(stops("# 1 hit,5\nb,6\nb,7\n", {"line 1, column 1", "option comments"}));
  EXPECT_EQ(shown("song,n\n# 1 hit,5\nb,6\n", {.comments = false}), "song=# 1 hit b|n=5 6");
  EXPECT_EQ(shown("song,n\n# 1 hit,5\n#a,7\nb,6\n", {.comments = true}), "song=b|n=6");
  EXPECT_TRUE(stops("colour,a,b\n#0f0,1,2\n#00f,1,2\n#f00,1\n", {"line 4", "2 cells"}));
}

TEST(TableGuess, ARowOfMissingValuesKeepsItsPlace) {
  EXPECT_EQ(shown("a,b\n,\n1,x\n,\n\n2,y\n"), "a=nan 1 nan 2|b=- x - y");
  EXPECT_EQ(shown("\t\n1\t2\n\"\"\t\"\"\n3\t4\n"), "1=nan 1 nan 3|2=nan 2 nan 4");
  EXPECT_EQ(shown("nan nan\n1 2\n"), "1=nan 1|2=nan 2");
  EXPECT_EQ(shown("NA,NA,a\n1,2,a\n"), "1=nan 1|2=nan 2|3=a a");
  EXPECT_TRUE(stops("NA,NA,b\n1,2,a\n", {"line 1", "option header"}));
  EXPECT_TRUE(stops("-,-\n1,2\n", {"line 1", "missing"}));
  EXPECT_EQ(shown("y\n1\n3\n\n\n"), "y=1 3");
  for (const char* open : {"y\n1\n\n3\n", "a,b\n1,2\n,\n", "\nTitle,,\n,,\n1,2,3\n"}) {
    EXPECT_TRUE(stops(open, {"line 3", "option empty_rows"})) << open;
    EXPECT_EQ(table_of(open, {.empty_rows = true}).rows(), table_of(open, {.empty_rows = false}).rows() + 1);
  }
}

// Whichever cells are missing, and however that is spelled, every row comes back in its place.
TEST(TableGuess, RandomGapsLoseNoRow) {
  std::mt19937 random(3);
  for (int round = 0; round < case_count(60, 3000); ++round) {
    const std::string gap = Texts{"", "NA", "nan", "?"}[random() % 4];
    const char separator = ",;\t"[random() % 3];
    const size_t width = 2 + random() % 3, rows = 2 + random() % 6;
    std::string text;
    for (size_t i = 0; i < width && round % 2 == 0; ++i)
      text += {static_cast<char>('a' + i), i + 1 < width ? separator : '\n'};
    std::vector<double> values(rows * width);
    for (size_t i = 0; i < values.size(); ++i) {
      const bool is_gap = i / width + 1 < rows && random() % 3 != 0;
      const auto whole = random() % 100;
      values[i] = is_gap ? NAN : static_cast<double>(whole) + 0.5;
      text.append(is_gap ? gap : std::to_string(whole) + ".5").push_back((i + 1) % width == 0 ? '\n' : separator);
    }
    SCOPED_TRACE(text);
    EXPECT_TRUE(has_values(array_in(text), values));
  }
}

}  // namespace
}  // namespace kiln::test
