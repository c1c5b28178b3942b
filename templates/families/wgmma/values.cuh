// Issues O += P V for one block of a 16-bit V.
#pragma once

#include "operand.cuh"

// `v` is an Operand, in which the CHANNELS of V begin at `first_panel`. Without `adds` the product overwrites O. One
// wgmma must fit the registers that a thread starts with, so a V of over WIDEST_PRODUCT channels takes two.
template <int CHANNELS, class AnyOperand>
DEVICE void add_values(float (&outputs)[CHANNELS / 2], const u32* weights, const AnyOperand& v, int first_panel,
                       bool adds) {
  if constexpr (CHANNELS > WIDEST_PRODUCT) {
    add_values<128>(reinterpret_cast<float(&)[64]>(outputs), weights, v, first_panel, adds);
    add_values<CHANNELS - 128>(reinterpret_cast<float(&)[CHANNELS / 2 - 64]>(outputs[64]), weights, v, first_panel + 2,
                               adds);
  } else {
    UNROLL
    for (int i = 0; i < TILE_KV / 16; i++) {
      Wgmma<Element, CHANNELS>::from_registers(outputs, &weights[4 * i], v.rows(i, first_panel), adds || i > 0);
    }
  }
}
