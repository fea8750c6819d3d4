// Runs one expression on a CPU device.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe {

inline Tensor Compute(const std::string& expression, const NamedTensors& inputs = {},
                      int threads = 2) {
  const absl::StatusOr<NamedTensors> outputs =
      RunProgram(*MakeCpuDevice(threads), "y = " + expression, inputs, Delivery::kStream);
  EXPECT_TRUE(outputs.ok()) << outputs.status();
  return outputs.ok() ? outputs->at("y") : Tensor();
}

inline void ExpectAsInterpreted(const std::string& expression, const NamedTensors& inputs) {
  EXPECT_EQ(FirstDifference(Compute(expression, inputs),
                            InterpretProgram("y = " + expression, inputs).value().at("y")),
            "")
      << expression;
}

}  // namespace halfpipe
