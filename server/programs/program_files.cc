#include "server/programs/program_files.h"

#include <sys/stat.h>

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"
#include "server/memory/byte_size.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

// Kubernetes keeps a ConfigMap's files in a folder that this link points to, and swaps the link to
// change them all at once. The visible files are links through it, which it adds and removes later.
constexpr const char* kConfigMapLink = "..data";

absl::Status FileError(const std::error_code& error) {
  return absl::InvalidArgumentError(error.message());
}

bool IsProgramName(const fs::path& name) {
  // Hidden files such as macOS's `._x.hp` and editors' lock files have the same extension.
  return !absl::StartsWith(name.string(), ".") &&
         absl::EqualsIgnoreCase(name.extension().string(), ".hp");
}

bool IsConfigMapFile(const fs::path& path) {
  std::error_code not_a_link;
  return fs::read_symlink(path, not_a_link) == kConfigMapLink / path.filename();
}

// Adds the path of each program in `folder` under its file name.
absl::Status AddSources(const fs::path& folder, std::map<fs::path, fs::path>& sources) {
  std::error_code error;
  const fs::path resolved = fs::canonical(folder, error);
  if (error) return FileError(error);
  for (fs::directory_iterator entry(resolved, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (IsProgramName(path.filename()) && !IsConfigMapFile(path)) sources[path.filename()] = path;
  }
  return error ? FileError(error) : absl::OkStatus();
}

absl::Status Stamp(ProgramFile& file) {
  // Far above the language's own limit, whose error is the clearer one.
  constexpr int64_t kMostFileBytes = 16 * kMiB;
  struct stat info{};
  if (stat(file.source.c_str(), &info) != 0) return FileError({errno, std::generic_category()});
  file.stamp = {static_cast<int64_t>(info.st_dev),
                static_cast<int64_t>(info.st_ino),
                info.st_mtim.tv_sec,
                info.st_mtim.tv_nsec,
                info.st_ctim.tv_sec,
                info.st_ctim.tv_nsec};
  file.bytes = info.st_size;
  // Opening a pipe would block for ever.
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError("it is not a regular file");
  if (info.st_size > kMostFileBytes) return absl::InvalidArgumentError("it is over 16 MiB long");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ProgramFile::Read() const {
  HP_RETURN_IF_ERROR(error);
  std::ifstream file(source, std::ios::binary);
  std::string text(bytes, '\0');
  if (file.read(text.data(), std::ssize(text)) || file.eof()) {
    text.resize(file.gcount());
    return text;
  }
  return FileError({errno, std::generic_category()});
}

ProgramListing ProgramListing::Of(const std::vector<std::string>& folders) {
  ProgramListing listing;
  for (const std::string& folder : folders) {
    std::map<fs::path, fs::path> sources;
    absl::Status error = AddSources(folder, sources);
    const fs::path config_map = fs::path(folder) / kConfigMapLink;
    if (std::error_code absent; fs::exists(fs::symlink_status(config_map, absent))) {
      error.Update(AddSources(config_map, sources));
    }
    if (!error.ok()) {
      listing.unreadable_folders.emplace(folder, std::move(error));
      continue;
    }
    for (const auto& [name, source] : sources) {
      ProgramFile& file = listing.files.emplace_back(ProgramFile{folder, folder / name, source});
      file.error = Stamp(file);
    }
  }
  return listing;
}

}  // namespace halfpipe
