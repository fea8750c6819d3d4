#include "server/engine/content_check.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "server/memory/byte_size.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

constexpr int64_t kHashTileBytes = 256 * kKiB;
constexpr double kHashBytesPerSecond = 1e9;

}  // namespace

ContentCheck::ContentCheck(std::vector<Claim> claims, Finished finished)
    : SerialTask(std::move(finished)), claims_(std::move(claims)) {}

double ContentCheck::seconds() const {
  double bytes = 0;
  for (const Claim& claim : claims_) bytes += static_cast<double>(claim.handle.type().bytes());
  return bytes / kHashBytesPerSecond;
}

TileResult ContentCheck::RunTile(int /*worker*/) {
  if (claims_.empty() || !status().ok()) return TileResult::kFinished;
  const absl::StatusOr<TileResult> result = HashSome(claims_.back());
  if (!result.ok()) Cancel(result.status());
  return result.value_or(TileResult::kFinished);
}

absl::StatusOr<TileResult> ContentCheck::HashSome(const Claim& claim) {
  HP_ASSIGN_OR_RETURN(const HostBytes host, claim.handle.storage()->OnHost());
  const TensorType& type = claim.handle.type();
  if (!hasher_) hasher_.emplace(type);
  if (hashed_bytes_ < type.bytes()) {
    const int64_t ready = claim.arrived ? *claim.arrived * SizeOf(type.dtype) : type.bytes();
    HP_DCHECK(ready >= hashed_bytes_);  // `arrived` never decreases
    const int64_t bytes = std::min(ready - hashed_bytes_, kHashTileBytes);
    if (bytes == 0) return TileResult::kWaitingForCaller;
    if (host.is_row_major()) {
      hasher_->Add({host.data.get() + hashed_bytes_, static_cast<size_t>(bytes)});
    } else {
      std::vector<std::byte> in_order(bytes);
      host.Read(hashed_bytes_, bytes, in_order.data());
      hasher_->Add(in_order);
    }
    hashed_bytes_ += bytes;
    return TileResult::kRan;
  }
  if (const std::string name = hasher_->Name(); name != claim.name) {
    return absl::InvalidArgumentError(
        absl::StrCat("the name ", Quoted(claim.name), " is not that of its content, which is ",
                     type.ToString(), " and is named ", Quoted(name)));
  }
  hasher_.reset();
  hashed_bytes_ = 0;
  claims_.pop_back();
  return TileResult::kRan;
}

}  // namespace halfpipe
