#include "client/address.h"

#include <cstdlib>
#include <string>

#include "gtest/gtest.h"

namespace halfpipe {
namespace {

TEST(Address, EverySpellingOfLoopbackIsLocal) {
  for (const char* host : {"127.0.0.1", "127.200.3.4", "127.1", "2130706433", "0x7f.1", "0.0.0.0",
                           "[::1]", "[0:0:0:0:0:0:0:1]", "[::1%lo]", "[::]", "[::FFFF:127.0.0.1]",
                           "localhost", "LOCALHOST.", "app.localhost"}) {
    EXPECT_TRUE(IsLocalAddress(std::string(host) + ":1")) << host;
  }
  for (const char* address : {"dns:localhost:1", "ipv4:127.0.0.1:1", "ipv6:[::1]:1", "unix:s",
                              "unix:///run/s", "unix-abstract:1"}) {
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  }
}

TEST(Address, OnlyOtherMachinesAreReachedThroughAProxy) {
  setenv("https_proxy", "http://127.0.0.1:1", /*replace=*/1);
  EXPECT_FALSE(MayUseProxy("127.0.0.1:1"));
  for (const char* address : {"192.0.2.127:1", "128.0.0.1:1", "ipv4:192.0.2.1:1", "[2001:db8::1]:1",
                              "[::ffff:192.0.2.1]:1"}) {
    EXPECT_TRUE(MayUseProxy(address)) << address;
  }
  unsetenv("https_proxy");
}

}  // namespace
}  // namespace halfpipe
