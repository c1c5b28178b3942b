// The order in which a backward tile walks: block by block, and within a block through each query head ("member") of
// its GQA group. Steps are numbered in that order.
#pragma once

#include "../../backward/sweep.cuh"

// Under a causal mask, all the key tiles of a head end at its last query. So tiles with several members walk backwards:
// they then read the same rows at about the same time, and L2 serves all but the first.
template <class Sweep>
struct Step {
  int left;  // the steps that remain, this one included
  int block, member;

  // Begins the steps [begin, end) of a tile that has `tile_blocks` blocks.
  DEVICE Step(const Arguments& args, int tile_blocks, int begin, int end) : left(end - begin), block(begin), member(0) {
    if (!descends(args)) return;
    const u32 members = Sweep::members(args), passed = begin ? begin / members : 0;
    block = tile_blocks - 1 - static_cast<int>(passed), member = static_cast<int>(begin - passed * members);
  }

  DEVICE static bool descends(const Arguments& args) { return Sweep::members(args) > 1; }

  // Returns the steps of a part that lie in some of its tile's blocks. If there are none, it returns the nearest one,
  // whose scores the mask hides, so that a consumer has no empty case.
  DEVICE static SweepPart within(const Arguments& args, int tile_blocks, const Blocks& blocks, SweepPart part) {
    const int members = Sweep::members(args);
    const int first = (descends(args) ? tile_blocks - blocks.end : blocks.begin) * members;
    part.begin = clamp(first, part.begin, part.end - 1);
    part.end = clamp(first + (blocks.end - blocks.begin) * members, part.begin + 1, part.end);
    return part;
  }

  DEVICE void advance(const Arguments& args) {
    left--;
    if (++member == Sweep::members(args)) member = 0, block += descends(args) ? -1 : 1;
  }

  DEVICE int head(const Work& work, const Path<Sweep>& path) const {
    return Sweep::walked_head(work, Sweep::member_at(path, block, member));
  }
};
