// Small kernels whose results are known, and the mistakes that the translator must catch.
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/ptx/host_kernel.h"

namespace halfpipe::cuda::ptx {
namespace {

using ::testing::HasSubstr;

class InstructionsTest : public ::testing::Test {
 protected:
  // Runs CUDA C++ in which `t` is the thread's number, and `out` has an int for each thread.
  // Returns the error, or "".
  std::string Run(std::string_view body, Launch grid = {.threads = 64},
                  std::string_view functions = "") {
    const std::string source = absl::StrCat(
        std::string(functions), "extern \"C\" __global__ void k(int* out) {",
        "const int t = threadIdx.x; const unsigned all = ~0U;", std::string(body), "}");
    return RunPtx(CompileToPtx(source, 80), grid);
  }

  // Runs PTX in one thread, and returns what it leaves in the 64-bit register `d`. The registers
  // `h`, `r` and `p` have 16 bits, 32 bits and one.
  uint64_t Evaluate(const char* instructions) {
    EXPECT_EQ(RunInstructions(instructions), "") << instructions;
    return static_cast<uint32_t>(out_[0]) | uint64_t{static_cast<uint32_t>(out_[1])} << 32;
  }

  std::string RunInstructions(const char* instructions) {
    return RunPtx(absl::StrCat(".version 8.0\n.target sm_80\n.entry k(.param .u64 out) {\n",
                               ".reg .b64 a, d; .reg .b32 r; .reg .b16 h; .reg .pred p;\n",
                               instructions, "\nld.param.u64 a, [out]; st.global.b64 [a], d; }"),
                  {.threads = 2});
  }

  std::string RunPtx(const std::string& text, const Launch& grid) {
    out_.assign(grid.threads, 0);
    launch_ = {};
    return std::string(launch_.Pointer(out_).Run(text, grid).message());
  }

  template <typename Function>
  void ExpectEach(Function expected) {
    for (int t = 0; t < std::ssize(out_); ++t) EXPECT_EQ(out_[t], expected(t)) << "thread " << t;
  }

  std::vector<int> out_;
  HostLaunch launch_;
};

TEST_F(InstructionsTest, ScalarEdgeCases) {
  for (const auto& [instruction, bits] : std::initializer_list<std::pair<const char*, uint32_t>>{
           {"shr.s32 r, -8, 40;", ~0U},
           {"shl.b32 r, 1, 32;", 0},
           {"div.s32 r, 0x80000000, -1;", 0x80000000},
           {"rem.s32 r, -7, 2;", ~0U},
           {"mul.hi.s32 r, -2, 0x40000000;", ~0U},
           {"bfe.s32 r, 0xe0, 4, 4;", ~1U},
           {"bfi.b32 r, 0x15, 0xffff, 4, 4;", 0xff5f},
           {"prmt.b32 r, 0x33221100, 0x77665584, 0xc052;", 0xff005522},
           {"lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x96;", 0x96},
           {"shf.l.wrap.b32 r, 0x80000000, 1, 33;", 3},
           {"bfind.shiftamt.u32 r, 0x100;", 23},
           {"brev.b32 r, 6;", 0x60000000},
           {"cvt.s32.s8 r, 0x180;", 0xffffff80},
           {"cvt.rzi.s32.f32 r, 0f7F800000;", 0x7fffffff},
           {"cvt.rni.s32.f32 r, 0f7FC00000;", 0},
           {"cvt.rz.f32.s32 r, 0x7fffffff;", 0x4effffff},
           {"cvt.rn.f16x2.f32 r, 0f3F800000, 0fC0000000;", 0x3c00c000},
           {"cvt.rn.bf16x2.f32 r, 0fFFC00000, 0f3F818000;", 0x7fff3f82},
           {"add.rp.f32 r, 0f3F800000, 0f00000001;", 0x3f800001},
           {"add.ftz.f32 r, 0f00400000, 0f00400000;", 0},
           {"mul.sat.f32 r, 0f40000000, 0f40000000;", 0x3f800000},
           {"min.f32 r, 0f00000000, 0f80000000;", 0x80000000},
           {"max.f32 r, 0f7FC00000, 0f3F800000;", 0x3f800000},
           {"max.NaN.f32 r, 0f7FC00000, 0f3F800000;", 0x7fffffff},
           {"fma.rn.f16x2 r, 0x40003c00, 0x42004200, 0x3c00bc00;", 0x47004000},
           {"min.bf16x2 r, 0x7fc03f80, 0x4000bf80;", 0x4000bf80},
           {"setp.ltu.f32 p, 0f7FC00000, 0f00000000; selp.b32 r, 5, 6, p;", 5},
           {"setp.lo.u32 p, -1, 0; setp.eq.and.s32 p, 1, 1, !p; selp.b32 r, 5, 6, p;", 5}}) {
    EXPECT_EQ(Evaluate(absl::StrCat(instruction, "cvt.u64.u32 d, r;").c_str()), bits)
        << instruction;
  }
  EXPECT_EQ(Evaluate("mad.wide.s32 d, -2, 3, 1;"), -uint64_t{5});
  EXPECT_EQ(Evaluate("mov.b32 {_, h}, 0x12345678; mov.b64 d, {h, 0, 0, h};"), 0x1234000000001234);
}

TEST_F(InstructionsTest, WhatIsUnknownIsAnError) {
  EXPECT_THAT(RunInstructions("sad.u32 r, 1, 2, 3;"),
              HasSubstr("an unknown instruction at line 5"));
  EXPECT_THAT(RunInstructions("add.sat.s32 r, 1, 2;"), HasSubstr("an unknown modifier .sat"));
  EXPECT_THAT(RunInstructions("add.s32 r, 1, 2, 3;"), HasSubstr("too many operands"));
  EXPECT_THAT(RunInstructions("mov.u32 r, %clock;"), HasSubstr("an unknown name %clock"));
  EXPECT_THAT(RunInstructions("wgmma.fence.sync.aligned;"), HasSubstr("needs sm_90a"));
}

TEST_F(InstructionsTest, WhatIsNotInitializedHoldsGarbage) {
  EXPECT_EQ(Evaluate("mov.b64 d, 0;"), 0);
  EXPECT_EQ(Evaluate("bra over; mov.b64 d, 0; over:"), ~uint64_t{0});
  EXPECT_EQ(Evaluate(".shared .b64 s; ld.shared.b64 d, [s];"), ~uint64_t{0});
  EXPECT_EQ(Evaluate(".local .b64 l; ld.local.b64 d, [l];"), ~uint64_t{0});
}

TEST_F(InstructionsTest, EverySpaceHasBoundsAndAlignment) {
  EXPECT_THAT(RunInstructions(".shared .b32 s[2]; .shared .b32 t; ld.shared.b32 r, [s+8];"),
              HasSubstr("an illegal address in shared memory"));
  EXPECT_THAT(RunInstructions(".local .b32 l[2]; cvta.local.u64 a, l; st.b32 [a+-4], 0;"),
              HasSubstr("an illegal address in local memory"));
  EXPECT_THAT(RunInstructions("ld.param.b32 r, [out+8];"),
              HasSubstr("an illegal address in the parameters"));
  EXPECT_THAT(RunInstructions("ld.param.b64 a, [out]; red.global.add.u32 [a+8], 1;"),
              HasSubstr("an illegal address, in warp 0"));
  EXPECT_THAT(RunInstructions(".shared .b32 s[4]; ld.shared.b32 r, [s+2];"),
              HasSubstr("misaligned"));
  constexpr std::string_view kDynamic = "extern __shared__ int s[]; s[t] = t;";
  EXPECT_EQ(Run(kDynamic, {.threads = 40, .dynamic_shared_bytes = 160}), "");
  EXPECT_THAT(Run(kDynamic, {.threads = 40, .dynamic_shared_bytes = 159}), HasSubstr("illegal"));
}

TEST_F(InstructionsTest, LanesDivergeThroughCallsAndMeetAtAShuffle) {
  ASSERT_EQ(Run("int seen[4] = {}; const int steps = t % 3 ? Steps(t + 1, seen) : -1;"
                "out[t] = __shfl_xor_sync(all, steps + 1000 * seen[t % 4], 5);",
                {.threads = 64},
                "__device__ __noinline__ int Steps(int n, int* seen) { int steps = 0;"
                "for (; n != 1; ++steps) { ++seen[n % 4]; n = n % 2 ? 3 * n + 1 : n / 2; }"
                "return steps; }"),
            "");
  ExpectEach([](int t) {
    t ^= 5;
    int total = 0;
    for (int n = t + 1; n != 1; n = n % 2 == 1 ? 3 * n + 1 : n / 2)
      total += n % 4 == t % 4 ? 1001 : 1;
    return t % 3 != 0 ? total : -1;
  });
}

TEST_F(InstructionsTest, WarpsShuffleVoteMatchAndReduce) {
  ASSERT_EQ(Run("out[t] = __shfl_up_sync(all, t, 3, 8) + 100 * __shfl_down_sync(all, t, 3, 16) +"
                "10000 * __shfl_sync(all, t, 9, 4);"),
            "");
  ExpectEach([](int t) {
    return (t % 8 < 3 ? t : t - 3) + 100 * (t % 16 > 12 ? t : t + 3) + 10000 * (t / 4 * 4 + 1);
  });
  ASSERT_EQ(Run("const unsigned peers = __match_any_sync(all, t % 4);"
                "out[t] = __ballot_sync(peers, t % 32 < 8) + 256 * __reduce_add_sync(peers, t) +"
                "(__any_sync(all, t == 40) << 20) + (__all_sync(all, t != 40) << 21);"),
            "");
  ExpectEach([](int t) {
    return (0x11 << t % 4) + 256 * 8 * (t / 32 * 32 + t % 4 + 14) + (t < 32 ? 1 << 21 : 1 << 20);
  });
}

TEST_F(InstructionsTest, TheLastBlockToFinishSeesTheOthersResults) {
  ASSERT_EQ(Run(R"(__shared__ int sum;
                   if (t == 0) sum = 0;
                   __syncthreads();
                   atomicAdd(&sum, t);
                   __syncthreads();
                   if (t == 0) out[2 + blockIdx.x] = sum;
                   __threadfence();
                   if (__syncthreads_or(t == 0 && atomicInc((unsigned*)out, 4) == 4) && t < 5)
                     atomicAdd(out + 1, __ldcg(out + 2 + t));)",
                {.blocks = 5, .threads = 70}),
            "");
  EXPECT_EQ(out_[0], 0);
  EXPECT_EQ(out_[1], 5 * 69 * 35);
}

TEST_F(InstructionsTest, NamedBarriersOrderOnlyTheirWarps) {
  const auto run = [&](const char* reader) {
    return Run(absl::StrCat(R"(__shared__ int s;
        if (t == 95) s = out[1] + 7;
        if (t >= 64) asm volatile("bar.arrive 1, 64;" ::: "memory");
        if (t < 32) asm volatile("bar.sync 1, 64;" ::: "memory");
        if (t == )",
                            reader, ") out[0] = s;"),
               {.threads = 96});
  };
  EXPECT_EQ(run("0"), "");
  EXPECT_EQ(out_[0], 7);
  EXPECT_THAT(run("32"), HasSubstr("a race"));
}

TEST_F(InstructionsTest, RacesShowInWhateverOrderTheWarpsRun) {
  for (const char* racy :
       {"s[t] = t; out[t] = s[t ^ 1];", "s[t] = t; __syncwarp(); out[t] = s[t ^ 32];",
        "if (t == 0) s[0] = 1; if (t == 63) out[t] = s[0];",
        "if (t == 63) s[0] = 1; if (t == 0) out[t] = s[0];",
        "s[t] = t; __syncthreads(); out[t] = s[t ^ 32]; s[t] = 0;", "s[0] = t;",
        "if (t == 0) s[0] = 0; atomicAdd(s, 1);"}) {
    EXPECT_THAT(Run(absl::StrCat("extern __shared__ int s[];", racy),
                    {.threads = 64, .dynamic_shared_bytes = 256}),
                HasSubstr("a race in shared memory"))
        << racy;
  }
  // Neighbouring bytes do not race, and nor do stores of one value.
  EXPECT_EQ(Run("__shared__ char s[65]; s[t] = t; s[64] = 1; __syncwarp(); out[t] = s[t ^ 1];"
                "__syncthreads(); out[t] += s[64];"),
            "");
  ExpectEach([](int t) { return (t ^ 1) + 1; });
}

TEST_F(InstructionsTest, AHangIsAnError) {
  EXPECT_THAT(Run(R"(if (t < 32) asm volatile("bar.sync 1;"); else __syncthreads();)"),
              HasSubstr("a deadlock"));
  EXPECT_THAT(Run("if (t % 2) __syncthreads(); else out[t] = __shfl_sync(all, t, 0);"),
              HasSubstr("a deadlock"));
  EXPECT_THAT(RunInstructions("again: bra again;"), HasSubstr("an endless loop"));
}

TEST_F(InstructionsTest, CountsBankConflicts) {
  const auto conflicts = [&](const char* type, const char* index) {
    EXPECT_EQ(Run(absl::StrCat("extern __shared__ ", type, " s[]; const ", type, " v = s[", index,
                               "]; if (t == 0 && out[1]) *(", type,
                               "*)out = v; __syncthreads(); s[t] = v;"),
                  {.threads = 32, .dynamic_shared_bytes = 4096}),
              "");
    EXPECT_EQ(launch_.conflicts().stores, 0);
    return launch_.conflicts().loads;
  };
  EXPECT_EQ(conflicts("int", "t / 4 * 33"), 0);
  EXPECT_EQ(conflicts("int", "t * 32"), 31);
  EXPECT_EQ(conflicts("int4", "t ^ 1"), 0);
  EXPECT_EQ(conflicts("int4", "t * 2"), 4);
}

}  // namespace
}  // namespace halfpipe::cuda::ptx
