// Which resident names changed lately, so that what was looked up earlier need not be again.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "absl/hash/hash.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// A ring of the hashes of the names that were last stored, replaced or removed. Each change makes a
// new revision. It has a fixed size, so a snapshot can carry a copy. Not thread-safe.
class ChangeLog {
  static constexpr size_t kHashes = 4096;

 public:
  using NameHash = uint16_t;
  // How many changes it remembers.
  static constexpr uint64_t kLength = 256;
  // Stands for the revision of something that has never been looked up.
  static constexpr uint64_t kNoRevision = std::numeric_limits<uint64_t>::max();

  // A Bloom filter: it may include names that did not change, but omits none that did.
  class Changes {
   public:
    static Changes All() { return Changes(std::bitset<kHashes>().set()); }

    bool MayInclude(NameHash name) const { return hashes_[name]; }

   private:
    friend class ChangeLog;
    explicit Changes(const std::bitset<kHashes>& hashes) : hashes_(hashes) {}

    std::bitset<kHashes> hashes_;
  };

  static NameHash HashOf(absl::string_view name) {
    return static_cast<NameHash>(absl::HashOf(name) % kHashes);
  }

  uint64_t revision() const { return revision_; }
  void Add(absl::string_view name) { ring_[revision_++ % kLength] = HashOf(name); }

  // Includes every name if `revision` is too long ago, or is later than this log's.
  Changes Since(uint64_t revision) const {
    if (revision > revision_ || revision_ - revision > kLength) return Changes::All();
    std::bitset<kHashes> hashes;
    for (; revision < revision_; ++revision) hashes.set(ring_[revision % kLength]);
    return Changes(hashes);
  }

 private:
  uint64_t revision_ = 0;
  std::array<NameHash, kLength> ring_{};
};

}  // namespace halfpipe
