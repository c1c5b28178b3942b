// Every conversion of narrow/formats.cuh, by the GPU's instructions and without them. Thread i encodes input i, and
// decodes the code i % 256 from each place of a word in turn.
constexpr bool HAS_FP8 = true, HAS_BLOCK_SCALE = false;
#include "narrow/formats.cuh"

struct Arguments {
  float* in;
  u32* out;
};

extern "C" __global__ void conversions(const Arguments args) {
  const u32 i = cta_index() * 256 + thread_index(), place = cta_index() % 4, code = i % 256;
  float x[4] = {};
  x[place] = args.in[i];
  const u32 codes[] = {
      E4m3::pack(x[0], x[1], x[2], x[3]) >> 8 * place,
      E4m3::encode(x[place]),
      E5m2::pack(x[0], x[1], x[2], x[3]) >> 8 * place,
      E5m2::encode(x[place]),
      Int8::pack(x[0], x[1], x[2], x[3]) >> 8 * place,
      Nvfp4::pack(x[0], x[1], x[2], x[3]) >> 4 * place,
#ifdef __CUDA_ARCH__
      Nvfp4::encode(x[place]),
#else
      pack_four_e2m1(x[0], x[1], x[2], x[3]) >> 4 * place,
#endif
  };
  const float values[] = {E4m3::unpack(code << 8 * place, place), E4m3::decode(code),
                          E5m2::unpack(code << 8 * place, place), Nvfp4::unpack(code % 16 << 4 * place, place),
                          Mxfp8::scale(code)};
  for (int j = 0; j < 7; j++) args.out[16 * i + j] = codes[j];
  for (int j = 0; j < 5; j++) args.out[16 * i + 7 + j] = bits_from_float(values[j]);
}
