// Wraps a device, and counts the joint passes that it makes.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "kernels/runtime/device.h"

namespace halfpipe {

class CountingDevice final : public Device {
 public:
  explicit CountingDevice(Device& device) : device_(device) {}

  const Description& description() const override { return device_.description(); }
  Estimate EstimateJob(const Job& job) const override { return device_.EstimateJob(job); }
  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    return device_.Prepare(job);
  }
  std::unique_ptr<JointPass> Join(std::span<const JobPass> members) override {
    std::unique_ptr<JointPass> joint = device_.Join(members);
    if (joint != nullptr) {
      ++joint_passes;
      joined_members += static_cast<int>(members.size());
    }
    return joint;
  }

  std::atomic<int> joint_passes = 0;
  std::atomic<int> joined_members = 0;  // summed over the passes

 private:
  Device& device_;
};

}  // namespace halfpipe
