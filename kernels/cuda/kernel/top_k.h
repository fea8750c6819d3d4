// A merge sort that keeps only the best k of every run. The order is total, so the result does not
// depend on how rows are cut.
#pragma once

#include "kernels/cuda/kernel/lanes.h"

namespace halfpipe::kernel {

inline constexpr Word kLargestWord = 0x7fffffffffffffffLL;
inline constexpr Word kCandidateBytes = sizeof(Candidate);

// Fills short runs, and ranks below every element.
HP_DEVICE Candidate Padding() { return {-kLargestWord - 1, kLargestWord}; }

// NaN ranks highest, and -0 with 0.
HP_DEVICE Word KeyOf(float value) {
  const unsigned bits = bodies::BitsOf(value);
  const Word magnitude = bits & 0x7fffffffU;
  const Word signed_magnitude = bits >> 31 != 0 ? -magnitude : magnitude;
  const Word rank = magnitude > 0x7f800000 ? 0x7fffffff : signed_magnitude;
  return rank * (Word{1} << 32) + bits;
}

HP_DEVICE bool Precedes(const Candidate& a, const Candidate& b, bool integers) {
  const Word ignored = integers ? 0 : 0xffffffffLL;
  const Word a_rank = a.key | ignored;
  const Word b_rank = b.key | ignored;
  return a_rank > b_rank || (a_rank == b_rank && a.position < b.position);
}

// Selection sort. Each round finds the best candidate that is left in the team's registers, with a
// warp reduction.
HP_DEVICE void SelectRuns(const SelectArguments& arguments) {
  const bool integers = arguments.integers != 0;
  const int team_size = static_cast<int>(arguments.team_size);
  const int member = ThreadInBlock() & (team_size - 1);
  const Word team = ThreadInGrid() / team_size;
  const Word row = team / arguments.runs;
  const Word first_column = (team - row * arguments.runs) * team_size * kGroup + member;

  Candidate left[kGroup];
  HP_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    const Word column = first_column + Word{i} * team_size;
    left[i] = Padding();
    if (row >= arguments.rows || column >= arguments.columns) continue;
    const Word index = row * arguments.columns + column;
    left[i].key = integers ? Global<Word>(arguments.scores + index * kSize<I64>)
                           : KeyOf(Global<float>(arguments.scores + index * kSize<F32>));
    left[i].position = arguments.first_position + column;
  }

  for (Word rank = 0; rank < arguments.kept; ++rank) {
    Candidate best = left[0];
    HP_UNROLL
    for (int i = 1; i < kGroup; ++i) {
      if (Precedes(left[i], best, integers)) best = left[i];
    }
    for (int mask = 1; mask < team_size; mask *= 2) {
      const Candidate other = {Exchange(best.key, mask), Exchange(best.position, mask)};
      if (Precedes(other, best, integers)) best = other;
    }
    HP_UNROLL
    for (Candidate& candidate : left) {
      if (candidate.position == best.position) candidate = Padding();
    }
    if (member == 0 && row < arguments.rows) {
      Global<Candidate>(arguments.target + (team * arguments.kept + rank) * kCandidateBytes) = best;
    }
  }
}

HP_DEVICE Candidate CandidateAt(const RunList& list, Word row, Word run, Word rank) {
  if (run >= list.runs) return Padding();
  const Word index = row * list.row_stride + run * list.run_stride + rank;
  return Global<Candidate>(list.address + index * kCandidateBytes);
}

// A parallel merge: a candidate's new rank is its old one plus the number of candidates that
// precede it in the other run, found by binary search. Only padding can tie, and the first run's
// then goes first.
HP_DEVICE void MergeRuns(const MergeArguments& arguments) {
  const bool integers = arguments.integers != 0;
  const Word both = arguments.first.length + arguments.second.length;
  const Word items = arguments.rows * arguments.first.runs * both;
  for (Word item = ThreadInGrid(); item < items; item += ThreadCount()) {
    const Word pair = item / both;
    const Word row = pair / arguments.first.runs;
    const Word run = pair - row * arguments.first.runs;
    const bool in_first = item - pair * both < arguments.first.length;
    const RunList& own = in_first ? arguments.first : arguments.second;
    const RunList& other = in_first ? arguments.second : arguments.first;
    const Word rank = item - pair * both - (in_first ? 0 : arguments.first.length);
    const Candidate candidate = CandidateAt(own, row, run, rank);

    Word before = 0;
    for (Word end = other.length; before < end;) {
      const Word middle = (before + end) / 2;
      const Candidate rival = CandidateAt(other, row, run, middle);
      if (in_first ? Precedes(rival, candidate, integers) : !Precedes(candidate, rival, integers)) {
        before = middle + 1;
      } else {
        end = middle;
      }
    }
    if (rank + before >= arguments.kept) continue;
    const Word index = pair * arguments.kept + rank + before;
    Global<Candidate>(arguments.target + index * kCandidateBytes) = candidate;
  }
}

}  // namespace halfpipe::kernel
