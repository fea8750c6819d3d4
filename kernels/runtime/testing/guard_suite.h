// Tests what a CompileGuard can rely on, from the first token to a device's lowering. The suite
// replaces operator new, so it needs a test binary of its own.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>

#include "kernels/runtime/device.h"

namespace halfpipe {

class GuardSuite : public testing::TestWithParam<std::function<std::unique_ptr<Device>()>> {
 protected:
  PlanCache NewCache() const { return PlanCache(1 << 30, LoweringFor({&device_, 1})); }

 private:
  const std::unique_ptr<Device> device_ = GetParam()();
};

}  // namespace halfpipe
