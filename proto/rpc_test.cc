#include "proto/rpc.h"

#include <gtest/gtest.h>

namespace halfpipe {
namespace {

// What the server sends when it ends a call with `error`.
Trailers TrailersFor(const absl::Status& error) {
  return {{kInstanceIdKey, "1234"}, {kTryStreamKey, TryStreamValue(error)}};
}

TEST(TryStream, FollowsTheServersAdviceAndNotItsWords) {
  const absl::Status full = absl::ResourceExhaustedError("the queue for RunStream is full");
  EXPECT_FALSE(ShouldTryStream(full, TrailersFor(full)));

  const absl::Status large = AdviseStream(absl::ResourceExhaustedError("too large"));
  EXPECT_EQ(large.message(), "too large");
  EXPECT_TRUE(ShouldTryStream(FromGrpc(ToGrpc(large)), TrailersFor(large)));
}

TEST(TryStream, IsAssumedOfAServerThatGivesNoAdvice) {
  const Trailers trailers = {{kInstanceIdKey, "1234"}};
  EXPECT_TRUE(ShouldTryStream(absl::ResourceExhaustedError("too large"), trailers));
  EXPECT_FALSE(ShouldTryStream(absl::NotFoundError("no such tensor"), trailers));
  EXPECT_FALSE(ShouldTryStream(absl::OkStatus(), trailers));
}

TEST(TryStream, NeverFollowsAnErrorThatGrpcMade) {
  EXPECT_FALSE(ShouldTryStream(absl::ResourceExhaustedError("Buffers full"), {}));
}

}  // namespace
}  // namespace halfpipe
