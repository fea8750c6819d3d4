// The SQLite database that says which tensors a directory holds, and where their bytes are.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "server/durable/database.h"
#include "server/durable/piece.h"

namespace halfpipe::durable {

inline constexpr int64_t kFormatVersion = 1;
inline constexpr char kCatalogueName[] = "catalogue.db";
// The catalogue's name while it is being made.
inline constexpr char kNewCatalogueName[] = "catalogue.db.new";
// A count of commits that are known to be durable. SQLite takes damage in its log for a write that
// a power cut tore, and silently drops all that follows. This shows such a loss.
inline constexpr char kLastCommitName[] = "catalogue.db.last";
// The catalogue's name until a backup or restore is complete.
inline constexpr char kUnfinishedCopyName[] = "unfinished-copy.db";

struct NamedType {
  std::string name;
  TensorType type;
};

// SQLite checks its own structure, but not the values in it. So the catalogue also keeps the sum of
// its rows' checksums, which shows a changed row and a lost one alike. Not thread-safe.
class Catalogue {
 public:
  struct Entry : NamedType {
    int64_t storage = 0;
  };
  struct Contents {
    std::vector<Entry> tensors;
    std::vector<Piece> pieces;  // by id
  };

  // Gives `folder` an empty catalogue, whole or not at all.
  static absl::Status Create(const std::string& folder);
  // FAILED_PRECONDITION if its format is newer, and DATA_LOSS if it has lost commits. A reader sees
  // one moment for as long as it is open.
  static absl::StatusOr<Catalogue> Open(const std::string& folder, Database::Access access);

  // Checks all but the payloads.
  absl::StatusOr<Contents> Read();
  // Checks this one. `to` has the piece's size.
  absl::Status ReadPayload(const Piece& piece, std::span<std::byte> to);
  // Writes a new file, and syncs it.
  absl::Status CopyTo(const std::string& path);

  // Makes the changes durable, or none of them. If it fails, the log may still hold them all, and a
  // restart may find them, until another transaction succeeds.
  absl::Status Transact(absl::FunctionRef<absl::Status()> changes);
  // These five are for a transaction. The name must be free.
  absl::Status AddTensor(const NamedType& tensor, int64_t storage);
  // Returns its storage, if there was such a tensor.
  absl::StatusOr<std::optional<int64_t>> RemoveTensor(absl::string_view name);
  // The size of the storage's longest tensor, or 0.
  absl::StatusOr<int64_t> BytesInUse(int64_t storage);
  // `payload` is empty if the piece has a file.
  absl::Status AddPiece(const Piece& piece, Bytes payload);
  absl::Status RemovePiece(const Piece& piece);

  // Moves the log into the database, so that the next transaction reuses the log's space.
  absl::Status Checkpoint();
  // Gives some unused pages back to the file system, if there are many. Returns whether it did.
  absl::StatusOr<bool> Shrink();

 private:
  Catalogue(Database database, std::string last_commit_path)
      : database_(std::move(database)), last_commit_path_(std::move(last_commit_path)) {}
  absl::Status CheckFormat();

  Database database_;
  std::string last_commit_path_;
  uint64_t checksum_ = 0;  // within a transaction
};

}  // namespace halfpipe::durable
