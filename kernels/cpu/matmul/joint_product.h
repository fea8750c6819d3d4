// The products of several jobs by one weight, as one product of all their rows.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/common/kernel.h"
#include "kernels/runtime/joint_pass.h"

namespace halfpipe::cpu {

// With more rows a product is bound by arithmetic, and gains little from company.
inline constexpr int64_t kMostSharedRows = 64;
// A tile copies at least 16 rows, which at this K take up to 2 MiB.
inline constexpr int64_t kMostSharedDepth = 32 << 10;

struct JointMember {
  const Kernel* kernel = nullptr;
  Kernel::Multiplication product;
  const WeightRead* read = nullptr;
  Share share;  // with its memory and workspace
  std::unique_ptr<const BandMemory> memory;
};

// Every member reads `weight`. Each gets the bits that it would get alone.
std::unique_ptr<JointPass> MakeJointProduct(std::vector<JointMember> members, const Lines& weight,
                                            int workers);

}  // namespace halfpipe::cpu
