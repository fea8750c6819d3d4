// Folders for tests, and their files as a value.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <system_error>

namespace halfpipe::durable {

// A folder's files, by their paths within it. A path that ends in '/' is a folder.
using Image = std::map<std::string, std::string>;

inline Image ReadImage(const std::filesystem::path& folder) {
  Image image;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const std::string path = entry.path().lexically_relative(folder);
    std::string& bytes = image[entry.is_directory() ? path + "/" : path];
    if (entry.is_directory()) continue;
    bytes.resize(entry.file_size());
    std::ifstream(entry.path(), std::ios::binary).read(bytes.data(), std::ssize(bytes));
  }
  return image;
}

// Replaces the folder.
inline void WriteImage(const Image& image, const std::filesystem::path& folder) {
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  for (const auto& [path, bytes] : image) {
    if (path.ends_with('/')) {
      std::filesystem::create_directory(folder / path);
    } else {
      std::ofstream(folder / path, std::ios::binary) << bytes;
    }
  }
}

// A new folder, which is removed with this. It is in memory if possible, so syncs are quick.
class ScratchFolder {
 public:
  ScratchFolder() {
    // A container's /dev/shm may be tiny.
    std::error_code error;
    const bool has_room = std::filesystem::space("/dev/shm", error).available > 1U << 30 && !error;
    std::string pattern =
        (has_room ? "/dev/shm" : std::filesystem::temp_directory_path()) / "halfpipe-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) std::abort();
    path_ = std::filesystem::canonical(pattern);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace halfpipe::durable
