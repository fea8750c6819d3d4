// The tests that every device passes. Instantiate them with:
//
//   INSTANTIATE_TEST_SUITE_P(Cpu, DeviceSuite, testing::Values(DeviceUnderTest{...}));
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "kernels/runtime/device.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe {

struct DeviceUnderTest {
  std::string name;
  // Called once for each test.
  std::function<std::shared_ptr<Device>()> make;
  int random_programs = 100;
  // Whether `attention` may round its weights to the values' type, as the language allows.
  bool rounds_attention_weights = false;
  // Whether a row has the same bits in a cohort as alone. If not, the tests use exact sums.
  bool keeps_bits_in_company = false;

  friend std::ostream& operator<<(std::ostream& out, const DeviceUnderTest& device) {
    return out << device.name;
  }
};

class DeviceSuite : public testing::TestWithParam<DeviceUnderTest> {
 protected:
  DeviceSuite();

  Device& device() { return *device_; }
  // Expects the outputs, both kept and streamed, to equal those of the reference interpreter, to
  // within `tolerance` for each element.
  void ExpectAsInterpreted(const std::string& text, const NamedTensors& inputs,
                           double tolerance = 0);

 private:
  std::shared_ptr<Device> device_;
};

}  // namespace halfpipe
