// Moves a tile of an operand, whatever its strides and type, to and from a dense buffer.
#pragma once

#include "../kernels.h"
#include "../simd/convert.h"

namespace glu::cpu::GLU_ISA {

// One row of a block, or several narrow ones.
struct Tile {
  int64_t rows, columns;

  GLU_INLINE int64_t count() const { return rows * columns; }
  GLU_INLINE bool is_dense(const Operand& o) const {
    const int64_t size = size_of(o.dtype);
    return (columns == 1 || o.stride[0] == size) && (rows == 1 || o.stride[1] == columns * size);
  }
};

// Copies a tile of elements of `Size` bytes.
template <int Size>
void copy(Tile tile, const char* from, const int64_t* from_stride, char* to,
          const int64_t* to_stride) {
  const int64_t sizes[] = {tile.columns, tile.rows};
  using Square = Pairs<Unsigned<Size>, Size == 2 ? 16 : lesser(kRegisterBytes, 8 * Size)>;
  if (tile.rows % Square::kCount == 0 && tile.columns % Square::kCount == 0) {
    for (int d = 0; d < 2; ++d) {
      if (from_stride[d] != Size || to_stride[!d] != Size) continue;
      for (int64_t j = 0; j < sizes[!d]; j += Square::kCount) {
        for (int64_t i = 0; i < sizes[d]; i += Square::kCount) {
          Square::transpose(from + i * Size + j * from_stride[!d], from_stride[!d],
                            to + j * Size + i * to_stride[d], to_stride[d]);
        }
      }
      return;
    }
  }
  if (from_stride[0] == 0 && to_stride[0] == Size && to_stride[1] == tile.columns * Size) {
    // Each row's last store runs over into the next row, which is written after it.
    for (; tile.count() * Size >= to_stride[1] + kRegisterBytes; --tile.rows) {
      const Bits copies = Bits(splat(*reinterpret_cast<const Unsigned<Size>*>(from)));
      for (int64_t at = 0; at < to_stride[1]; at += kRegisterBytes)
        Whole{}.store(to + at, 0, copies);
      from += from_stride[1], to += to_stride[1];
    }
  }
  const int64_t left[] = {tile.columns, tile.rows};
  constexpr int64_t kShort = 8;  // a loop below this costs more to start than to run
  const int inner = tile.columns < kShort && tile.rows > tile.columns, outer = !inner;
  const int64_t count = left[inner], from_step = from_stride[inner], to_step = to_stride[inner];
  for (int64_t j = 0; j < left[outer]; ++j) {
    const char* source = from + j * from_stride[outer];
    char* target = to + j * to_stride[outer];
    if (from_step == Size && to_step == Size) {
      int64_t at = 0;
      for (; at + kRegisterBytes <= count * Size; at += kRegisterBytes) {
        Whole{}.store(target + at, 0, Whole{}.load(source + at, 0));
      }
      const Part rest{count * Size - at};
      if (rest.bytes) rest.store(target + at, 0, rest.load(source + at, 0));
    } else if (from_step == 0 && to_step == Size) {
      char value[Size];
      std::memcpy(value, source, Size);
      for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * Size, value, Size);
    } else if (from_step == 2 * Size && to_step == Size) {  // a constant stride vectorises
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(target + i * Size, source + 2 * i * Size, Size);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(target + i * to_step, source + i * from_step, Size);
    }
  }
}

template <class T>
using Buffer = T[kTile];

// Fills `to` with a tile of `o`, as values of T.
template <class T>
void read(const Operand& o, const char* from, Tile tile, char* to) {
  with_type(o.dtype, [&](auto type) {
    using From = decltype(type);
    alignas(64) Buffer<From> gathered;
    if (!tile.is_dense(o)) {
      const int64_t dense[] = {sizeof(From), tile.columns * int64_t{sizeof(From)}};
      char* target = std::is_same_v<From, T> ? to : reinterpret_cast<char*>(gathered);
      copy<sizeof(From)>(tile, from, o.stride, target, dense);
      if (target == to) return;
      from = target;
    }
    convert<From, T>(from, to, tile.count());
  });
}

// The reverse.
template <class T>
void write(const char* from, Tile tile, const Operand& o, char* to) {
  with_type(o.dtype, [&](auto type) {
    using To = decltype(type);
    if (tile.is_dense(o)) return convert<T, To>(from, to, tile.count());
    alignas(64) Buffer<To> converted;
    if constexpr (!std::is_same_v<T, To>) {
      convert<T, To>(from, converted, tile.count());
      from = reinterpret_cast<char*>(converted);
    }
    const int64_t dense[] = {sizeof(To), tile.columns * int64_t{sizeof(To)}};
    copy<sizeof(To)>(tile, from, dense, to, o.stride);
  });
}

}  // namespace glu::cpu::GLU_ISA
