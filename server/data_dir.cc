#include "server/data_dir.h"

#include "absl/strings/str_cat.h"
#include "server/durable/backup.h"
#include "server/memory/byte_size.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

absl::Status Cannot(absl::string_view action, const absl::Status& cause) {
  return {cause.code(), absl::StrCat("cannot ", action, ": ", cause.message())};
}

}  // namespace

absl::StatusOr<std::unique_ptr<durable::DataDirectory>> LockDataDir(const std::string& path,
                                                                    Metrics& metrics) {
  if (path.empty()) return nullptr;
  auto directory =
      durable::DataDirectory::Lock(path, [&](double seconds) { metrics.CountSync(seconds); });
  if (!directory.ok()) return Cannot("use --data_dir=" + path, directory.status());
  return directory;
}

absl::Status ServeDataDir(durable::DataDirectory* directory, Engine& engine) {
  if (directory == nullptr) {
    Log(LogLevel::kInfo, "no --data_dir: resident tensors are lost when the server stops");
    return absl::OkStatus();
  }
  const absl::StatusOr<LoadReport> report = engine.Persist(*directory, [](const absl::Status& why) {
    Log(LogLevel::kWarning, absl::StrCat("the data directory has a problem: ", why.message()));
  });
  if (!report.ok()) return Cannot("use --data_dir=" + directory->path(), report.status());
  Log(LogLevel::kInfo, absl::StrCat("read the data directory ", directory->path(), ": ",
                                    report->tensors, " tensors, ", FormatBytes(report->bytes)));
  return absl::OkStatus();
}

absl::Status CopyDataDir(const std::string& path, const std::string& backup,
                         const std::string& restore) {
  if (path.empty() || (!backup.empty() && !restore.empty())) {
    return absl::InvalidArgumentError("give --data_dir, and either --backup or --restore");
  }
  const bool restores = backup.empty();
  const std::string route =
      absl::StrCat(restores ? restore : path, " to ", restores ? path : backup);
  const absl::StatusOr<durable::CopyReport> report =
      restores ? durable::RestoreBackup(restore, path) : durable::BackUp(path, backup);
  if (!report.ok()) return Cannot((restores ? "restore " : "back up ") + route, report.status());
  Log(LogLevel::kInfo, absl::StrCat(restores ? "restored " : "backed up ", route, ": ",
                                    report->tensors, " tensors, ", FormatBytes(report->bytes)));
  return absl::OkStatus();
}

}  // namespace halfpipe
