#include "client/cli/snapshot.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cli {
namespace {

absl::StatusOr<std::vector<std::string>> NamesUnder(const Client& client, const std::string& prefix,
                                                    absl::Time deadline) {
  HP_ASSIGN_OR_RETURN(std::vector<TensorInfo> infos, client.List(prefix, {deadline}));
  std::vector<std::string> names;
  for (TensorInfo& info : infos) {
    if (info.name.size() == prefix.size() || info.name[prefix.size()] == '.') {
      names.push_back(std::move(info.name));
    }
  }
  return names;
}

}  // namespace

absl::StatusOr<std::map<std::string, Tensor>> GetPrefix(const Client& client,
                                                        const std::string& prefix,
                                                        const CallOptions& options) {
  // GetMany() reads one snapshot, but of names that were listed earlier. It fails if one has gone,
  // and a second listing shows if one has come.
  constexpr int kMostAttempts = 50;
  HP_ASSIGN_OR_RETURN(std::vector<std::string> names, NamesUnder(client, prefix, options.deadline));
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (names.empty()) return NoTensorUnder(prefix);
    absl::StatusOr<std::map<std::string, Tensor>> tensors = client.GetMany(names, options);
    if (!tensors.ok() && !absl::IsNotFound(tensors.status())) return tensors;
    HP_ASSIGN_OR_RETURN(std::vector<std::string> later,
                        NamesUnder(client, prefix, options.deadline));
    if (tensors.ok() && later == names) return tensors;
    names = std::move(later);
  }
  return absl::AbortedError(absl::StrCat("names under '", prefix, "' were added or deleted during ",
                                         "each of ", kMostAttempts, " attempts to read them"));
}

absl::StatusOr<std::map<std::string, Tensor>> WithoutPrefix(
    const std::string& prefix, const std::map<std::string, Tensor>& tensors) {
  if (tensors.contains(prefix + ".")) {
    return absl::InvalidArgumentError(absl::StrCat("'", prefix, ".' would come back as '", prefix,
                                                   "'; store it under another name first"));
  }
  std::map<std::string, Tensor> renamed;
  for (const auto& [name, tensor] : tensors) {
    renamed.emplace(name == prefix ? "" : name.substr(prefix.size() + 1), tensor);
  }
  return renamed;
}

absl::Status NoTensorUnder(const std::string& prefix) {
  return absl::NotFoundError(absl::StrCat("no tensor is named '", prefix, "' or starts with '",
                                          prefix, ".'",
                                          prefix.ends_with('.') ? "; leave out the dot" : ""));
}

}  // namespace halfpipe::cli
