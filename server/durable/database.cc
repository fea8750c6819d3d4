#include "server/durable/database.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::durable {
namespace {

std::string UriOf(const std::string& path, Database::Access access) {
  const char* options = "";
  if (access == Database::Access::kAtRest) {
    // `immutable` ignores the write-ahead log, but any other way would make one.
    options = FileBytes(path + "-wal") == 0 ? "?immutable=1" : "?vfs=unix-none";
  }
  const std::string escaped = absl::StrReplaceAll(path, {{"%", "%25"}, {"?", "%3f"}, {"#", "%23"}});
  return absl::StrCat(path.starts_with('/') ? "file://" : "file:", escaped, options);
}

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return sqlite3_bind_int64(statement, index, *integer);
  }
  if (const auto* text = std::get_if<absl::string_view>(&value)) {
    return sqlite3_bind_text64(statement, index, text->empty() ? "" : text->data(), text->size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  if (const auto* blob = std::get_if<Bytes>(&value)) {
    return sqlite3_bind_blob64(statement, index, blob->data(), blob->size(), SQLITE_STATIC);
  }
  return sqlite3_bind_null(statement, index);
}

}  // namespace

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

absl::string_view Database::Row::Text(int column) const {
  const Bytes blob = Blob(column);
  return {reinterpret_cast<const char*>(blob.data()), blob.size()};
}

Bytes Database::Row::Blob(int column) const {
  const auto* data = static_cast<const std::byte*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }

void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

absl::StatusOr<Database> Database::Open(const std::string& path, Access access) {
  constexpr int kBusyMilliseconds = 10'000;
  if (access == Access::kCreate) {
    for (const char* suffix : {"-wal", "-shm", "-journal"}) unlink((path + suffix).c_str());
    // SQLite would make it readable by all. Its other files take this one's mode.
    HP_RETURN_IF_ERROR(File::Open(path, O_WRONLY | O_CREAT | O_TRUNC).status());
  }
  const bool writes = access == Access::kWrite || access == Access::kCreate;
  const int flags = (writes ? SQLITE_OPEN_READWRITE : SQLITE_OPEN_READONLY) | SQLITE_OPEN_URI |
                    SQLITE_OPEN_NOMUTEX;
  Database database;
  sqlite3* connection = nullptr;
  errno = 0;
  const int code = sqlite3_open_v2(UriOf(path, access).c_str(), &connection, flags, nullptr);
  database.connection_.reset(connection);
  HP_RETURN_IF_ERROR(database.ToStatus(code));
  if (writes && sqlite3_db_readonly(connection, "main") != 0) {
    return absl::UnavailableError("cannot open the catalogue for writing");
  }
  sqlite3_busy_timeout(connection, kBusyMilliseconds);
  // The file may come from anywhere, so none of its own SQL runs.
  sqlite3_db_config(connection, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, nullptr);
  sqlite3_db_config(connection, SQLITE_DBCONFIG_ENABLE_VIEW, 0, nullptr);
  sqlite3_db_config(connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, writes ? 0 : 1, nullptr);
  if (access == Access::kAtRest) {
    // This keeps the log's index in memory instead of a file.
    HP_RETURN_IF_ERROR(database.RunScript("PRAGMA locking_mode = EXCLUSIVE"));
  }
  return database;
}

// SQLite does not keep the system's error of a failed commit, so callers clear errno beforehand.
absl::Status Database::ToStatus(int code) const {
  const int error = errno;
  switch (code) {
    case SQLITE_OK:
    case SQLITE_DONE:
      return absl::OkStatus();
    case SQLITE_FULL:
      return DiskError(ENOSPC, "write the catalogue");
    case SQLITE_IOERR:
    case SQLITE_CANTOPEN:
      return DiskError(error != 0 ? error : EIO, "use the catalogue");
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_ERROR:
      return absl::DataLossError(
          absl::StrCat("the catalogue is damaged: ", sqlite3_errmsg(connection_.get())));
    default:
      return absl::UnavailableError(
          absl::StrCat("cannot use the catalogue: ", sqlite3_errstr(code)));
  }
}

absl::Status Database::Run(const char* sql, std::initializer_list<Value> values, Visit visit) {
  auto& compiled = statements_[sql];
  errno = 0;
  if (compiled == nullptr) {
    sqlite3_stmt* fresh = nullptr;
    HP_RETURN_IF_ERROR(ToStatus(sqlite3_prepare_v2(connection_.get(), sql, -1, &fresh, nullptr)));
    compiled.reset(fresh);
  }
  sqlite3_stmt* const statement = compiled.get();
  const absl::Cleanup reset = [statement] { sqlite3_reset(statement); };
  int index = 0;
  for (const Value& value : values) HP_RETURN_IF_ERROR(ToStatus(Bind(statement, ++index, value)));
  while (true) {
    errno = 0;
    const int code = sqlite3_step(statement);
    if (code != SQLITE_ROW) return ToStatus(code);
    HP_RETURN_IF_ERROR(visit(Row(statement)));
  }
}

absl::Status Database::Run(const char* sql, std::initializer_list<Value> values) {
  return Run(sql, values, [](const Row&) { return absl::OkStatus(); });
}

absl::StatusOr<int64_t> Database::Integer(const char* sql, std::initializer_list<Value> values) {
  int64_t result = 0;
  HP_RETURN_IF_ERROR(Run(sql, values, [&](const Row& row) {
    result = row.Integer(0);
    return absl::OkStatus();
  }));
  return result;
}

absl::StatusOr<std::string> Database::Text(const char* sql) {
  std::string result;
  HP_RETURN_IF_ERROR(Run(sql, {}, [&](const Row& row) {
    result = std::string(row.Text(0));
    return absl::OkStatus();
  }));
  return result;
}

absl::Status Database::RunScript(const std::string& sql) {
  errno = 0;
  return ToStatus(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

absl::Status Database::CopyTo(Database& other) {
  errno = 0;
  sqlite3_backup* const copy =
      sqlite3_backup_init(other.connection_.get(), "main", connection_.get(), "main");
  if (copy == nullptr) return other.ToStatus(sqlite3_errcode(other.connection_.get()));
  const absl::Status copied = ToStatus(sqlite3_backup_step(copy, /*nPage=*/-1));
  const absl::Status finished = other.ToStatus(sqlite3_backup_finish(copy));
  return copied.ok() ? finished : copied;
}

}  // namespace halfpipe::durable
