#include "server/store/load.h"

#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "halfpipe/tensor_file.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"
#include "server/memory/huge_pages.h"
#include "server/store/names.h"

namespace halfpipe {

absl::StatusOr<std::vector<LoadSource>> ParseLoadSources(absl::string_view text) {
  std::vector<LoadSource> sources;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(item, absl::MaxSplits('=', 1));
    if (parts.first.empty() || parts.second.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--load takes PREFIX=PATH, as in w=weights.npy, not ", Quoted(item)));
    }
    HP_RETURN_IF_ERROR(CheckResidentName(parts.first));
    sources.push_back({parts.first, parts.second});
  }
  return sources;
}

absl::StatusOr<LoadReport> Load(const LoadSource& source, std::optional<DType> float_dtype,
                                MemoryBudget& budget, TensorStore& store) {
  std::map<std::string, Reservation> charges;
  const auto reserve = [&](const std::string& name, const TensorType& type) {
    HP_ASSIGN_OR_RETURN(charges[name], budget.Reserve(type.bytes(), type.ToString()));
    return absl::OkStatus();
  };
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadTensorFile(source.path, {float_dtype, reserve}));

  GatherOnHugePages(file.tensors);

  LoadReport report{.warnings = std::move(file.warnings)};
  for (FileTensor& loaded : file.tensors) {
    ++report.tensors;
    report.bytes += loaded.tensor.bytes();
    TensorStore::Write write{
        ResidentName(source.prefix, loaded),
        ChargedTensor::Adopt(TensorHandle(loaded.tensor), std::move(charges[loaded.name]))};
    const int64_t overhead_bytes =
        ResidentTensor::OverheadBytes(write.name, write.tensor.handle.type());
    HP_ASSIGN_OR_RETURN(write.overhead, budget.Reserve(overhead_bytes, source.path));
    if (const absl::Status status = store.Preload(std::move(write)); !status.ok()) {
      return absl::Status(status.code(), absl::StrCat(source.path, ": ", status.message()));
    }
  }
  return report;
}

}  // namespace halfpipe
