#include "client/cli/text/reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/cli/text/csv_reader.h"
#include "client/cli/text/number.h"
#include "client/cli/text/testing.h"

namespace halfpipe::cli {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

// Pairs of a text and the start of what Describe() should give for it.
void Expect(const std::string& path,
            std::initializer_list<std::pair<std::string, const char*>> cases,
            const TextOptions& options = {}) {
  for (const auto& [text, expected] : cases) {
    EXPECT_THAT(Describe(ReadString(path, text, options)), StartsWith(expected)) << text;
  }
}

std::vector<std::string> WarningsOf(const std::string& text, const TextOptions& options = {}) {
  return ReadString("x.csv", text, options).value().warnings;
}

TEST(Csv, ReadsATableAsPeopleSaveIt) {
  std::string utf16 = "\xff\xfe";
  for (const char c : "a\tb\r\n1\t2.5\r\n-3\t4000\r\n"s) utf16 += {c, '\0'};
  for (const std::string& text : std::vector<std::string>{
           "1,2.5\n-3,4e3", "+1, 2.50\r-3 ,\t4000.\r",
           "\xef\xbb\xbf\"1\",\" 2.5\"\r\n-3,4000\r\n,\r\n", "\n  \n1;2.5;\n;;\n-3;4000;\n",
           "1\t2.5\n\t\n-3\t4000\n", "sep=|\n1|2.5\n-3|4000\n",
           "\"a;b\",\"c\nd\"\n1,2.5\n-3,4000\n", "a, cm;b, cm\n1;2.5\n-3;4000\n",
           "# x1,x2\n1,2.5\n-3,4000\n", "size 5\",H\xf6he\n1,2.5\n\"\",\"\"\n-3,4000\n",
           "宽1,宽2\n1,2.5\n-3,4000\n", utf16}) {
    for (const char* path : {"X.CSV", "/dev/stdin"}) {
      EXPECT_EQ(Describe(ReadString(path, text)), "f32[2, 2] [[1.0, 2.5], [-3.0, 4000.0]]") << text;
    }
  }
}

TEST(Csv, SpellingDecidesTheTypeAndColumnsTheRank) {
  Expect("x.csv",
         {{"9007199254740993\n-9223372036854775808\n",
           "i64[2] [9007199254740993, -9223372036854775808]"},
          {"1,-0,+007", "i64[1, 3] [[1, 0, 7]]"},
          {"-0\n0\n1e3", "f32[3] [-0.0, 0.0, 1000.0]"},
          {"id\n5", "i64[1] [5]"},
          {"NaN,-inf,Infinity,1e-999", R"(f32[1, 4] [["NaN", "-Infinity", "Infinity", 0.0]])"},
          {"TRUE\nfalse", "bool[2] [true, false]"},
          {"100000000000000000000\n0.5", "f32[2] [1e+20, 0.5]"}});
  Expect("x.csv", {{"1\n2", "i64[2]"}, {"2049\n0.1", "f16[2] [2048.0, 0.1]"}},
         {.types = {DType::kF16}});
  Expect("x.csv", {{"1\n2", "bf16[2] [1.0, 2.0]"}}, {.types = {.forced = DType::kBf16}});
  Expect("x.csv",
         {{"255\n1e2\n3.0", "u8[3] [255, 100, 3]"},
          {"1\n256", "row 2, column 1: u8 cannot hold '256'"},
          {"1\n0.5", "row 2, column 1: u8 cannot hold '0.5'"}},
         {.types = {.forced = DType::kU8}});
  Expect("x.csv", {{"1,0,true", "bool[1, 3] [[true, false, true]]"}},
         {.types = {.forced = DType::kBool}});
}

TEST(Csv, AFaultNamesItsRowColumnAndCause) {
  Expect("x.csv",
         {{"1,2\r\n\r\n3,\r\n", "row 3, column 2: the cell is empty"},
          {"1,2\n,4\n", "row 2, column 1: the cell is empty"},
          {"1,,3\n4,5,6\n", "row 1, column 2: the cell is empty"},
          {"1,2,\n4,5,6\n", "row 1, column 3: the cell is empty"},
          {"1\n\"\"\n2\n", "row 2, column 1: the cell is empty"},
          {"1,2\n3\n", "row 2, column 2: the row ends early; row 1 has 2 columns"},
          {"a\n1,5\n", "row 2, column 2: the row goes on with '5'; the header in row 1 has 1 col"},
          {"1,5\n2,05\n", "row 2, column 1: '2,05' seems to have a decimal comma"},
          {"a\tb\n1\t\n", "row 2, column 2: the cell is empty"},
          {"\t1\n\t2\n", "row 1, column 1: the cell is empty"},
          {"a;b\n1\n", "row 2, column 2: the row ends early"},
          {"1,5;2\n3;4\n", "row 1, column 1: '1,5' has a decimal comma"},
          {"1,\"1,234.5\"\n", "row 1, column 2: '1,234.5' has a decimal comma or a thousands"},
          {"1\n1.234.567\n", "row 2, column 1: '1.234.567' has a thousands separator"},
          {"1.5 2.5\n", "row 1, column 1: '1.5 2.5' has a space"},
          {"1,2\n3;4\n", "row 2, column 1: '3;4' holds another separator"},
          {"1,2\n3,four\n", "row 2, column 2: 'four' is not a number"},
          {"1\n0x10\n", "row 2, column 1: '0x10' is not a number"},
          {"1\n+-1\n", "row 2, column 1: '+-1' is not a number"},
          {"1\n2\0\n"s, "row 2, column 1: '2\\x00' is not a number"},
          {"1\nnull\n", "row 2, column 1: 'null' is a missing value"},
          {"1\ntrue\n", "row 2, column 1: 'true' is a boolean among numbers"},
          {"true\n1\n", "row 2, column 1: '1' is a number among booleans"},
          {"1,2\n3,\"4", "row 2, column 2: a quote is never closed"},
          {"1\n9223372036854775808\n2", "row 2, column 1: '9223372036854775808' is too large"},
          {"a,b\n", "row 1, column 1: 'a' starts a header, and no numbers"},
          {"Title,\n\na,b\n1,2\n", "row 3, column 1: 'a' is not a number (row 1, 'Title', was"},
          {"", "the file is empty"},
          {"\xef\xbb\xbf\n,\n", "the file is empty"}});
  Expect("x.tsv", {{"1,5\n2,5\n", "row 1, column 1: '1,5' has a decimal comma"}});
}

TEST(Csv, AFirstRowThatMayBeDataIsNeverDropped) {
  for (const char* row : {"1O", "O.5", "ca. 12", "$5", "(3)", "−3", "１２", "NA", "#DIV/0!", "-",
                          "x,2", "NA,NA", "−1,−2", ",a", ",0"}) {
    const std::string text =
        row + (std::string(row).find(',') == std::string::npos ? "\n1"s : "\n1,2");
    EXPECT_THAT(Describe(ReadString("x.csv", text)), StartsWith("row 1, column 1: ")) << row;
  }
  Expect("x.csv", {{"0,1\n0.5,1.5\n", "row 1, column 1: the row counts from 0"}});
  Expect("x.csv", {{"0,1\n0.5,1.5\n", "f32[1, 2]"}, {",a\n0,7\n", "i64[1, 2]"}},
         {.has_header = true});
  Expect("x.csv", {{"0,1\n0.5,1.5\n", "f32[2, 2]"}, {"a\n1\n", "row 1"}}, {.has_header = false});
}

TEST(Csv, ColumnsAreChosenByNameOrNumber) {
  const std::string table = ",name,w,\"h, cm\",note\n0,\"Doe,\nJ\",1,2.5,\n,,,,\n1,Roe,3,4,new\n";
  for (const auto& [columns, expected] : std::initializer_list<std::pair<const char*, const char*>>{
           {"4,w", "f32[2, 2] [[2.5, 1.0], [4.0, 3.0]]"},
           {"3-4", "f32[2, 2] [[1.0, 2.5], [3.0, 4.0]]"},
           {"w", "i64[2] [1, 3]"},
           {"h, cm", "f32[2] [2.5, 4.0]"},
           {"3-", "row 2, column 5: the cell is empty"},
           {"name", "row 2, column 2: 'Doe,\\nJ' runs over"},
           {"W", "no column is named 'W'"},
           {"0", "'0' is not among the columns"},
           {"5-6", "'5-6' is not among the columns"}}) {
    Expect("x.csv", {{table, expected}}, {.part = columns});
    const auto source = ByteSource::Over(std::as_bytes(std::span(table)));
    EXPECT_THAT(Describe(ReadCsv(*source, 0, {.dialect = {.columns = columns}, .block_bytes = 9})),
                StartsWith(expected));
  }
  Expect("x.csv",
         {{"Doe,1\nRoe,2\n", "i64[2] [1, 2]"},
          {"Doe,1\nRoe, Jr,2\n", "row 2, column 3: the row goes on"},
          {"Doe,1,5\n2,6\n", "row 2, column 3: the row ends early"}},
         {.part = "2"});
}

TEST(Csv, WhatIsSkippedOrLostIsReported) {
  EXPECT_THAT(WarningsOf("\n1,2\n3,-4\n,\n"), IsEmpty());
  EXPECT_THAT(WarningsOf("a,b\n1,2\n,\n3,4"), ElementsAre("skipped the header in row 1: 'a, b'",
                                                          "skipped 1 blank row in the table"));
  EXPECT_THAT(WarningsOf("a,b\n,\n3,4"),
              ElementsAre(HasSubstr("header"), HasSubstr("1 blank row")));
  EXPECT_THAT(Describe(ReadString("x.csv", "Title\n\"\"\n1")), HasSubstr("taken as the header"));
  EXPECT_THAT(WarningsOf("70000\ninf\n1e999\n65519.9", {.types = {DType::kF16}}),
              ElementsAre("overflow to infinity in f16 for 2 of 4 values"));
}

TEST(Csv, AnotherReadingIsNeverPassedOverInSilence) {
  for (const auto& [text, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"1,5\r\n-2,25\r\n", "'1,5' was read as two columns"},
           {"1,5E-03\n", "decimal comma"},
           {"0,1,2\n5,6,7", "--header=yes"},
           {"0\n0.5", "--header=yes"},
           {"400,450,500\n0.1,0.2,0.3", "--header=yes"},
           {"2019,2020,2021\n5,6,7", "--header=yes"},
           {"1.234;17\n-12.500;3", "the point in '1.234'"}}) {
    EXPECT_THAT(WarningsOf(text), ElementsAre(HasSubstr(words))) << text;
  }
  Expect("x.csv", {{"1,5\n2\n", "row 2, column 2: the row ends early; row 1 has 2 columns; a dec"},
                   {"3,5\n-0,5\n", "row 2, column 1: '-0,5' seems to have a decimal comma"},
                   {",0\n0,5\n1,7\n", "row 1, column 1: the cell is empty, as above the index"}});
  Expect("x.csv", {{",0\n0,5\n1,7\n", "i64[2] [5, 7]"}, {",0,1\n0,0.5,1.5\n", "f32[1, 2]"}},
         {.part = "2-"});
}

TEST(Csv, ColumnsThatAreLeftOutHideNoHeaderAndNoRow) {
  EXPECT_THAT(WarningsOf("id,9,7\n1,5,6", {.part = "2-"}), ElementsAre(HasSubstr("--header=yes")));
  EXPECT_THAT(WarningsOf("\"Doe,1\nRoe,2\n\"Poe\",3\n", {.part = "2"}),
              ElementsAre(AllOf(StartsWith("row 1, column 1"), HasSubstr("unmatched"))));
  EXPECT_THAT(WarningsOf("\"Doe\nJ\",1\n", {.part = "2"}), IsEmpty());
  Expect("x.csv", {{"\"a;b\",1\nc,2\n", "i64[2] [1, 2]"}, {"a,v\n\"1;2\",3\n", "i64[1] [3]"}},
         {.part = "2"});
}

TEST(Csv, ACleanTableThatShowsItsMeaningGetsNoWarning) {
  std::string edges;
  for (int i = 10; i < 100; ++i) edges += absl::StrFormat("7,%d\n", i);
  for (const std::string& text : std::vector<std::string>{
           edges, "1, 5\n2, 05", R"("2024","01")", "1,05\n2,0.5", "1,2,3\n4,5,6", "0\n1\n2",
           "0,0\n0.5,1.5", "1.234;0.125", "1.234;1.5", "1.234,2.345"}) {
    EXPECT_THAT(WarningsOf(text), IsEmpty()) << text;
  }
  EXPECT_THAT(WarningsOf("1,5\n2,05", {.part = "1,2"}), IsEmpty());
}

TEST(Csv, ARowMayBeVeryWide) {
  std::string row = "0.5";
  for (int i = 1; i < 70'000; ++i) row += ",1";
  Expect("x.csv", {{row + "\n" + row, "f32[2, 70000]"}, {row + "\n1", "row 2, column 2: "}});
}

// The first block goes through libcsv alone, and later ones through AddPlainRows() too.
TEST(Csv, TheResultDoesNotDependOnWhereBlocksEnd) {
  const std::vector<std::string> cells = {"-12",
                                          " 7",
                                          "2049",
                                          "-0",
                                          "\"7\"",
                                          "0.5",
                                          "1e39",
                                          "9223372036854775807",
                                          "99999999999999999999",
                                          "",
                                          "1x"};
  const std::vector<std::string> ends = {"\n", "\n", "\r\n", "\r\n", "\r", "\r\n\r\n", ",\n"};
  std::mt19937 random(20);
  std::discrete_distribution<size_t> pick({30, 30, 30, 3, 3, 3, 1, 2, 2, 1, 1});
  int accepted = 0;
  for (int round = 0; round < 100; ++round) {
    std::string text = round % 2 == 0 ? "\r\n\r\na,b\r\n" : "";
    for (int row = 0; row < 12; ++row) {
      for (const std::string& after : {","s, ends[random() % ends.size()]}) {
        text += cells[pick(random)] + after;
      }
    }
    const auto source = ByteSource::Over(std::as_bytes(std::span(text)));
    const auto whole = ReadCsv(*source, 0, {});
    const auto split = ReadCsv(*source, 0, {.block_bytes = 1 + round % 29});
    ASSERT_EQ(Describe(split), Describe(whole)) << text;
    if (!whole.ok()) continue;
    EXPECT_EQ(split->warnings, whole->warnings) << text;
    ++accepted;
  }
  EXPECT_GT(accepted, 20);
  EXPECT_LT(accepted, 80);
}

// The last row goes through libcsv if it is in the first block, and else through AddPlainRows().
TEST(Csv, PlainRowsAreReadAsLibcsvReadsThem) {
  const std::vector<std::string> pieces = {
      "7",  "1234", "0",   "999999999", "-",   "+",  ".",
      ".5", "e",    "e-5", "e39",       " ",   "\t", ",",
      ";",  "\r",   "\n",  "nan",       "inf", "x",  "2049.0000000000000001"};
  const std::vector<TextTypes> types = {
      {}, {DType::kF16}, {.forced = DType::kI64}, {.forced = DType::kBf16}};
  std::mt19937 random(21);
  int accepted = 0;
  for (int round = 0; round < 1200; ++round) {
    const char separator = ",;\t"[round % 3];
    std::string cell;
    for (int i = 0; i <= round % 5 / 2; ++i) cell += pieces[random() % pieces.size()];
    const std::string start =
        absl::StrFormat("a%cb\n1%c%s\n", separator, separator, random() % 2 == 0 ? "2" : "2.5");
    const std::string text = random() % 2 == 0
                                 ? absl::StrFormat("%s%s%c3\r\n", start, cell, separator)
                                 : absl::StrFormat("%s3%c%s\r\n", start, separator, cell);
    const auto source = ByteSource::Over(std::as_bytes(std::span(text)));
    const TextTypes type = types[round % types.size()];
    const auto whole = ReadCsv(*source, 0, {type});
    ASSERT_EQ(Describe(ReadCsv(*source, 0, {.types = type, .block_bytes = std::ssize(start)})),
              Describe(whole))
        << text;
    accepted += whole.ok() ? 1 : 0;
  }
  EXPECT_GT(accepted, 200);
}

// The text of the tie between two neighbours, and texts nearer to it than any other double is.
template <typename T>
void ExpectOneRounding(T low, T high, bool low_is_even) {
  const double tie = (static_cast<double>(low) + static_cast<double>(high)) / 2;
  const std::string exact = absl::StrFormat("%.160f", tie);
  std::string below = exact;
  size_t digit = below.size() - 1;
  for (; below[digit] == '0' || below[digit] == '.'; --digit) {
    if (below[digit] == '0') below[digit] = '9';
  }
  --below[digit];
  const auto parse = [](const std::string& text) {
    return static_cast<T>(ParseFloat<T>(text).value());
  };
  EXPECT_EQ(parse(exact), low_is_even ? low : high) << exact;
  EXPECT_EQ(parse(below), low) << exact;
  EXPECT_EQ(parse("-" + exact + "1"), -high) << exact;
}

TEST(Number, IsRoundedOnce) {
  for (uint16_t bits = 0; bits < 0x7bff; bits += 61) {
    ExpectOneRounding(Half::FromBits(bits), Half::FromBits(bits + 1), bits % 2 == 0);
    ExpectOneRounding(BFloat16::FromBits(bits), BFloat16::FromBits(bits + 1), bits % 2 == 0);
    const uint32_t wide = bits * 0x10001U;
    ExpectOneRounding(std::bit_cast<float>(wide), std::bit_cast<float>(wide + 1), wide % 2 == 0);
  }
  Expect("x.json", {{"[65519.99999999999999999, 65520]", R"(f16[2] [65500.0, "Infinity"])"}},
         {.types = {DType::kF16}});
  // 2^60 + 2^36 + 1, which a double would round to a tie of f32. It is an i64 until 0.5 comes.
  EXPECT_EQ(ReadString("x.csv", "1152921573326323713\n0.5").value().tensors[0].tensor.ValueAt(0),
            0x1p60 + 0x1p37);
}

TEST(Json, ReadsArraysAndObjectsOfThem) {
  Expect("x.json",
         {{"\xef\xbb\xbf[[1, 2.5],\r\n[-0, 4e3]]", "f32[2, 2] [[1.0, 2.5], [-0.0, 4000.0]]"},
          {"9007199254740993", "i64[] 9007199254740993"},
          {"[]", "i64[0] []"},
          {"[[], []]", "i64[2, 0] [[], []]"},
          {"[[[true]], [[false]]]", "bool[2, 1, 1]"},
          {R"([1, "NaN", "-Infinity"])", R"(f32[3] [1.0, "NaN", "-Infinity"])"},
          {R"({"s.w": [0.5], "n": 3})", "n i64[] 3\ns.w f32[1] [0.5]"}});
  Expect("/dev/fd/63", {{" \n[1]", "i64[1] [1]"}});
  Expect("x.json",
         {{R"({"a": {"v": [null]}, "v": [1], "z": "text"})", "v i64[1] [1]"},
          {R"({"a": 1})", "it holds no tensor named 'v'"},
          {R"({"a": )" + std::string(100'000, '['), "tensor 'a': it is nested too deep"}},
         {.part = "v"});
}

TEST(Json, AFaultNamesItsPlaceAndCause) {
  Expect("x.json", {{"[[1, 2], [3, null]]", "row 2, column 2: null is a missing value"},
                    {"[[1, 2], [3]]", "row 2, column 2: the row ends early"},
                    {"[[], [3]]", "row 2, column 1: the row goes on"},
                    {"[[], [[]]]", "row 2, column 1: an array stands where"},
                    {"[1, [2]]", "row 2: an array stands where"},
                    {"[[[1]], [2]]", "row 2, column 1: a number stands where"},
                    {R"([[[1, "two"]]])", "at [0][0][1]: the string 'two' is not a number"},
                    {R"(["1,5"])", "row 1: the string '1,5' has a decimal comma"},
                    {R"(["1"])", "row 1: '1' is a string"},
                    {R"([{"a": 1}])", "row 1: an object stands where"},
                    {R"({"a": {"b": 1}})", "tensor 'a': an object stands where"},
                    {R"({"a": 1, "a": 2})", "tensor 'a': it is listed twice"},
                    {"[1, 18446744073709551616]", "row 2: '18446744073709551616' is too large"},
                    {"[1]\0[2]"s, "invalid JSON: byte 4"},
                    {"{}", "the object is empty"},
                    {" \n", "the file is empty"},
                    {std::string(100'000, '['), "arrays are nested too deep"}});
  for (const auto& [text, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"[1,\n2,\n]", "no comma after"},
           {"[1,\n2,\n]", "line 3"},
           {"[.5]", "as in 0.5"},
           {"[True]", "lower case"},
           {"[NaN]", "in double quotes"},
           {"[-Infinity]", "in double quotes"},
           {"[1]\n[2]", "jq -s"},
           {"[1, 2", "end of input"}}) {
    EXPECT_THAT(Describe(ReadString("x.json", text)), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace halfpipe::cli
