/* A few rows times a weight that is packed as MatMulNBits has it. A warp takes one row of the weight,
   and reads 32 neighbouring words of it at a time. A word lies within one block. */
enum { X = FIRST_TENSOR, LEVELS, SCALES, ZEROS, Y, ROW_COUNT, COLUMNS, DEPTH };
enum { IN_A_WORD = 32 / BITS, MASK = (1 << BITS) - 1 };

INLINE f32 read_float32(i64 address, i64 i) { return ((const f32*)address)[i]; }
INLINE f32 read_bfloat16(i64 address, i64 i) { return bits_as_f32((u32)((const i16*)address)[i] << 16); }
INLINE f32 read_float16(i64 address, i64 i) {
  const u32 bits = ((const i16*)address)[i], size = (bits & 0x7fff) << 13;
  const f32 value = size < 31u << 23 ? bits_as_f32(size) * 0x1p112f : bits_as_f32(size | 255u << 23);
  return bits & 0x8000 ? -value : value;
}

INLINE f32 zero_level(const Call call, i64 column, i64 block, i64 blocks) {
  if (ZERO_KIND == 0) return 1 << (BITS - 1);
  if (ZERO_KIND == 2) return READ_ZERO(call.words[ZEROS], column * blocks + block);
  const u8* row = (const u8*)call.words[ZEROS] + column * ((blocks * BITS + 7) / 8);
  return row[block * BITS / 8] >> block * BITS % 8 & MASK;
}

INLINE i64 kernel(const Call call, i64 share, Arena arena, i64* mailbox) {
  const i64 column = share * (THREADS / 32) + threadIdx.x / 32, columns = call.words[COLUMNS];
  const i64 rows = call.words[ROW_COUNT], depth = call.words[DEPTH], blocks = (depth + BLOCK - 1) / BLOCK;
  if (column >= columns) return FINISHED; /* the whole warp does */
  const u32* words = (const u32*)call.words[LEVELS] + column * blocks * (BLOCK / IN_A_WORD);
  f32 sums[ROWS] = {0};
  for (i64 k = threadIdx.x % 32 * IN_A_WORD; k < depth; k += 32 * IN_A_WORD) {
    const u32 word = words[k / IN_A_WORD];
    const f32 scale = READ_SCALE(call.words[SCALES], column * blocks + k / BLOCK);
    const f32 zero = zero_level(call, column, k / BLOCK, blocks);
#pragma unroll
    for (int j = 0; j < IN_A_WORD; j++) {
      const f32 weight = ((f32)(word >> j * BITS & MASK) - zero) * scale;
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        if (i < rows && k + j < depth) sums[i] = fma_f32(READ_X(call.words[X], i * depth + k + j), weight, sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    for (int distance = 16; distance; distance /= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    if (i < rows && threadIdx.x % 32 == 0) ((f32*)call.words[Y])[i * columns + column] = sums[i];
  }
  return FINISHED;
}
