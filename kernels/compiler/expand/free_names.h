// The tensors that a program names, for a server that must say which of them are missing.
#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// The payload in which Compile()'s NOT_FOUND error carries the name that holds no tensor.
inline constexpr absl::string_view kMissingNamePayload = "halfpipe/missing-name";
// That name, or "" for any other status.
std::string MissingNameOf(const absl::Status& error);

// The names that the program reads and never assigns, with their dots, as far as they are spelled
// out: `net.layers[i].w` gives "net.layers". A compile stops at the first missing tensor, but this
// reads the whole text. It fails on bad syntax, and on a call of a function that is defined
// nowhere.
absl::StatusOr<std::set<std::string>> ListFreeNames(absl::string_view text);

}  // namespace halfpipe
