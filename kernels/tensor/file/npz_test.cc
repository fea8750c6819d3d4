#include <zip.h>

#include <cstring>
#include <numeric>
#include <random>

#include "kernels/tensor/file/testing.h"

namespace halfpipe {
namespace {

using Members = std::vector<std::pair<std::string, std::string>>;

std::string Zip(const Members& members, int method = ZIP_CM_DEFLATE) {
  zip_source_t* const buffer = zip_source_buffer_create(nullptr, 0, 0, nullptr);
  zip_source_keep(buffer);
  zip_t* const zip = zip_open_from_source(buffer, ZIP_TRUNCATE, nullptr);
  for (const auto& [name, bytes] : members) {
    zip_source_t* const source = zip_source_buffer(zip, bytes.data(), bytes.size(), 0);
    zip_set_file_compression(zip, zip_file_add(zip, name.c_str(), source, 0), method, 1);
  }
  EXPECT_EQ(zip_close(zip), 0);
  zip_stat_t info;
  zip_source_stat(buffer, &info);
  std::string archive(info.size, '\0');
  zip_source_open(buffer);
  zip_source_read(buffer, archive.data(), archive.size());
  zip_source_close(buffer);
  zip_source_free(buffer);
  return archive;
}

// Offsets in a member's entry in the central directory.
constexpr int kCrc = 16;
constexpr int kCompressedSize = 20;
constexpr int kSize = 24;

// Overwrites a field of the last member's entry.
std::string Patched(std::string archive, int field, uint32_t value) {
  std::memcpy(&archive[archive.rfind("PK\1\2") + field], &value, sizeof(value));
  return archive;
}

absl::StatusOr<TensorFile> Parse(const std::string& bytes, const ReadOptions& options = {}) {
  return ParseNpz(std::as_bytes(std::span(bytes)), options);
}

TEST(Npz, ReadsArraysAndPassesOverTheRest) {
  const Members members = {
      {"arr_0.npy", Npy(">i2", "2, 3", Bytes<int16_t>({256, 1024, 512, 1280, 768, 1536}), true)},
      {"layer/é.NPY", Npy("|V2", "", Bytes<uint16_t>({0x3fc0}))},
      {".bias.npy", Npy("<u4", "0,", "")},
      {"config.npy", Npy("|O", "", "pickle")},
      {"table.npy", RawNpy("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}", "")},
      {"README", "text"},
      {"layer/", ""},
      {".DS_Store", "sidecar"},
      {"layer/._é.NPY", "sidecar"},
      {"__MACOSX/._arr_0.npy", "sidecar"},
  };
  for (const int method : {ZIP_CM_STORE, ZIP_CM_DEFLATE}) {
    const absl::StatusOr<TensorFile> file = Parse(Zip(members, method));
    ASSERT_EQ(Describe(file),
              ".bias = i64[0]; arr_0 = i32[2, 3] 1 2 3 4 5 6; layer/é = bf16[] 1.5");
    EXPECT_TRUE(file->is_checkpoint);
    ASSERT_EQ(file->warnings.size(), 3U);
    EXPECT_TRUE(Holds(file->warnings[0], "'config': skipped, as it holds pickled"));
    EXPECT_TRUE(Holds(file->warnings[1], "'table': skipped, as its type 'structured'"));
    EXPECT_TRUE(Holds(file->warnings[2], "'README': skipped, as it is not a .npy file"));
  }
}

TEST(Npz, ReordersLargeFortranArrays) {
  for (const auto& [rows, columns] : {std::pair{5000, 70}, {270'000, 2}}) {
    std::vector<int32_t> stored;
    for (int column = 0; column < columns; ++column) {
      for (int row = 0; row < rows; ++row) stored.push_back(row * columns + column);
    }
    const std::string array = Npy("<i4", absl::StrCat(rows, ",", columns), Bytes(stored), true);
    const Tensor tensor = Parse(Zip({{"w.npy", array}})).value().tensors[0].tensor;
    std::iota(stored.begin(), stored.end(), 0);
    EXPECT_TRUE(std::equal(stored.begin(), stored.end(), tensor.view<int32_t>().begin()));
  }
}

TEST(Npz, ReservesEveryArrayBeforeItInflatesAny) {
  const std::string zeros = Npy("<f8", "100000,", std::string(800'000, '\0'));
  // The first array's CRC is wrong, which only inflating all of it can show.
  std::string archive = Zip({{"a.npy", zeros}, {"b.npy", zeros}});
  archive[archive.find("PK\1\2") + kCrc] ^= 1;
  const auto reserve = [](const std::string& name, const TensorType& type) {
    return name == "b" ? absl::ResourceExhaustedError(type.ToString()) : absl::OkStatus();
  };
  EXPECT_EQ(Describe(Parse(archive, {.reserve = reserve})),
            "RESOURCE_EXHAUSTED: tensor 'b': f32[100000]");
  EXPECT_TRUE(Holds(Describe(Parse(archive)), "tensor 'a': CRC error"));
}

TEST(Npz, DamageIsNamed) {
  const std::string array = Npy("|u1", "400,", std::string(400, 'x'));
  const std::string good = Zip({{"w.npy", array}});
  std::string flipped = Zip({{"w.npy", array}}, ZIP_CM_STORE);
  flipped[flipped.find("xxxx")] = 'y';
  const Members cases = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {good.substr(0, good.size() - 30), "damaged or truncated"},
      {"PK\5\6" + std::string(18, '\0'), "holds no tensor"},
      {flipped, "'w': CRC error"},
      {Patched(good, kSize, 1 << 30), "'w.npy' claims 1073741824 bytes"},
      {Patched(good, kCompressedSize, 1 << 30), "more than the archive can hold"},
      {Patched(Zip({{"w.npy", array + "more"}}), kSize, array.size()), "'w': "},
      {Patched(Zip({{"w.npy", array.substr(0, 300)}}), kSize, array.size()), "'w': "},
      {Zip({{"w.npy", array + "more"}}), "4 bytes after its array"},
      {Zip({{"w.npy", Npy("<f4", "1099511627776,", "")}}), "'w.npy': the file is truncated"},
      {Zip({{"w.npy", "some other text"}}), "'w.npy': not a .npy file"},
      {Zip({{"w.npy", array}, {"w.NPY", array}}), "twice"},
      {Zip({{"a.txt", "a"}, {"b.txt", "b"}}), "no tensor that can be loaded: 'a.txt'"},
      {Zip({{"model/data.pkl", "pickle"}, {"model/data/0", "x"}}), "PyTorch"},
  };
  for (const auto& [bytes, cause] : cases) {
    const absl::StatusOr<TensorFile> file = Parse(bytes);
    EXPECT_TRUE(absl::IsInvalidArgument(file.status())) << cause;
    EXPECT_TRUE(Holds(Describe(file), cause));
  }
}

TEST(Npz, DamageNeverChangesAValueUnnoticed) {
  std::mt19937 random(1);
  for (const int method : {ZIP_CM_STORE, ZIP_CM_DEFLATE}) {
    const std::string good = Zip({{"w.npy", Npy("|u1", "60,", std::string(60, '\7'))}}, method);
    const std::string values = Describe(Parse(good)).substr(1);
    for (int trial = 0; trial < 3000; ++trial) {
      std::string bytes = good;
      for (int edit = 0; edit <= trial % 2; ++edit) bytes[random() % good.size()] = random();
      const absl::StatusOr<TensorFile> file = Parse(bytes);
      ASSERT_TRUE(file.ok() ? Describe(file).ends_with(values)
                            : absl::IsInvalidArgument(file.status()))
          << Describe(file);
    }
  }
}

}  // namespace
}  // namespace halfpipe
