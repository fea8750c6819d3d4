#include "server/durable/catalogue.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::durable {
namespace {

using Row = Database::Row;

constexpr int64_t kApplicationId = 0x48616c66;  // "Half"

// Part of the format, to the letter. `pieces` has no index, so that a scatter over many chunks adds
// to one page of it. `data` comes last, so that a scan reads none of it.
constexpr char kSchema[] =
    "CREATE TABLE state (commits INTEGER NOT NULL, checksum INTEGER NOT NULL);"
    "CREATE TABLE tensors (name TEXT PRIMARY KEY, dtype TEXT NOT NULL, shape TEXT NOT NULL, "
    "storage INTEGER NOT NULL, bytes INTEGER NOT NULL) WITHOUT ROWID;"
    "CREATE TABLE pieces (id INTEGER PRIMARY KEY, storage INTEGER NOT NULL, "
    "start INTEGER NOT NULL, bytes INTEGER NOT NULL, ranges INTEGER NOT NULL, "
    "file INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB);"
    "CREATE INDEX versions ON tensors (storage, bytes)";

// FULL syncs the log at each commit. Debian's build would otherwise zero all that is deleted.
constexpr char kWriterSettings[] =
    "PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF; PRAGMA temp_store = MEMORY;"
    "PRAGMA wal_autocheckpoint = 250; PRAGMA journal_size_limit = 4194304";

constexpr char kSelectCommits[] = "SELECT commits FROM state";

absl::Status Damaged(absl::string_view how) {
  return absl::DataLossError(absl::StrCat("the catalogue is damaged: ", absl::CHexEscape(how)));
}

template <typename... Columns>
uint64_t RowChecksum(const Columns&... columns) {
  std::string text;
  (absl::StrAppend(&text, columns, "\n"), ...);
  return Checksum(std::as_bytes(std::span(text)));
}

uint64_t TensorRowChecksum(const Row& row) {
  return RowChecksum(row.Text(0), row.Text(1), row.Text(2), row.Integer(3), row.Integer(4));
}

uint64_t PieceRowChecksum(const Piece& piece) {
  return RowChecksum(piece.id, piece.storage, piece.offset, piece.bytes, piece.ranges, piece.file,
                     static_cast<int64_t>(piece.checksum));
}

// The count and its checksum.
std::array<uint64_t, 2> LastCommitRecord(uint64_t commits) {
  return {commits, Checksum(std::as_bytes(std::span(&commits, 1)))};
}

// It needs no sync and may fail, since a count that is too low or unreadable refuses nothing.
void WriteLastCommit(const std::string& path, int64_t commits) {
  const absl::StatusOr<File> file = File::Open(path, O_WRONLY | O_CREAT);
  const std::array record = LastCommitRecord(commits);
  if (file.ok()) file->Write(std::as_bytes(std::span(record))).IgnoreError();
}

// 0 if it is missing or torn.
int64_t ReadLastCommit(const std::string& path) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  std::array<uint64_t, 2> record = {};
  if (!file.ok() || !file->Read(0, std::as_writable_bytes(std::span(record))).ok()) return 0;
  return record == LastCommitRecord(record[0]) ? static_cast<int64_t>(record[0]) : 0;
}

// Leaves room to count on from it.
bool IsId(int64_t number) { return number > 0 && number < int64_t{1} << 62; }

std::optional<Catalogue::Entry> ParseTensor(const Row& row) {
  const absl::StatusOr<DType> dtype = ParseDType(row.Text(1));
  if (!dtype.ok()) return std::nullopt;
  Catalogue::Entry entry{{std::string(row.Text(0)), {*dtype, {}}}, row.Integer(3)};
  for (const absl::string_view size : absl::StrSplit(row.Text(2), ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(size, &entry.type.shape.emplace_back())) return std::nullopt;
  }
  const bool is_valid = CheckShape(entry.type.shape).ok() && IsId(entry.storage) &&
                        entry.type.bytes() == row.Integer(4);
  return is_valid ? std::optional(std::move(entry)) : std::nullopt;
}

}  // namespace

absl::Status Catalogue::Create(const std::string& folder) {
  const std::string path = absl::StrCat(folder, "/", kNewCatalogueName);
  {
    HP_ASSIGN_OR_RETURN(Database database, Database::Open(path, Database::Access::kCreate));
    HP_RETURN_IF_ERROR(database.RunScript(absl::StrCat(
        "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = INCREMENTAL;"
        "BEGIN; PRAGMA application_id = ",
        kApplicationId, "; PRAGMA user_version = ", kFormatVersion, ";", kSchema,
        "; INSERT INTO state VALUES (0, 0); COMMIT")));
    HP_ASSIGN_OR_RETURN(const std::string mode, database.Text("PRAGMA journal_mode = WAL"));
    if (mode != "wal") return absl::UnavailableError("cannot give the catalogue a log");
  }
  HP_RETURN_IF_ERROR(SyncPath(path));
  return Rename(folder, kNewCatalogueName, kCatalogueName);
}

absl::StatusOr<Catalogue> Catalogue::Open(const std::string& folder, Database::Access access) {
  constexpr int64_t kHeaderBytes = 100;
  const std::string path = absl::StrCat(folder, "/", kCatalogueName);
  // SQLite would take an empty file for a new database, and delete its log.
  if (FileBytes(path) < kHeaderBytes) return Damaged("it is empty");
  HP_ASSIGN_OR_RETURN(Database database, Database::Open(path, access));
  Catalogue catalogue(std::move(database), absl::StrCat(folder, "/", kLastCommitName));
  // Before the catalogue is read, since a server may be committing.
  const int64_t last_commit = ReadLastCommit(catalogue.last_commit_path_);
  const bool writes = access == Database::Access::kWrite;
  HP_RETURN_IF_ERROR(catalogue.database_.RunScript(writes ? kWriterSettings : "BEGIN"));
  HP_RETURN_IF_ERROR(catalogue.CheckFormat());
  HP_ASSIGN_OR_RETURN(const int64_t commits, catalogue.database_.Integer(kSelectCommits));
  if (commits < last_commit) {
    return absl::DataLossError(
        absl::StrCat("the catalogue has only ", commits, " of its ", last_commit, " commits, so ",
                     kCatalogueName, "-wal is damaged or missing; restore a backup, or remove ",
                     kLastCommitName, " to go on without the others"));
  }
  // Reading has made the log. SQLite syncs its entry too, but ignores a failure of that.
  if (writes) HP_RETURN_IF_ERROR(SyncPath(folder));
  return catalogue;
}

absl::Status Catalogue::CheckFormat() {
  HP_ASSIGN_OR_RETURN(const int64_t application, database_.Integer("PRAGMA application_id"));
  HP_ASSIGN_OR_RETURN(const int64_t version, database_.Integer("PRAGMA user_version"));
  if (application != kApplicationId || version < 1) return Damaged("it is another program's");
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat("its format version ", version,
                                                      " is newer than this server, which reads ",
                                                      kFormatVersion, "; upgrade the server"));
  }
  HP_ASSIGN_OR_RETURN(const std::string schema,
                      database_.Text("SELECT group_concat(sql, ';') FROM sqlite_schema"));
  return schema == kSchema ? absl::OkStatus() : Damaged("its tables were altered");
}

absl::StatusOr<Catalogue::Contents> Catalogue::Read() {
  HP_ASSIGN_OR_RETURN(const std::string verdict, database_.Text("PRAGMA integrity_check(1)"));
  if (verdict != "ok") return Damaged(verdict);
  Contents contents;
  uint64_t checksum = 0;
  HP_RETURN_IF_ERROR(database_.Run("SELECT * FROM tensors", {}, [&](const Row& row) {
    std::optional<Entry> entry = ParseTensor(row);
    if (!entry) return Damaged(absl::StrCat("no valid type for ", row.Text(0)));
    contents.tensors.push_back(*std::move(entry));
    checksum += TensorRowChecksum(row);
    return absl::OkStatus();
  }));
  HP_RETURN_IF_ERROR(database_.Run(
      "SELECT start, bytes, ranges, id, storage, file, checksum FROM pieces ORDER BY id", {},
      [&](const Row& row) {
        const Piece piece{{row.Integer(0), row.Integer(1), row.Integer(2)},
                          row.Integer(3),
                          row.Integer(4),
                          row.Integer(5),
                          static_cast<uint64_t>(row.Integer(6))};
        if (!piece.is_valid() || !IsId(piece.id) || !IsId(piece.storage) ||
            (piece.file != 0 && !IsId(piece.file))) {
          return Damaged(absl::StrCat("piece ", piece.id, " is out of range"));
        }
        contents.pieces.push_back(piece);
        checksum += PieceRowChecksum(piece);
        return absl::OkStatus();
      }));
  HP_ASSIGN_OR_RETURN(const int64_t recorded, database_.Integer("SELECT checksum FROM state"));
  if (static_cast<uint64_t>(recorded) != checksum) {
    return Damaged("its rows do not match their checksum");
  }
  return contents;
}

absl::Status Catalogue::ReadPayload(const Piece& piece, std::span<std::byte> to) {
  bool matches = false;
  HP_RETURN_IF_ERROR(
      database_.Run("SELECT data FROM pieces WHERE id = ?", {piece.id}, [&](const Row& row) {
        const Bytes data = row.Blob(0);
        matches = data.size() == to.size() && Checksum(data) == piece.checksum;
        if (matches) std::copy_n(data.data(), data.size(), to.data());
        return absl::OkStatus();
      }));
  if (matches) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("piece ", piece.id, " in ", kCatalogueName, " does not match its checksum"));
}

absl::Status Catalogue::CopyTo(const std::string& path) {
  {
    HP_ASSIGN_OR_RETURN(Database copy, Database::Open(path, Database::Access::kCreate));
    HP_RETURN_IF_ERROR(copy.RunScript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF"));
    HP_RETURN_IF_ERROR(database_.CopyTo(copy));
  }
  return SyncPath(path);
}

absl::Status Catalogue::Transact(absl::FunctionRef<absl::Status()> changes) {
  const absl::Status status = [&] {
    HP_RETURN_IF_ERROR(database_.Run("BEGIN IMMEDIATE"));
    HP_ASSIGN_OR_RETURN(checksum_, database_.Integer("SELECT checksum FROM state"));
    HP_RETURN_IF_ERROR(changes());
    // The count makes even an empty transaction write to the log.
    HP_RETURN_IF_ERROR(database_.Run("UPDATE state SET commits = commits + 1, checksum = ?",
                                     {static_cast<int64_t>(checksum_)}));
    HP_ASSIGN_OR_RETURN(const int64_t commits, database_.Integer(kSelectCommits));
    HP_RETURN_IF_ERROR(database_.Run("COMMIT"));
    WriteLastCommit(last_commit_path_, commits);
    return absl::OkStatus();
  }();
  if (!status.ok()) database_.Run("ROLLBACK").IgnoreError();  // SQLite may have done so already.
  return status;
}

absl::Status Catalogue::AddTensor(const NamedType& tensor, int64_t storage) {
  const absl::string_view dtype = DTypeName(tensor.type.dtype);
  const std::string shape = absl::StrJoin(tensor.type.shape, ",");
  checksum_ += RowChecksum(tensor.name, dtype, shape, storage, tensor.type.bytes());
  return database_.Run("INSERT INTO tensors VALUES (?, ?, ?, ?, ?)",
                       {tensor.name, dtype, shape, storage, tensor.type.bytes()});
}

absl::StatusOr<std::optional<int64_t>> Catalogue::RemoveTensor(absl::string_view name) {
  std::optional<int64_t> storage;
  HP_RETURN_IF_ERROR(
      database_.Run("SELECT * FROM tensors WHERE name = ?", {name}, [&](const Row& row) {
        storage = row.Integer(3);
        checksum_ -= TensorRowChecksum(row);
        return absl::OkStatus();
      }));
  if (storage) HP_RETURN_IF_ERROR(database_.Run("DELETE FROM tensors WHERE name = ?", {name}));
  return storage;
}

absl::StatusOr<int64_t> Catalogue::BytesInUse(int64_t storage) {
  return database_.Integer("SELECT max(bytes) FROM tensors WHERE storage = ?", {storage});
}

absl::Status Catalogue::AddPiece(const Piece& piece, Bytes payload) {
  checksum_ += PieceRowChecksum(piece);
  return database_.Run(
      "INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
      {piece.id, piece.storage, piece.offset, piece.bytes, piece.ranges, piece.file,
       static_cast<int64_t>(piece.checksum), payload.empty() ? Database::Value(nullptr) : payload});
}

absl::Status Catalogue::RemovePiece(const Piece& piece) {
  checksum_ -= PieceRowChecksum(piece);
  return database_.Run("DELETE FROM pieces WHERE id = ?", {piece.id});
}

absl::Status Catalogue::Checkpoint() { return database_.Run("PRAGMA wal_checkpoint(PASSIVE)"); }

absl::StatusOr<bool> Catalogue::Shrink() {
  constexpr int64_t kMostUnusedPages = 512;
  HP_ASSIGN_OR_RETURN(const int64_t unused, database_.Integer("PRAGMA freelist_count"));
  if (unused <= kMostUnusedPages) return false;
  HP_RETURN_IF_ERROR(Transact([&] { return database_.Run("PRAGMA incremental_vacuum(128)"); }));
  HP_RETURN_IF_ERROR(Checkpoint());
  return true;
}

}  // namespace halfpipe::durable
