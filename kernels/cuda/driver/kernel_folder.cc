#include "kernels/cuda/driver/kernel_folder.h"

#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace halfpipe::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = size_t{2} * SHA256_DIGEST_LENGTH;
constexpr const char* kKernelExtension = ".kernel";

std::string HexDigest(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::string FileNameOf(absl::string_view key) { return HexDigest(key) + kKernelExtension; }

// It covers the name too, so that one kernel's file cannot pass for another's.
std::string ChecksumOf(absl::string_view file_name, absl::string_view image) {
  return HexDigest(absl::StrCat(file_name, image));
}

// Also true of a draft, which a writer that was killed leaves behind.
bool IsKernelFile(const fs::path& path) {
  return path.filename().string().find(kKernelExtension) == kDigestLength;
}

}  // namespace

absl::Status KernelFolder::MakeWritable() const {
  if (path_.empty()) return absl::OkStatus();
  std::error_code error;
  if (fs::create_directories(path_, error)) fs::permissions(path_, fs::perms::owner_all, error);
  if (!error && access(path_.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (!error) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("compiled kernels cannot be kept in ", path_.string(), ": ", error.message()));
}

std::optional<std::string> KernelFolder::Read(absl::string_view key) const {
  if (path_.empty()) return std::nullopt;
  const std::string name = FileNameOf(key);
  const fs::path file = path_ / name;
  std::error_code error;
  // This fails for anything but a regular file.
  const auto bytes = static_cast<int64_t>(fs::file_size(file, error));
  if (error || std::cmp_less(bytes, kDigestLength) || bytes > limit_bytes_) return std::nullopt;

  std::string content(bytes, '\0');
  if (!std::ifstream(file, std::ios::binary).read(content.data(), bytes)) return std::nullopt;
  std::string image = content.substr(kDigestLength);
  if (!content.starts_with(ChecksumOf(name, image))) return std::nullopt;
  fs::last_write_time(file, fs::file_time_type::clock::now(), error);
  return image;
}

void KernelFolder::Write(absl::string_view key, absl::string_view image) const {
  if (path_.empty() || !MakeWritable().ok()) return;
  const std::string name = FileNameOf(key);
  // Renaming is atomic, so readers see a whole file or none. There is no fsync, since the checksum
  // finds a file that a power cut tore.
  std::random_device random;
  const fs::path draft = path_ / absl::StrCat(name, ".", random(), ".", random());
  std::ofstream file(draft, std::ios::binary);
  file << ChecksumOf(name, image) << image;
  file.close();
  std::error_code error;
  if (file) fs::rename(draft, path_ / name, error);
  if (!file || error) fs::remove(draft, error);
  Trim();
}

void KernelFolder::Trim() const {
  struct File {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  int64_t total_bytes = 0;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; entry != end; entry.increment(error)) {
    if (!IsKernelFile(entry->path())) continue;
    const auto bytes = static_cast<int64_t>(entry->file_size(error));
    if (error) continue;  // Another process has just removed it.
    files.push_back({entry->last_write_time(error), bytes, entry->path()});
    total_bytes += bytes;
  }
  std::ranges::sort(files, {}, &File::used);
  for (const File& file : files) {
    if (total_bytes <= limit_bytes_) break;
    fs::remove(file.path, error);
    total_bytes -= file.bytes;
  }
}

}  // namespace halfpipe::cuda
