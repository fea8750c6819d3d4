// PTX text as a stream of tokens.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace halfpipe::cuda::ptx {

// A token is a word, such as `ld.shared::cta.u32`, `%r1` or `0f3F800000`, or one other character.
// Comments and the directives that only locate source lines are dropped.
class Tokens {
 public:
  explicit Tokens(std::string_view text);

  bool done() const { return position_ == tokens_.size(); }
  size_t position() const { return position_; }
  void Seek(size_t position) { position_ = position; }
  // The line of the latest token that was taken.
  int line() const { return position_ == 0 ? 1 : tokens_[position_ - 1].line; }

  // Empty past the end.
  std::string_view Peek(size_t ahead = 0) const;
  std::string_view Next();
  bool Take(std::string_view token);
  void Expect(std::string_view token);
  // The bits of an integer, or of a float in hexadecimal.
  uint64_t Number();
  bool AtNumber() const;
  // Skips from an opening bracket to just past its partner.
  void SkipBrackets(std::string_view open, std::string_view close);

 private:
  struct Token {
    std::string_view text;
    int line;
  };

  std::vector<Token> tokens_;
  size_t position_ = 0;
};

// All of `digits` as a number.
uint64_t ParseDigits(std::string_view digits, int base = 10);

}  // namespace halfpipe::cuda::ptx
