// Resident tensors whose rows can be told apart, and the requests that change them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "server/engine/testing/engine_test.h"

namespace halfpipe {

// The model of a tensor: a number for each row, which determines all of the row's bytes.
using Ids = std::vector<int32_t>;
inline constexpr int64_t kRowBytes = 4 * kKiB;
inline constexpr int32_t kTorn = -1;

inline void WriteRow(int32_t id, std::byte* row) {
  std::memset(row, id, kRowBytes);
  std::memcpy(row, &id, sizeof id);
}

inline Tensor RowsOf(const Ids& ids) {
  Tensor tensor = *Tensor::Allocate({DType::kI32, {std::ssize(ids), kRowBytes / 4}});
  for (size_t i = 0; i < ids.size(); ++i) WriteRow(ids[i], tensor.mutable_data() + i * kRowBytes);
  return tensor;
}

inline Ids IdsOf(const Tensor& tensor) {
  Ids ids(tensor.bytes() / kRowBytes);
  std::vector<std::byte> want(kRowBytes);
  for (size_t i = 0; i < ids.size(); ++i) {
    const std::byte* const row = tensor.data() + i * kRowBytes;
    std::memcpy(&ids[i], row, sizeof ids[i]);
    WriteRow(ids[i], want.data());
    if (std::memcmp(row, want.data(), kRowBytes) != 0) ids[i] = kTorn;
  }
  return ids;
}

inline Ids Counting(int32_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Ids operator+(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Request Putting(const std::string& name, const Ids& ids) {
  return {"rows", {{"rows", RowsOf(ids)}}, {{"result", name}}};
}

inline Request Appending(const std::string& from, const Ids& ids, const std::string& to) {
  return {
      "concat([t, rows])", {{"t", ResidentName{from}}, {"rows", RowsOf(ids)}}, {{"result", to}}};
}

inline Request Reading(const std::string& name) { return {"t", {{"t", ResidentName{name}}}}; }

class StateTest : public EngineTest {
 protected:
  Ids Read(const std::string& name) { return IdsOf(Start(Reading(name))->AwaitOutputs()->at(0)); }

  const std::byte* AddressOf(const std::string& name) {
    return engine_->store().snapshot().Lookup(name)->Read().handle.Host()->data();
  }
};

}  // namespace halfpipe
