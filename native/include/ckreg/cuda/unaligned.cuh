// Moves a run that starts anywhere in aligned chunks of 16 bytes, and only its ends in elements.
#pragma once

#include <cstring>

#include "ckreg/problem.h"

namespace ckreg::cuda {

struct alignas(16) Chunk {
  uint32_t words[4];
};

// The 16 bytes that start `shift` bytes into two neighbouring chunks.
CKREG_INLINE Chunk shifted(const Chunk& low, const Chunk& high, int shift) {
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[4 + i] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    chunk.words[i] = uint32_t((uint64_t(words[i + 1]) << 32 | words[i]) >> (8 * shift & 31));
  return chunk;
}

// Of the chunk at `destination`, only the bytes from `begin` to `end`, which may reach past it.
template <class Element>
CKREG_INLINE void store_part(char* destination, const Chunk& chunk, int begin, int end) {
  constexpr int kSize = sizeof(Element);
  if (begin <= 0 && end >= 16) {
    *reinterpret_cast<Chunk*>(destination) = chunk;
    return;
  }
#pragma unroll
  for (int at = 0; at < 16; at += kSize)
    if (begin <= at && at < end)
      *reinterpret_cast<Element*>(destination + at) = Element(chunk.words[at / 4] >> at % 4 * 8);
}

}  // namespace ckreg::cuda
