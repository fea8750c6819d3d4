#include "kernels/cuda/tuning_without.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace halfpipe::cuda {

absl::StatusOr<Tuning> TuningWithout(absl::string_view names) {
  Tuning tuning;
  for (const absl::string_view name : absl::StrSplit(names, ',', absl::SkipEmpty())) {
    const auto path = std::ranges::find(kFastPathNames, name) - kFastPathNames.begin();
    if (path < kFastPathCount) {
      tuning.switched_off = tuning.switched_off.With({static_cast<FastPath>(path)});
    } else if (name == "all") {
      tuning.switched_off = FastPaths::All();
    } else if (name == "graphs") {
      tuning.graphs = false;
    } else if (name == "timing") {
      tuning.times_products = false;
    } else if (name != "none") {
      return absl::InvalidArgumentError(absl::StrCat(
          "'", name, "' cannot be switched off on a GPU; choose from all, graphs, timing, ",
          absl::StrJoin(kFastPathNames, ", ")));
    }
  }
  return tuning;
}

}  // namespace halfpipe::cuda
