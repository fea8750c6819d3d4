// Checks that tensors have the content that their `sha256.` names say.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/runtime/tensor_handle.h"
#include "kernels/tensor/content_name.h"
#include "server/schedule/tasks.h"

namespace halfpipe {

class ContentCheck final : public SerialTask {
 public:
  struct Claim {
    std::string name;
    TensorHandle handle;
    // For an input, which may still be streaming in: how many elements have arrived.
    const std::atomic<int64_t>* arrived = nullptr;
  };

  ContentCheck(std::vector<Claim> claims, Finished finished);

  // The expected time to hash all the tensors.
  double seconds() const;
  TileResult RunTile(int worker) override;

 private:
  absl::StatusOr<TileResult> HashSome(const Claim& claim);

  std::vector<Claim> claims_;  // the last one is being hashed
  std::optional<ContentHasher> hasher_;
  int64_t hashed_bytes_ = 0;
};

}  // namespace halfpipe
