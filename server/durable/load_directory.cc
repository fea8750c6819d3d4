#include "server/durable/load_directory.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"
#include "server/store/names.h"

namespace halfpipe::durable {
namespace {

using Stored = DataDirectory::Stored;

struct ChunkToRead {
  const Stored* stored = nullptr;
  int64_t index = 0;
  std::span<std::byte> to;
};

absl::Status CheckFits(std::span<const Stored> list, const MemoryBudget& budget) {
  // Small tensors are part of their overhead. Many huge ones could overflow an integer.
  double bytes = 0;
  for (const Stored& stored : list) {
    if (stored.bytes > kMostPackedBytes) bytes += static_cast<double>(stored.bytes);
    for (const NamedType& tensor : stored.tensors) {
      bytes += static_cast<double>(ResidentTensor::OverheadBytes(tensor.name, tensor.type));
    }
  }
  if (bytes <= static_cast<double>(budget.free_bytes())) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("its tensors take ", FormatBytes(static_cast<int64_t>(std::min(bytes, 1e18))),
                   " of memory, but --memory_limit leaves ", FormatBytes(budget.free_bytes())));
}

absl::Status ReadChunks(DataDirectory& directory, std::span<const ChunkToRead> chunks) {
  // More than a small machine's cores, so that the disk has work while others copy and check.
  constexpr size_t kMostThreads = 8;
  std::atomic<size_t> next = 0;
  std::vector<absl::Status> statuses(std::clamp<size_t>(chunks.size(), 1, kMostThreads));
  const auto work = [&](absl::Status& status) {
    for (size_t index = next++; index < chunks.size(); index = next++) {
      const auto& [stored, chunk, to] = chunks[index];
      const absl::Status read = directory.ReadChunk(stored->storage, chunk, to);
      if (read.ok()) continue;
      status = {read.code(), absl::StrCat("the tensor ", Quoted(stored->tensors.back().name),
                                          " cannot be read: ", read.message())};
      next = chunks.size();
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (absl::Status& status : std::span(statuses).subspan(1)) {
      helpers.emplace_back(work, std::ref(status));
    }
    work(statuses.front());
  }
  for (const absl::Status& status : statuses) HP_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

absl::Status LoadTogether(std::span<const Stored> list, DataDirectory& directory,
                          MemoryBudget& budget, TensorStore& store) {
  std::vector<ChargedTensor> wholes;
  std::vector<ChunkToRead> chunks;
  for (const Stored& stored : list) {
    const DType dtype = stored.tensors.front().type.dtype;
    HP_ASSIGN_OR_RETURN(Reservation charge, budget.Reserve(stored.bytes, "a stored tensor"));
    HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate({dtype, {stored.bytes / SizeOf(dtype)}}));
    for (int64_t offset = 0; offset < stored.bytes; offset += kChunkBytes) {
      const size_t bytes = std::min(stored.bytes - offset, kChunkBytes);
      chunks.push_back({&stored, offset / kChunkBytes, {tensor.mutable_data() + offset, bytes}});
    }
    wholes.push_back(ChargedTensor::Adopt(TensorHandle(tensor), std::move(charge)));
  }
  HP_RETURN_IF_ERROR(ReadChunks(directory, chunks));
  for (size_t index = 0; index < list.size(); ++index) {
    std::vector<TensorStore::Write> writes;
    // The store copies a small tensor, and so its name would not keep the key's storage alive.
    bool keeps_storage = true;
    for (const auto& [name, type] : list[index].tensors) {
      HP_ASSIGN_OR_RETURN(
          Reservation overhead,
          budget.Reserve(ResidentTensor::OverheadBytes(name, type), "a stored tensor"));
      writes.push_back({name, wholes[index].Prefix(type), std::move(overhead)});
      keeps_storage = keeps_storage && type.bytes() > kMostPackedBytes;
    }
    HP_RETURN_IF_ERROR(store.Commit(std::move(writes)));
    if (keeps_storage) directory.SetKey(list[index].storage, wholes[index].handle.storage().get());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LoadReport> LoadDirectory(DataDirectory& directory, MemoryBudget& budget,
                                         TensorStore& store) {
  HP_ASSIGN_OR_RETURN(std::vector<Stored> list, directory.List());
  for (const Stored& stored : list) {
    for (const NamedType& tensor : stored.tensors) {
      HP_RETURN_IF_ERROR(store.CheckWritable(tensor.name));
    }
  }
  HP_RETURN_IF_ERROR(CheckFits(list, budget));
  LoadReport report;
  for (const Stored& stored : list) {
    report.tensors += std::ssize(stored.tensors);
    report.bytes += stored.bytes;
  }
  // A small tensor takes twice its size until the store has it, so those go first, and singly.
  const auto large = std::ranges::partition(
      list, [](const Stored& stored) { return stored.bytes <= kMostPackedBytes; });
  for (const Stored& small : std::span(list.begin(), large.begin())) {
    HP_RETURN_IF_ERROR(LoadTogether({&small, 1}, directory, budget, store));
  }
  HP_RETURN_IF_ERROR(LoadTogether(large, directory, budget, store));
  return report;
}

}  // namespace halfpipe::durable
