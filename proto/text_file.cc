#include "proto/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace halfpipe {

absl::StatusOr<std::string> ReadTextFile(const std::string& path) {
  constexpr size_t kMostBytes = size_t{16} << 20;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  if (!file) return absl::ErrnoToStatus(errno, path);
  std::string text;
  std::array<char, 4096> block{};
  while (std::feof(file.get()) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) return absl::ErrnoToStatus(errno, path);
    if (text.size() > kMostBytes) return absl::InvalidArgumentError(path + " is over 16 MiB long");
  }
  return text;
}

std::vector<absl::string_view> TokensIn(absl::string_view text) {
  std::vector<absl::string_view> tokens;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const absl::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(line, "\uFEFF"));
    if (!token.empty() && token.front() != '#') tokens.push_back(token);
  }
  return tokens;
}

}  // namespace halfpipe
