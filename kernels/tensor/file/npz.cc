#include "kernels/tensor/file/npz.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/json.h"
#include "kernels/tensor/file/npy.h"
#include "kernels/tensor/file/zip.h"

namespace halfpipe {
namespace {

constexpr absl::string_view kExtension = ".npy";

// Whether it is a folder, or a file that an archiver or editor added.
absl::StatusOr<bool> IsClutter(const ZipMember& member) {
  const std::string path = "/" + member.name;
  if (path.ends_with('/') || absl::StrContains(path, "/__MACOSX/")) return true;
  if (!absl::StrContains(path, "/.")) return false;
  if (!absl::EndsWithIgnoreCase(path, kExtension)) return true;
  // An array's own name may start with a dot, as the paths of JAX's trees do.
  HP_ASSIGN_OR_RETURN(const std::string start, member.contents->ReadText(0, kNpyMagic.size()));
  return start != kNpyMagic;
}

absl::Status AddArray(ZipMember& member, std::vector<NpzArray>& arrays) {
  HP_ASSIGN_OR_RETURN(const bool is_clutter, IsClutter(member));
  if (is_clutter) return absl::OkStatus();
  StoredTensor stored{.name = member.name};
  if (absl::EndsWithIgnoreCase(member.name, kExtension)) {
    HP_ASSIGN_OR_RETURN(stored, ReadNpyHeader(*member.contents));
    stored.name = member.name.substr(0, member.name.size() - kExtension.size());
  }
  // Trailing bytes are refused, because the CRC is checked only when a read reaches the member's
  // end.
  if (stored.type != nullptr && stored.end < member.contents->size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("it has ", member.contents->size() - stored.end, " bytes after its array"));
  }
  arrays.push_back({std::move(stored), std::move(member.contents)});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<NpzArray>> ReadNpzHeaders(std::shared_ptr<const ByteSource> archive) {
  HP_ASSIGN_OR_RETURN(std::vector<ZipMember> members, OpenZip(std::move(archive)));
  if (std::ranges::any_of(members,
                          [](auto& member) { return member.name.ends_with("/data.pkl"); })) {
    return absl::InvalidArgumentError(
        "this zip archive is a PyTorch file; save it as .safetensors or .npz");
  }
  if (std::ranges::count(members, "xl/workbook.xml", &ZipMember::name) > 0) {
    return absl::InvalidArgumentError("this is an Excel workbook; save the sheet as CSV");
  }
  std::vector<NpzArray> arrays;
  for (ZipMember& member : members) {
    HP_RETURN_IF_ERROR(InContext("member " + QuoteFileText(member.name), AddArray(member, arrays)));
  }
  std::set<absl::string_view> names;
  for (const auto& [stored, source] : arrays) {
    if (stored.type != nullptr && !names.insert(stored.name).second) {
      return TensorError(stored.name, "it is listed twice");
    }
  }
  return arrays;
}

absl::Status WriteNpzArrays(std::span<const FileTensor> tensors, OutputFile& file) {
  std::vector<NewZipMember> members;
  std::set<absl::string_view> names;
  for (const auto& [name, tensor, overflows] : tensors) {
    if (!names.insert(name).second) return TensorError(name, "it is listed twice");
    if (absl::StrContains(name, '\0') || !JsonString(name).ok()) {
      return TensorError(name, "a name must be UTF-8 text without a null character");
    }
    members.push_back(
        {absl::StrCat(name, kExtension), MakeNpyHeader(tensor.type()), BytesOf(tensor)});
  }
  return WriteZip(members, file);
}

}  // namespace halfpipe
