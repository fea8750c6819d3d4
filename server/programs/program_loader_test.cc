#include "server/programs/program_loader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/memory/byte_size.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pair;

class ProgramLoaderTest : public testing::Test {
 protected:
  ProgramLoaderTest() {
    fs::create_directories(root_ / "a");
    fs::create_directories(root_ / "b");
    EXPECT_TRUE(store_.Preload(ZerosAs("w", {5, 7})).ok());
    EXPECT_TRUE(store_.Preload(ZerosAs("net.bias", {7})).ok());
  }
  ~ProgramLoaderTest() override { fs::remove_all(root_); }

  TensorStore::Write ZerosAs(const std::string& name, const Shape& shape) {
    const TensorType type{DType::kF16, shape};
    const std::vector<double> zeros(type.elements());
    return {name,
            ChargedTensor::Adopt(TensorHandle(*Tensor::FromValues(type, zeros)),
                                 *budget_.Reserve(type.bytes(), "")),
            *budget_.Reserve(ResidentTensor::OverheadBytes(name, type), "")};
  }

  void Store(const std::string& name, const Shape& shape,
             absl::Duration ttl = absl::InfiniteDuration()) {
    std::vector<TensorStore::Write> writes;
    writes.push_back(ZerosAs(name, shape));
    ASSERT_TRUE(store_.Commit(std::move(writes), ttl).ok());
  }

  void Save(const std::string& path, const std::string& text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  // The error's message, or "".
  std::string Start() { return std::string(loader_.Start().message()); }

  void Settle() {
    loader_.Poll();
    loader_.Poll();
  }

  std::string TextOf(const std::string& name) const {
    const auto program = programs_.Find(name);
    return program.ok() ? (*program)->text() : "absent";
  }

  // As "x: f16[-1] -> y: f16[2]", or else the error.
  std::string SignatureOf(const std::string& name) {
    const auto description = programs_.Find(name).value()->Describe(store_).value();
    if (!description->error.ok()) return std::string(description->error.message());
    std::string text;
    for (const auto* ports : {&description->inputs, &description->outputs}) {
      for (const auto& [port, dtype, shape] : *ports) {
        absl::StrAppend(&text, port, ": ", TensorType{dtype, shape}.ToString(), " ");
      }
      text += "-> ";
    }
    return text.substr(0, text.size() - 4);
  }

  const fs::path root_ = absl::StrCat(testing::TempDir(), "program_loader_test.", getpid());
  absl::Duration now_;
  MemoryBudget budget_{16 * kMiB};
  TensorStore store_{budget_, {"w", "net"}, [this] { return now_; }};
  Programs programs_;
  std::string log_;
  ProgramLoader::Overview overview_;
  ProgramLoader loader_{store_,
                        programs_,
                        {.folders = {root_ / "a", root_ / "b"},
                         .load_prefixes = {"w", "net"},
                         .on_notice = [this](const auto& notice) { log_ += notice.summary + "\n"; },
                         .on_change = [this](const auto& overview) { overview_ = overview; }}};
};

TEST_F(ProgramLoaderTest, DescribesProgramsBySizesThatResidentsFixAndSizesThatVary) {
  Save("a/linear.hp", "x: f16[B, K]\nw: f16[N, K]\ny = x @ w.T\ns = sum(y, axis=0)\nreturn y, s");
  Save("b/best.hp", "x: f32[N]\nv, i = topk(x, 10)\nhead = x[:60]\nreturn i, head");
  ASSERT_EQ(Start(), "");
  EXPECT_EQ(SignatureOf("linear"), "x: f16[-1, 7] -> y: f16[-1, 5] s: f16[5]");
  EXPECT_EQ(SignatureOf("best"), "x: f32[-1] -> i: i64[10] head: f32[-1]");
  EXPECT_THAT(programs_.Find("lineer").status().ToString(), HasSubstr("nearest is 'linear'"));
}

TEST_F(ProgramLoaderTest, TheInputsAreTheSameWhateverIsResident) {
  Store("x", {9});
  Save("a/p.hp", "x: f32[B]\nh = x + 1\nh: f32[B]\nu = u * 2\nu: f32[B]\nh + u");
  ASSERT_EQ(Start(), "");
  EXPECT_EQ(SignatureOf("p"), "x: f32[-1] u: f32[-1] -> result: f32[-1]");
}

TEST_F(ProgramLoaderTest, HiddenAndOtherFilesAreNoPrograms) {
  Save("a/double.HP", "x: f32[B]\nx * 2");
  for (const char* path : {"a/._double.hp", "a/double.hp~", "a/notes.txt"}) Save(path, "(");
  fs::create_symlink("user@host.1234", root_ / "a/.#double.hp");
  ASSERT_EQ(Start(), "");
  EXPECT_THAT(overview_.is_ready, ElementsAre(Pair("double", true)));
}

TEST_F(ProgramLoaderTest, AFileThatNoTensorCouldMendStopsStartUp) {
  for (const char* line :
       {"y = x +", "y = x + net.bais", "y = x @ w[0, 0]", "y = gleu(x + db.v)"}) {
    Save("a/bad.hp", absl::StrCat("x: f16[B]\n", line));
    EXPECT_THAT(Start(), AllOf(HasSubstr("bad.hp: 2:"), HasSubstr(line)));
  }
  Save("a/bad.hp", "f32(1)");
  Save("b/bad.hp", "f32(2)");
  EXPECT_THAT(Start(), HasSubstr("b/bad.hp: another program is named 'bad'"));
  fs::remove_all(root_ / "b");
  EXPECT_THAT(Start(), HasSubstr("/b: No such file"));
}

TEST_F(ProgramLoaderTest, SaysAllThatAProgramLacks) {
  Save("a/p.hp",
       "x: f16[B, K]\ndb.v: f16[N, K]\ndef scaled(t):\n  return t * gain\n"
       "y = scaled(x @ db.v.T).astype(np.float32)\nfor i in range(2):\n  y = y + "
       "db.part[i].b.sum()\n"
       "return y");
  ASSERT_EQ(Start(), "");
  EXPECT_THAT(SignatureOf("p"), HasSubstr("it lacks 'db.part', 'db.v', 'gain'\n2:1:"));
  Store("db.v", {4, 3});
  Store("db.part.0.b", {2});
  EXPECT_THAT(SignatureOf("p"), HasSubstr("it lacks 'gain'\n"));
  Store("gain", {});
  EXPECT_THAT(SignatureOf("p"), HasSubstr("it lacks 'db.part.1.b'\n"));
  Store("db.part.1.b", {2});
  EXPECT_EQ(SignatureOf("p"), "x: f16[-1, 3] -> y: f32[-1, 4]");
}

TEST_F(ProgramLoaderTest, ADescriptionFollowsItsTensors) {
  Store("db.v", {4});
  Save("a/p.hp", "x: f16[B, K]\ndb.v: f16[N, K]\ny = x @ db.v.T");
  ASSERT_EQ(Start(), "");
  EXPECT_THAT(SignatureOf("p"), HasSubstr("but is declared"));
  Store("db.v", {6, 2}, absl::Seconds(1));
  EXPECT_EQ(SignatureOf("p"), "x: f16[-1, 2] -> y: f16[-1, 6]");
  loader_.Refresh();
  EXPECT_TRUE(overview_.is_ready.at("p"));

  const auto program = *programs_.Find("p");
  Store("unrelated", {1});
  EXPECT_NE(program->CachedDescription(store_.snapshot()), nullptr);
  now_ = absl::Seconds(1);
  EXPECT_EQ(program->CachedDescription(store_.snapshot()), nullptr);
  loader_.Refresh();
  EXPECT_FALSE(overview_.is_ready.at("p"));
  EXPECT_THAT(log_, AllOf(HasSubstr("'p' is ready"), HasSubstr("lacks a"), Not(HasSubstr("db.v"))));
}

TEST_F(ProgramLoaderTest, AGuardsErrorIsNotTakenForTheProgramsOwn) {
  Save("a/p.hp", "db.v * 2");
  ASSERT_EQ(Start(), "");
  Store("db.v", {2});
  const auto refuse = [](int64_t) { return absl::CancelledError(); };
  EXPECT_TRUE(absl::IsCancelled((*programs_.Find("p"))->Describe(store_, refuse).status()));
  EXPECT_EQ(SignatureOf("p"), "-> result: f16[2]");
}

TEST_F(ProgramLoaderTest, ChangesApplyTogetherOnceTheySettle) {
  Save("a/kept.hp", "f32(1)");
  Save("a/gone.hp", "f32(2)");
  ASSERT_EQ(Start(), "");
  const auto running = *programs_.Find("kept");
  // As an editor saves: the old file moves aside, and the new one is written in parts.
  fs::rename(root_ / "a/kept.hp", root_ / "a/kept.hp~");
  loader_.Poll();
  Save("a/kept.hp", "f32(3)");
  loader_.Poll();
  Save("a/kept.hp", "f32(3) + 1");
  fs::remove(root_ / "a/gone.hp");
  Save("b/new.hp", "f32(5)");
  loader_.Poll();
  const auto texts = [&] { return std::array{TextOf("kept"), TextOf("gone"), TextOf("new")}; };
  EXPECT_THAT(texts(), ElementsAre("f32(1)", "f32(2)", "absent"));
  loader_.Poll();
  EXPECT_THAT(texts(), ElementsAre("f32(3) + 1", "absent", "f32(5)"));
  EXPECT_EQ(running->text(), "f32(1)");
}

TEST_F(ProgramLoaderTest, AFileThatKeepsChangingDoesNotHoldUpTheRest) {
  ASSERT_EQ(Start(), "");
  Save("a/calm.hp", "f32(1)");
  for (size_t i = 0; i < 20; ++i) {
    Save("a/busy.hp", "f32(1)" + std::string(i, '\n'));
    loader_.Poll();
  }
  EXPECT_EQ(TextOf("calm"), "f32(1)");
}

TEST_F(ProgramLoaderTest, AConfigMapChangesWithItsOneLink) {
  Save("a/..1/kept.hp", "f32(1)");
  Save("a/..1/gone.hp", "f32(2)");
  fs::create_symlink("..1", root_ / "a/..data");
  for (const fs::path name : {"kept.hp", "gone.hp"}) {
    fs::create_symlink("..data" / name, root_ / "a" / name);
  }
  ASSERT_EQ(Start(), "");
  Save("a/..2/kept.hp", "f32(3)");
  Save("a/..2/new.hp", "f32(4)");
  fs::create_symlink("..2", root_ / "a/..data_tmp");
  fs::rename(root_ / "a/..data_tmp", root_ / "a/..data");
  Settle();
  EXPECT_THAT((std::array{TextOf("kept"), TextOf("gone"), TextOf("new")}),
              ElementsAre("f32(3)", "absent", "f32(4)"));
  EXPECT_EQ(overview_.broken_files, 0);
}

TEST_F(ProgramLoaderTest, EveryKindOfBrokenFileKeepsTheLastGoodVersion) {
  const fs::path path = root_ / "b/p.hp";
  const std::vector<std::function<void()>> breakages = {
      [&] { Save("b/p.hp", "secret = 1 +"); },
      [&] { Save("b/p.hp", "secret(1)"); },
      [&] { Save("b/p.hp", "net.secret"); },
      [&] { Save("b/p.hp", ""); },
      [&] { fs::create_directory(path); },
      [&] { fs::create_symlink("nowhere", path); },
      [&] { ASSERT_EQ(mkfifo(path.c_str(), S_IRWXU), 0); },
      [&] { fs::remove(root_ / "b"); },
      [&] {
        Save("b/p.hp", "f32(1)");
        Save("a/p.hp", "f32(2)");
      },
  };
  Save("b/p.hp", "f32(1)");
  ASSERT_EQ(Start(), "");
  for (const auto& breakage : breakages) {
    log_.clear();
    fs::remove(path);
    breakage();
    loader_.Reload();
    EXPECT_EQ(TextOf("p"), "f32(1)") << log_;
    EXPECT_EQ(overview_.broken_files, 1) << log_;
    EXPECT_THAT(log_, AllOf(HasSubstr("cannot load"), Not(HasSubstr("secret"))));
  }
  log_.clear();
  Settle();
  EXPECT_EQ(log_, "");
  fs::remove(path);
  Settle();
  EXPECT_EQ(TextOf("p"), "f32(2)");
  EXPECT_EQ(overview_.broken_files, 0);
}

TEST_F(ProgramLoaderTest, AVersionForOtherShapesWaitsForThem) {
  const std::string narrow = "db.v: f16[2]\ndb.v * 2";
  const std::string wide = "db.v: f16[3]\ndb.v * 2";
  Store("db.v", {2});
  Save("a/p.hp", narrow);
  ASSERT_EQ(Start(), "");
  Save("a/p.hp", wide);
  loader_.Reload();
  EXPECT_EQ(overview_.broken_files, 1);
  ASSERT_TRUE(store_.Erase({"db.v"}).ok());
  loader_.Refresh();
  EXPECT_EQ(TextOf("p"), narrow);
  Store("db.v", {3});
  loader_.Refresh();
  EXPECT_EQ(TextOf("p"), wide);
  EXPECT_EQ(overview_.broken_files, 0);
}

TEST_F(ProgramLoaderTest, CallersMayRaceWithReloadsAndStores) {
  Store("db.v", {1});
  Save("a/p.hp", "db.v * 0");
  ASSERT_EQ(Start(), "");
  std::atomic<bool> done = false;
  const auto call = [&] {
    while (!done) EXPECT_THAT(SignatureOf("p"), HasSubstr("-> result: f16["));
  };
  const std::jthread first(call);
  const std::jthread second(call);
  for (int i = 1; i <= 20; ++i) {
    Store("db.v", {i});
    Save("a/p.hp", absl::StrCat("db.v * ", i));
    loader_.Reload();
    loader_.Refresh();
  }
  done = true;
  EXPECT_EQ(SignatureOf("p"), "-> result: f16[20]");
}

}  // namespace
}  // namespace halfpipe
