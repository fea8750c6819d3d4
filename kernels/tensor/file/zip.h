// Zip archives, through libzip. Errors leave out the archive's path, which the caller adds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/tensor/file/byte_source.h"
#include "kernels/tensor/file/output_file.h"

namespace halfpipe {

// The most that the deflate format can expand its input by.
inline constexpr int64_t kMaxDeflateRatio = 1032;

// Whether a file that starts with these bytes is a zip archive.
bool IsZip(absl::string_view start);

struct ZipMember {
  std::string name;
  // Inflates as it is read, and checks the CRC on reaching the end. It is a sequential source, and
  // an archive's members share one position, so read one member at a time, from one thread.
  std::unique_ptr<ByteSource> contents;
};

// Reads only the archive's directory, and refuses sizes that its bytes could not inflate to. The
// members keep `archive` alive.
absl::StatusOr<std::vector<ZipMember>> OpenZip(std::shared_ptr<const ByteSource> archive);

// A member to write: `header` and then `body`.
struct NewZipMember {
  std::string name;
  std::string header;
  std::span<const std::byte> body;
};

// Stores the members uncompressed. Their names must be distinct and valid UTF-8, and `file` must
// be seekable. The caller commits it.
absl::Status WriteZip(std::span<const NewZipMember> members, OutputFile& file);

}  // namespace halfpipe
