// A SQLite connection, with its errors as statuses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/durable/file.h"

struct sqlite3;
struct sqlite3_stmt;

namespace halfpipe::durable {

// A damaged database gives DATA_LOSS, and a disk's errors are those of DiskError(). Not
// thread-safe.
class Database {
 public:
  enum class Access : uint8_t {
    kAtRest,  // reads a database that nobody is writing, and neither changes nor makes any file
    kRead,    // reads beside a writer in another process
    kWrite,
    kCreate,  // replaces the file with an empty one
  };
  using Value = std::variant<std::nullptr_t, int64_t, absl::string_view, Bytes>;

  // It and its views are valid during the visit.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

    int64_t Integer(int column) const;
    absl::string_view Text(int column) const;
    Bytes Blob(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  using Visit = absl::FunctionRef<absl::Status(const Row&)>;

  static absl::StatusOr<Database> Open(const std::string& path, Access access);

  // Runs one statement. `sql` must be a literal, since its address is the key to its compiled form.
  absl::Status Run(const char* sql, std::initializer_list<Value> values, Visit visit);
  absl::Status Run(const char* sql, std::initializer_list<Value> values = {});
  // The first column of the last row, or 0.
  absl::StatusOr<int64_t> Integer(const char* sql, std::initializer_list<Value> values = {});
  absl::StatusOr<std::string> Text(const char* sql);
  // Runs several statements, once.
  absl::Status RunScript(const std::string& sql);

  // Replaces the contents of `other` with these.
  absl::Status CopyTo(Database& other);

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  Database() = default;
  absl::Status ToStatus(int code) const;

  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
};

}  // namespace halfpipe::durable
