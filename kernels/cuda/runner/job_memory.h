// The GPU memory that one job allocates, as its JobLayout says.
#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/runner/job_layout.h"

namespace halfpipe::cuda {

// Memory is allocated and freed in the order of the stream that is passed. So other streams must
// be done with the job's earlier stages, and may use the new memory once that stream has been
// waited for. All work must end before this is destroyed.
class JobMemory {
 public:
  JobMemory(std::shared_ptr<Gpu> gpu, const Job& job, JobLayout layout);
  JobMemory(const JobMemory&) = delete;
  JobMemory& operator=(const JobMemory&) = delete;
  ~JobMemory();

  const JobLayout& layout() const { return layout_; }
  GraphCache& graphs() { return replay_->graphs; }
  // The address of the job's block, after the first stage has been entered.
  Word block() const { return replay_->block.address(); }
  // At most how much more memory its buffers will take than they do now.
  int64_t BytesToCome() const;

  // Frees what the previous stage was the last to need, and allocates what this one needs.
  absl::Status EnterStage(int stage, Stream& stream);
  // Allocates one buffer ahead of its stage, after the first has been entered.
  absl::Status Allocate(BufferId id, Stream& stream);
  // For an input that has a copy on the GPU, which the caller keeps alive.
  void SetAddress(BufferId id, Word address) { addresses_[id] = address; }

  // The address of the buffer's element 0. For a band-local buffer that is a virtual origin, chosen
  // so that the offsets of the band's own elements fall in its slot.
  Word OriginOf(BufferId id, const Band& band) const;
  // The address of a slot's kernel::Fault.
  Word FaultOf(int slot) const;
  // The memory of an output with Delivery::kKeep.
  const std::shared_ptr<GpuCopy>& kept(BufferId id) const { return kept_.at(id); }

 private:
  absl::Status FitBlock(Stream& stream);

  const std::shared_ptr<Gpu> gpu_;
  const Plan& plan_;
  const JobLayout layout_;
  std::unique_ptr<Replay> replay_;
  std::vector<Word> addresses_;  // by buffer; 0 if it is in a slot or not allocated
  absl::flat_hash_map<BufferId, DeviceMemory> separate_;
  absl::flat_hash_map<BufferId, std::shared_ptr<GpuCopy>> kept_;
  // Of the current stage.
  Word slots_ = 0;
  DeviceMemory separate_slots_;
};

}  // namespace halfpipe::cuda
