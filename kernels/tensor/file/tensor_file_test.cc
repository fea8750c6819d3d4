#include "halfpipe/tensor_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "kernels/tensor/file/testing.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

std::string Entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return absl::StrCat("\"", name, R"(": {"shape": [)", shape, R"(], "data_offsets": [)", offsets,
                      R"(], "dtype": ")", dtype, "\"}");
}

std::string Safetensors(const std::vector<std::string>& entries, const std::string& data) {
  const std::string json = "{" + absl::StrJoin(entries, ",") + "}";
  return Bytes<uint64_t>({json.size()}) + json + data;
}

absl::StatusOr<TensorFile> Parse(const std::string& bytes, const ReadOptions& options = {}) {
  // In a block of their own, so that AddressSanitizer sees any overrun.
  const std::vector<char> copy(bytes.begin(), bytes.end());
  const auto parse = bytes.starts_with("\x93NUM") ? ParseNpy : ParseSafetensors;
  return parse(std::as_bytes(std::span(copy)), options);
}

Tensor Make(DType dtype, Shape shape, const std::vector<double>& values) {
  return Tensor::FromValues({dtype, std::move(shape)}, values).value();
}

const std::string& MixedCheckpoint() {
  static const std::string kBytes =
      Safetensors({Entry("w", "F32", "2", "3,11"), R"("__metadata__": {"format": "pt"})",
                   Entry("empty", "F16", "0,2", "3,3"), Entry("eight", "F8_E4M3", "2", "1,3"),
                   Entry("mask", "U8", "", "0,1")},
                  "\xff--" + Bytes<float>({1.5, 1e6}));
  return kBytes;
}

TEST(Npy, ReadsEveryForm) {
  const std::string halves = Bytes<uint16_t>({0x3c00, 0xc000});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {Npy("<f2", "2,", halves), "f16[2] 1 -2"},
      {Npy("<f2", "2,", halves, false, 2), "f16[2] 1 -2"},
      {Npy("<f2", "2,", halves, true, 3), "f16[2] 1 -2"},
      {Npy("<f2", "1L, 2L", halves), "f16[1, 2] 1 -2"},
      {Npy(">f2", "2,", Bytes<uint16_t>({0x003c, 0x00c0})), "f16[2] 1 -2"},
      {Npy("|V2", "", Bytes<uint16_t>({0x3fc0})), "bf16[] 1.5"},
      {Npy(">f8", "", Bytes<uint64_t>({0xf83f})), "f32[] 1.5"},
      {Npy("<f8", "3, 0", "", true), "f32[3, 0]"},
      {Npy("<i8", "1,", Bytes<int64_t>({-5})), "i64[1] -5"},
      {Npy("|i1", "1,", "\xff"), "i8[1] -1"},
      {Npy("|u1", "1,", "\xff"), "u8[1] 255"},
      {Npy(">i2", "1,", "\xff\xfe"), "i32[1] -2"},
      {Npy("<u2", "1,", "\xff\xff"), "i32[1] 65535"},
      {Npy(">u4", "1,", Bytes<uint8_t>({0, 0, 1, 2})), "i64[1] 258"},
      {Npy("<u8", "1,", Bytes<uint64_t>({7})), "i64[1] 7"},
      {Npy("|b1", "3,", Bytes<uint8_t>({0, 1, 200})), "bool[3] 0 1 1"},
      {Npy("|u1", "2, 3", "\1\4\2\5\3\6", true), "u8[2, 3] 1 2 3 4 5 6"},
      {RawNpy(R"({"shape":(2,),"descr":"=f2","fortran_order":False})", halves), "f16[2] 1 -2"},
  };
  for (const auto& [bytes, want] : cases) EXPECT_EQ(Describe(Parse(bytes)), want);
}

TEST(Npy, ReordersLargeFortranArrays) {
  for (const Shape& shape : {Shape{3, 4, 5}, Shape{1, 3, 90'000}, Shape{67, 61, 70}}) {
    std::vector<int32_t> stored;
    for (int64_t k = 0; k < shape[2]; ++k) {
      for (int64_t j = 0; j < shape[1]; ++j) {
        for (int64_t i = 0; i < shape[0]; ++i) stored.push_back((i * shape[1] + j) * shape[2] + k);
      }
    }
    const Tensor tensor =
        Parse(Npy("<i4", absl::StrJoin(shape, ","), Bytes(stored), true)).value().tensors[0].tensor;
    std::iota(stored.begin(), stored.end(), 0);
    EXPECT_TRUE(std::equal(stored.begin(), stored.end(), tensor.view<int32_t>().begin()));
  }
}

TEST(Npy, ConvertsDoublesInOneRoundingAndCountsOverflows) {
  std::vector<double> values(70'001, 2049.00001);
  values[1] = INFINITY;
  values[2] = NAN;
  values[3] = values[69'999] = -1e5;
  const TensorFile file = Parse(Npy("<f8", "70001,", Bytes(values)), {DType::kF16}).value();
  EXPECT_EQ(file.tensors[0].tensor.ValueAt(69'999), -INFINITY);
  EXPECT_EQ(file.tensors[0].tensor.ValueAt(70'000), 2050);
  EXPECT_EQ(file.tensors[0].overflows, 2);
  EXPECT_TRUE(Holds(file.warnings.at(0), "f16 for 2 of 70001 values"));
}

TEST(Npy, WarnsOfASecondArray) {
  const std::string one = Npy("|u1", "1,", "\1");
  EXPECT_TRUE(Parse(one)->warnings.empty());
  EXPECT_TRUE(Holds(Parse(one + one)->warnings.at(0), "after the first array"));
}

TEST(Safetensors, ReadsUnalignedTensorsAndSkipsForeignTypes) {
  const absl::StatusOr<TensorFile> file = Parse(MixedCheckpoint());
  ASSERT_EQ(Describe(file), "empty = f16[0, 2]; mask = u8[] 255; w = f32[2] 1.5 1e+06");
  EXPECT_TRUE(Holds(file->warnings.at(0), "'eight': skipped, as its type 'F8_E4M3'"));
  EXPECT_EQ(Describe(Parse(MixedCheckpoint(), {DType::kBf16})),
            "empty = bf16[0, 2]; mask = u8[] 255; w = bf16[2] 1.5 999424");
  EXPECT_TRUE(Holds(Describe(Parse(MixedCheckpoint(), {DType::kI32})), "not i32"));
}

TEST(Safetensors, ReservesEachTensorAsItWillBeHeld) {
  std::string asked;
  const auto reserve = [&](const std::string& name, const TensorType& type) {
    absl::StrAppend(&asked, type.ToString(), " ");
    return name == "w" ? absl::ResourceExhaustedError("full") : absl::OkStatus();
  };
  EXPECT_EQ(Describe(Parse(MixedCheckpoint(), {DType::kF16, reserve})),
            "RESOURCE_EXHAUSTED: tensor 'w': full");
  EXPECT_EQ(asked, "u8[] f16[0, 2] f16[2] ");
}

TEST(Safetensors, UnsignedIntegersKeepEveryDigit) {
  const TensorFile file =
      Parse(Safetensors({Entry("a", "U32", "", "0,4"), Entry("b", "U64", "", "4,12")},
                        Bytes<uint32_t>({UINT32_MAX}) + Bytes<uint64_t>({INT64_MAX})))
          .value();
  EXPECT_EQ(file.tensors[0].tensor.view<int64_t>()[0], int64_t{UINT32_MAX});
  EXPECT_EQ(file.tensors[1].tensor.view<int64_t>()[0], INT64_MAX);
}

TEST(Safetensors, ReadsOnlyWhatIsAskedFor) {
  const absl::StatusOr<TensorFile> file = Parse(MixedCheckpoint(), {.only = {"mask"}});
  ASSERT_EQ(Describe(file), "mask = u8[] 255");
  EXPECT_TRUE(file->warnings.empty());
  EXPECT_TRUE(Holds(Describe(Parse(MixedCheckpoint(), {.only = {"w", "z"}})), "named 'z'"));
  EXPECT_TRUE(Holds(Describe(Parse(MixedCheckpoint(), {.only = {"w", "eight"}})), "'F8_E4M3'"));
}

TEST(Damage, IsNamed) {
  const std::string a = Entry("a", "U8", "2", "0,2");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"\x1f\x8b\x08........", "gzip"},
      {"<!DOCTYPE html>", "web page"},
      {"just some text", "not a .safetensors file"},
      {Npy("<f4", "1,", "abc"), "truncated"},
      {Npy("<f4", "1099511627776,", ""), "truncated"},
      {Npy("<f4", "4294967296, 4294967296", ""), "2^40"},
      {Npy("<f4", "99999999999999999999,", ""), "expected a size"},
      {Npy("<f4", "-1,", ""), "negative"},
      {Npy("|u1", "1,1,1,1,1,1,1,1,1", "x"), "rank 9"},
      {Npy("<c8", "0,", ""), "'<c8' is not supported"},
      {Npy("<u8", "2,", Bytes<uint64_t>({1, uint64_t{1} << 63})), "9223372036854775808, element 1"},
      {Safetensors({Entry("seed", "U64", "", "0,8")}, std::string(8, '\xff')),
       "'seed': the u64 value 18446744073709551615"},
      {Safetensors({}, ""), "holds no tensor"},
      {Safetensors({Entry("z", "C64", "0", "0,0")}, ""), "'z' is skipped, as its type 'C64'"},
      {Npy("|O", "1,", "pickle"), "'|O' is not supported"},
      {Npy("|u1", "", "x", false, 4), "version 4"},
      {RawNpy("{'descr': [('a', '<f4')]}", ""), "structured"},
      {RawNpy("{'descr': '<f4'}", ""), "lacks"},
      {Safetensors({a}, "x"), "truncated"},
      {Safetensors({a}, "xyz"), "last 1 bytes"},
      {Safetensors({a, a}, "xy"), "twice"},
      {Safetensors({a, Entry("b", "U8", "2", "0,2")}, "xy"), "overlap"},
      {Safetensors({Entry("a", "U8", "1", "1,2")}, "xy"), "bytes before it"},
      {Safetensors({Entry("a", "F16", "2", "0,2")}, "xy"), "takes 4 bytes"},
      {Safetensors({Entry("a", "U8", "2", "2,0")}, "xy"), "data_offsets"},
      {Safetensors({Entry("a", "U8", "-2", "0,2")}, "xy"), "'shape'"},
      {Safetensors({Entry("a", "U8", "[2]", "0,2")}, "xy"), "'shape'"},
      {Safetensors({Entry("a", "F4", "", "0,9223372036854775807")}, ""), "truncated"},
      {Safetensors({R"("a\n": 1)"}, ""), R"('a\n': it lacks)"},
      {Safetensors({R"("a": {)"}, ""), "invalid JSON"},
      {Safetensors({R"("__metadata__": )" + std::string(100'000, '[')}, ""), "nested"},
  };
  for (const auto& [bytes, cause] : cases) {
    const absl::StatusOr<TensorFile> file = Parse(bytes);
    EXPECT_TRUE(absl::IsInvalidArgument(file.status())) << cause;
    EXPECT_TRUE(Holds(Describe(file), cause));
  }
}

TEST(Damage, NeverClaimsMoreMemoryThanTheFileCouldFill) {
  std::mt19937 random(1);
  for (const std::string& good : {MixedCheckpoint(), Npy(">i2", "2, 3", "aabbccddeeff", true)}) {
    for (size_t size = 0; size < good.size(); ++size) {
      EXPECT_FALSE(Parse(good.substr(0, size)).ok()) << size;
    }
    for (int trial = 0; trial < 4000; ++trial) {
      std::string bytes = good;
      for (int edit = 0; edit <= trial % 3; ++edit) {
        bytes[random() % good.size()] = trial % 2 == 0 ? good[random() % good.size()] : random();
      }
      int64_t claimed = 0;
      const auto reserve = [&](const std::string&, const TensorType& type) {
        claimed += type.bytes();
        return absl::OkStatus();
      };
      const absl::Status status = Parse(bytes, {std::nullopt, reserve}).status();
      ASSERT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
      ASSERT_LE(claimed, 4 * std::ssize(bytes));
    }
  }
}

class FolderTest : public testing::Test {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "halfpipe-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  }
  void TearDown() override { fs::remove_all(folder_); }

  std::string Path(const std::string& name) const { return folder_ + "/" + name; }
  void Put(const std::string& name, const std::string& bytes) const {
    fs::create_directories(fs::path(Path(name)).parent_path());
    std::ofstream(Path(name), std::ios::binary) << bytes;
  }
  std::string Read(const std::string& name) const { return Describe(ReadTensorFile(Path(name))); }

  std::string folder_;
};

TEST_F(FolderTest, ShardsFollowTheirIndexThroughACachesLinks) {
  Put("blobs/0", R"({"metadata": {"total_size": 2}, "weight_map": {"b": "one", "a": "two"}})");
  Put("blobs/1", Safetensors({Entry("a", "U8", "", "0,1"), Entry("b", "U8", "", "1,2")}, "\7\2"));
  Put("blobs/2", Safetensors({Entry("a", "U8", "", "0,1")}, "\1"));
  fs::create_directory(Path("m"));
  EXPECT_TRUE(Holds(Read("m"), "holds no .safetensors file"));
  fs::create_symlink("../blobs/0", Path("m/unet.safetensors.index.json"));
  fs::create_symlink("../blobs/1", Path("m/one"));
  fs::create_symlink("../blobs/2", Path("m/two"));
  EXPECT_EQ(Read("m"), "a = u8[] 1; b = u8[] 2");
  EXPECT_EQ(Read("m/unet.safetensors.index.json"), Read("m"));

  Put("blobs/2", Safetensors({}, ""));
  EXPECT_TRUE(Holds(Read("m"), "m/two: it lacks the tensor 'a'"));
  fs::remove(Path("blobs/2"));
  EXPECT_TRUE(Holds(Read("m"), "NOT_FOUND: " + Path("m/two")));
  Put("m/model.safetensors", Safetensors({Entry("c", "U8", "", "0,1")}, "\3"));
  EXPECT_EQ(Read("m"), "c = u8[] 3");
}

TEST_F(FolderTest, AFoldersOneCheckpointMayHaveAnyName) {
  const std::string one = Safetensors({Entry("a", "U8", "", "0,1")}, "\1");
  for (const char* hidden : {"._b.safetensors", ".DS_Store", "._b.safetensors.index.json"}) {
    Put(absl::StrCat("m/", hidden), "sidecar");
  }
  fs::create_symlink("user@host.1234", Path("m/.#b.npz"));
  Put("m/old.npz/note", "a folder");
  Put("m/Adapter.SAFETENSORS", one);
  EXPECT_EQ(Read("m"), "a = u8[] 1");

  ASSERT_TRUE(WriteNpz(Path("m/b.npz"), {{{"b", Make(DType::kI32, {}, {2})}}}).ok());
  EXPECT_TRUE(Holds(Read("m"), "name one of 'Adapter.SAFETENSORS', 'b.npz'"));
  fs::rename(Path("m/Adapter.SAFETENSORS"), Path("m/MODEL.SAFETENSORS"));
  EXPECT_EQ(Read("m"), "a = u8[] 1");
  fs::remove(Path("m/MODEL.SAFETENSORS"));
  EXPECT_EQ(Read("m"), "b = i32[] 2");

  // A download that stopped after its first shard is not the model.
  Put("part/model-00001-of-00002.safetensors", one);
  EXPECT_TRUE(Holds(Read("part"), "shards without their *.safetensors.index.json"));
}

TEST_F(FolderTest, APipeIsReadToItsEndIfAccepted) {
  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  const std::jthread late_writer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    Put("pipe", Npy("|u1", "300000,", std::string(300'000, '\5')));
  });
  const TensorFile file = ReadTensorFile(Path("pipe"), {.accept_pipe = true}).value();
  EXPECT_EQ(file.tensors[0].tensor.ValueAt(299'999), 5);
}

TEST_F(FolderTest, AnIndexCannotLeaveItsFolder) {
  Put("outside", Safetensors({Entry("a", "U8", "", "0,1")}, "\1"));
  for (const std::string& shard : {std::string("../outside"), Path("outside")}) {
    Put("m/model.safetensors.index.json", R"({"weight_map": {"a": ")" + shard + "\"}}");
    EXPECT_TRUE(Holds(Read("m"), "not a path inside the index's folder"));
  }
}

TEST_F(FolderTest, WhatIsWrittenReadsBack) {
  std::vector<FileTensor> tensors;
  for (const DType dtype :
       {DType::kBf16, DType::kBool, DType::kF16, DType::kF32, DType::kI32, DType::kI64}) {
    tensors.push_back({absl::StrCat(DTypeName(dtype), "\"é"), Make(dtype, {3}, {1, 0, 1})});
  }
  tensors.push_back({"none", Tensor()});
  tensors.push_back({"scalar", Make(DType::kF16, {}, {2.5})});
  ASSERT_TRUE(WriteSafetensors(Path("all.safetensors"), tensors).ok());
  EXPECT_EQ(Read("all.safetensors"), Describe(TensorFile{.tensors = tensors}));
  ASSERT_EQ(WriteNpz(Path("all.npz"), tensors), absl::OkStatus());
  EXPECT_EQ(Read("all.npz"), Describe(TensorFile{.tensors = tensors}));
  for (const FileTensor& entry : tensors) {
    ASSERT_TRUE(WriteNpy(Path("x.npy"), entry.tensor).ok());
    EXPECT_EQ(Read("x.npy"), Describe(TensorFile{.tensors = {{"", entry.tensor}}}));
    EXPECT_EQ((fs::file_size(Path("x.npy")) - entry.tensor.bytes()) % 64, 0U);
  }
}

TEST_F(FolderTest, AFailedWriteChangesNothing) {
  const Tensor small = Make(DType::kI32, {}, {7});
  ASSERT_TRUE(WriteNpy(Path("x"), small).ok());
  for (const char* name : {"a", "__metadata__", "\xff"}) {
    EXPECT_FALSE(WriteSafetensors(Path("x"), {{{"a", small}, {name, small}}}).ok()) << name;
  }
  for (const char* name : {"a", "\xff"}) {
    EXPECT_FALSE(WriteNpz(Path("x"), {{{"a", small}, {name, small}}}).ok()) << name;
  }
  EXPECT_TRUE(absl::IsNotFound(WriteNpy(Path("absent/x"), small)));
  fs::permissions(Path("x"), fs::perms::owner_read);
  EXPECT_TRUE(Holds(WriteNpy(Path("x"), Tensor()).ToString(), "read-only"));
  fs::permissions(Path("x"), fs::perms::owner_all);

  // As if the disk filled up partway.
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{200, before.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const Tensor large = Make(DType::kF32, {99}, std::vector<double>(99));
  const absl::Status full = WriteNpy(Path("x"), large);
  const absl::Status full_zip = WriteNpz(Path("x"), {{{"large", large}}});
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(Holds(full.ToString(), Path("x") + ": cannot write"));
  EXPECT_TRUE(Holds(full_zip.ToString(), Path("x") + ": cannot write"));

  EXPECT_EQ(Read("x"), "i32[] 7");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(FolderTest, WritingKeepsLinksPermissionsAndPipes) {
  const Tensor tensor = Make(DType::kI32, {}, {7});
  Put("private", "old");
  fs::permissions(Path("private"), fs::perms::owner_all);
  fs::create_symlink("private", Path("link"));
  ASSERT_TRUE(WriteNpy(Path("link"), tensor).ok());
  EXPECT_EQ(Read("private"), "i32[] 7");
  EXPECT_EQ(fs::status(Path("private")).permissions(), fs::perms::owner_all);
  fs::create_symlink("not yet", Path("dangling"));
  ASSERT_TRUE(WriteNpy(Path("dangling"), tensor).ok());
  EXPECT_EQ(Read("not yet"), "i32[] 7");

  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  EXPECT_TRUE(Holds(Read("pipe"), "not a regular file"));
  const int reader = open(Path("pipe").c_str(), O_RDONLY | O_NONBLOCK);
  ASSERT_TRUE(WriteNpy(Path("pipe"), tensor).ok());
  std::string piped(fs::file_size(Path("private")), '\0');
  EXPECT_EQ(read(reader, piped.data(), piped.size()), std::ssize(piped));
  close(reader);
  EXPECT_EQ(Describe(Parse(piped)), "i32[] 7");
}

}  // namespace
}  // namespace halfpipe
