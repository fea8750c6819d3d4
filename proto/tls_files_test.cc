#include "proto/tls_files.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "proto/text_file.h"

namespace halfpipe {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class TlsFilesTest : public testing::Test {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "halfpipe-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    paths_ = {folder_ + "/crt", folder_ + "/key", folder_ + "/ca"};
    first_ = Issue("-nodes");
    second_ = Issue("-nodes");
    Install(first_);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // A self-signed certificate, which is its own authority.
  TlsPem Issue(const std::string& options) const {
    const std::string command =
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test " + options +
        " 2>/dev/null -out '" + folder_ + "/new.crt' -keyout '" + folder_ + "/new.key'";
    EXPECT_EQ(std::system(command.c_str()), 0);
    const std::string certificate = ReadTextFile(folder_ + "/new.crt").value();
    return {certificate, ReadTextFile(folder_ + "/new.key").value(), certificate};
  }

  void Install(const TlsPem& pem) const {
    std::ofstream(paths_.certificate) << pem.certificate;
    std::ofstream(paths_.key) << pem.key;
    std::ofstream(paths_.ca) << pem.ca;
  }

  absl::StatusOr<std::unique_ptr<TlsReloader>> Open() {
    return TlsReloader::Open(
        paths_, [this](const std::string& line) { warnings_.push_back(line); },
        std::chrono::milliseconds(0));
  }

  std::string folder_;
  TlsPaths paths_;
  TlsPem first_;
  TlsPem second_;
  std::vector<std::string> warnings_;
};

TEST_F(TlsFilesTest, ABadFileIsAnErrorAtFirstAndOneWarningLater) {
  const std::string& chain = first_.certificate;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {paths_.certificate, ""},
      {paths_.certificate, chain.substr(0, 200)},
      {paths_.certificate, chain + chain.substr(0, 200)},
      {paths_.certificate, second_.certificate},
      {paths_.key, "\n"},
      {paths_.key, first_.key.substr(0, 100)},
      {paths_.key, second_.key},
      {paths_.key, Issue("-passout pass:secret").key},
      {paths_.ca, ""},
      {paths_.ca, "not PEM"},
      {paths_.ca, first_.key},
      {paths_.ca, chain + chain.substr(0, 200)},
      {paths_.ca, chain + chain.substr(0, 3)},
      {paths_.ca, chain + chain.substr(0, 15)},
  };
  for (const auto& [path, text] : cases) {
    Install(first_);
    warnings_.clear();
    const std::unique_ptr<TlsReloader> reloader = Open().value();
    const std::shared_ptr<const TlsPem> good = reloader->Current();
    std::ofstream(path) << text;
    EXPECT_EQ(reloader->Current(), good) << text;
    EXPECT_EQ(reloader->Current(), good) << text;
    EXPECT_THAT(warnings_, ElementsAre(HasSubstr(path))) << text;
    EXPECT_THAT(Open().status().ToString(), HasSubstr(path)) << text;
  }
}

TEST_F(TlsFilesTest, ARenewalIsTakenOnceTheKeyAndCertificateMatch) {
  const std::unique_ptr<TlsReloader> reloader = Open().value();
  std::filesystem::remove(paths_.key);
  EXPECT_EQ(*reloader->Current(), first_);
  Install({second_.certificate, first_.key, second_.ca});
  EXPECT_EQ(*reloader->Current(), (TlsPem{first_.certificate, first_.key, second_.ca}));
  Install(second_);
  EXPECT_EQ(*reloader->Current(), second_);
}

TEST_F(TlsFilesTest, TakesBundlesCommentsAndOneFileForBoth) {
  const std::string both = "# renewed\n" + first_.key + first_.certificate + "# the end\n";
  Install({both, both, first_.ca + "\nsubject=CN = test\n" + second_.ca});
  EXPECT_EQ(Open().value()->Current()->key, both);
  EXPECT_THAT(warnings_, IsEmpty());
}

}  // namespace
}  // namespace halfpipe
