// Half precision with no server.
#include "halfpipe/convert.h"

#include <array>
#include <iostream>

int main() {
  const std::array floats = {2049.0F, 1e5F};
  std::array<halfpipe::Half, 2> halves{};
  halfpipe::Convert(floats, halves);
  std::cout << halves[0] << ' ' << halves[1] << '\n';
}
