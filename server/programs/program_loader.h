// Keeps the named programs in step with their files and with the resident tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/programs/named_program.h"
#include "server/programs/program_files.h"
#include "server/programs/programs.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

// Its functions read files and compile, so it needs a thread of its own. Not thread-safe.
class ProgramLoader {
 public:
  // Something for the log.
  struct Notice {
    bool is_warning = false;
    // It holds none of a program's text.
    std::string summary;
    // It may quote the program. Empty if there is no more to say.
    std::string detail;
  };
  struct Overview {
    std::map<std::string, bool> is_ready;  // by name
    // Files and folders whose present contents are not served.
    int broken_files = 0;
  };
  struct Options {
    std::vector<std::string> folders;
    std::set<std::string> load_prefixes;
    std::function<void(const Notice&)> on_notice;
    // Called just before the programs that it lists are published.
    std::function<void(const Overview&)> on_change;
  };

  // `store` and `programs` must outlive it.
  ProgramLoader(TensorStore& store, Programs& programs, Options options);

  // The first read. It fails on a broken file, with its path and the position in it.
  absl::Status Start();
  // Call it a few times a second. It reloads once changed files have stayed the same from one call
  // to the next, since an editor saves in several steps and a deployment copies several files.
  void Poll();
  // Rereads every file now.
  void Reload();
  // Checks the programs against the resident tensors, if those have changed. A version that was
  // held back because it did not match them takes effect once it does.
  void Refresh();

 private:
  using Version = std::shared_ptr<const NamedProgram>;
  struct Problem {
    std::string path;
    absl::Status error;
    bool may_quote_program = false;
  };
  struct Entry {
    ProgramFile file;
    Version served;  // null if the file has never been good
    bool is_ready = false;
    // The file's version, if it is not served only because of the resident tensors.
    Version held_back;
    // Why `served` is not the file's version.
    std::optional<Problem> problem;
  };

  // Returns false, and changes nothing, if a file changed while they were read.
  bool TryToLoad();
  void Update(Entry& entry, const absl::StatusOr<std::string>& text);
  void Serve(Entry& entry, Version version);
  // Returns whether that changed.
  bool UpdateReadiness(Entry& entry, bool is_new);
  NamedProgram::SharedDescription Describe(const Version& version) const;
  std::vector<Problem> Problems() const;
  void Publish();

  TensorStore& store_;
  Programs& programs_;
  const Options options_;
  std::map<std::string, Entry> entries_;
  // Folders that cannot be read, and files whose name is taken.
  std::vector<Problem> other_problems_;

  ProgramListing loaded_;
  ProgramListing last_polled_;
  int unsettled_polls_ = 0;
  uint64_t refreshed_revision_ = ChangeLog::kNoRevision;
};

}  // namespace halfpipe
