// The NAME.hp files in the folders of --programs.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace halfpipe {

struct ProgramFile {
  bool operator==(const ProgramFile&) const = default;

  std::string name() const { return path.stem().string(); }
  absl::StatusOr<std::string> Read() const;

  // As in --programs.
  std::string folder;
  // In that folder, for messages.
  std::filesystem::path path;
  // Where it is read from, which stays the same when a link to the folder is swapped.
  std::filesystem::path source;
  // Why it cannot be read.
  absl::Status error;
  int64_t bytes = 0;
  // Its device, inode and times, so that it differs after any write or replacement.
  std::array<int64_t, 6> stamp{};
};

// Two listings are equal only if no file changed between them.
struct ProgramListing {
  bool operator==(const ProgramListing&) const = default;

  // Hidden files are left out. It opens no file but the folders.
  static ProgramListing Of(const std::vector<std::string>& folders);

  // In the order of the folders, and then of the names.
  std::vector<ProgramFile> files;
  std::map<std::string, absl::Status> unreadable_folders;
};

}  // namespace halfpipe
