#include "kernels/tensor/file/checkpoint_folder.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

bool IsIndex(const std::string& name) {
  return absl::EndsWithIgnoreCase(name, ".safetensors.index.json");
}

// As in model-00001-of-00003.safetensors.
bool IsOneOfSeveralShards(const std::string& name) {
  constexpr absl::string_view kOf = "-of-";
  const std::string stem = fs::path(name).stem();
  const size_t of = stem.rfind(kOf.data(), std::string::npos, kOf.size());
  int shards = 0;
  return of != std::string::npos && of > 0 && absl::ascii_isdigit(stem[of - 1]) &&
         absl::SimpleAtoi(stem.substr(of + kOf.size()), &shards) && shards > 1;
}

absl::StatusOr<Names> ListCandidates(const std::string& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    // A broken link stays a candidate, so that opening it reports the fault.
    if (std::error_code broken; name.starts_with('.') || entry->is_directory(broken)) continue;
    if (IsIndex(name) || absl::EndsWithIgnoreCase(name, ".safetensors") ||
        absl::EndsWithIgnoreCase(name, ".npz")) {
      names.push_back(name);
    }
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list");
  std::ranges::sort(names);
  return names;
}

std::string Listing(const Names& names) {
  constexpr ptrdiff_t kMostListed = 20;
  const ptrdiff_t listed = std::min(std::ssize(names), kMostListed);
  std::string text =
      absl::StrJoin(names.begin(), names.begin() + listed, ", ",
                    [](std::string* out, const std::string& name) { *out += QuoteFileText(name); });
  if (listed == std::ssize(names)) return text;
  return absl::StrCat(text, " and ", std::ssize(names) - listed, " more");
}

absl::StatusOr<std::string> Choose(const std::string& folder) {
  constexpr std::array kUsualNames = {"model.safetensors", "model.safetensors.index.json"};
  // Tries the usual names first, which works even without permission to list the folder.
  for (const char* name : kUsualNames) {
    std::error_code absent;
    if (fs::exists(fs::symlink_status(fs::path(folder) / name, absent))) return name;
  }
  HP_ASSIGN_OR_RETURN(Names names, ListCandidates(folder));
  for (const char* usual : kUsualNames) {
    for (const std::string& name : names) {
      if (absl::EqualsIgnoreCase(name, usual)) return name;
    }
  }
  // An index says which of the files beside it belong to the checkpoint.
  if (std::ranges::any_of(names, IsIndex)) {
    std::erase_if(names, [](const std::string& name) { return !IsIndex(name); });
  }
  if (names.empty()) {
    return absl::NotFoundError(
        "the folder holds no .safetensors file, *.safetensors.index.json or .npz file");
  }
  if (std::ranges::all_of(names, IsOneOfSeveralShards)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the folder holds shards without their *.safetensors.index.json: ", Listing(names)));
  }
  if (names.size() == 1) return names.front();
  return absl::InvalidArgumentError(
      absl::StrCat("the folder holds several checkpoints; name one of ", Listing(names)));
}

}  // namespace

absl::StatusOr<std::string> FindCheckpoint(const std::string& folder) {
  const absl::StatusOr<std::string> name = Choose(folder);
  HP_RETURN_IF_ERROR(InContext(folder, name.status()));
  return (fs::path(folder) / *name).string();
}

}  // namespace halfpipe
