// Moves registers to and from memory, and between the stored types and float.
#pragma once

#include "lanes.h"

namespace glu::cpu::GLU_ISA {

struct Two {
  Bits first, second;
};

// Loads and stores whole registers.
struct Whole {
  bool stream = false;  // needs aligned addresses

  GLU_INLINE Whole doubled() const { return *this; }

  GLU_INLINE Bits load(const char* from, int index) const {
    Bits bits;
    std::memcpy(&bits, from + index * kRegisterBytes, sizeof bits);
    return bits;
  }

  GLU_INLINE void store(char* to, int index, Bits bits) const {
    to += index * kRegisterBytes;
#if defined(__AVX512F__)
    if (stream) return _mm512_stream_ps(reinterpret_cast<float*>(to), Floats(bits));
#elif defined(__AVX2__)
    if (stream) return _mm256_stream_ps(reinterpret_cast<float*>(to), Floats(bits));
#elif defined(__SSE2__)
    if (stream) return _mm_stream_ps(reinterpret_cast<float*>(to), Floats(bits));
#endif
    std::memcpy(to, &bits, sizeof bits);
  }
};

// Makes streamed stores visible to other threads.
GLU_INLINE void end_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Touches only the first `bytes` of a run of registers, and loads zeros for the rest.
struct Part {
  int64_t bytes;

  GLU_INLINE Part doubled() const { return {2 * bytes}; }

  GLU_INLINE int64_t bytes_of(int index) const {
    const int64_t left = bytes - index * kRegisterBytes;
    return left < 0 ? 0 : lesser(left, kRegisterBytes);
  }

  GLU_INLINE Bits load(const char* from, int index) const {
    from += index * kRegisterBytes;
#if defined(__AVX512F__)
    return Bits(_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes_of(index)), from));
#else
    if (bytes_of(index) == kRegisterBytes) return Whole{}.load(from, 0);
    if (!bytes_of(index)) return Bits{};
#if defined(__AVX2__)
    if (bytes % 4 == 0)
      return Bits(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), words(index)));
#endif
    Bits bits{};
    std::memcpy(&bits, from, bytes_of(index));
    return bits;
#endif
  }

  GLU_INLINE void store(char* to, int index, Bits bits) const {
    to += index * kRegisterBytes;
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, bytes_of(index)), __m512i(bits));
#else
    if (bytes_of(index) == kRegisterBytes) return Whole{}.store(to, 0, bits);
    if (!bytes_of(index)) return;
#if defined(__AVX2__)
    if (bytes % 4 == 0)
      return _mm256_maskstore_epi32(reinterpret_cast<int*>(to), words(index), __m256i(bits));
#endif
    std::memcpy(to, &bits, bytes_of(index));
#endif
  }

#if defined(__AVX2__) && !defined(__AVX512F__)
  GLU_INLINE __m256i words(int index) const {
    return __m256i(Register<int>{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int>(bytes_of(index)));
  }
#endif
};

template <int Size>
using Unsigned =
    std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>;

// Shuffles of two vectors of `Bytes`, laid end to end, with elements of the size of T.
template <class T, int Bytes = kRegisterBytes>
struct Pairs {
  using Vector = typename RegisterOf<Unsigned<sizeof(T)>, Bytes>::type;
  static constexpr int kCount = Bytes / sizeof(T);
  static constexpr int even(int i) { return 2 * i; }
  static constexpr int odd(int i) { return 2 * i + 1; }
  static constexpr int apart(int i) { return 2 * i % kCount + 2 * i / kCount; }  // of one vector
  static constexpr int low(int i) { return i / 2 + i % 2 * kCount; }
  static constexpr int high(int i) { return low(i) + kCount / 2; }

  template <int (*Index)(int), class R, int... I>
  static GLU_INLINE R pick(R a, R b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return R(__builtin_shufflevector(Vector(a), Vector(b), Index(I)...));
#else
    return R(__builtin_shuffle(Vector(a), Vector(b), Vector{Index(I)...}));
#endif
  }
  template <int (*Index)(int), class R>
  static GLU_INLINE R pick(R a, R b) {
    return pick<Index>(a, b, std::make_integer_sequence<int, kCount>{});
  }

  static GLU_INLINE Two unzip(Two in) {
    return {pick<even>(in.first, in.second), pick<odd>(in.first, in.second)};
  }
  static GLU_INLINE Two zip(Two in) {
    return {pick<low>(in.first, in.second), pick<high>(in.first, in.second)};
  }

  // Transposes a square of kCount vectors. Each round of zips moves one bit of the index across.
  static GLU_INLINE void transpose(const char* from, int64_t from_step, char* to, int64_t to_step) {
    Vector rows[kCount], next[kCount];
    unrolled<kCount>([&](int i) GLU_LAMBDA { std::memcpy(&rows[i], from + i * from_step, Bytes); });
    unrolled<__builtin_ctz(kCount)>([&](int) GLU_LAMBDA {
      unrolled<kCount / 2>([&](int i) GLU_LAMBDA {
        next[2 * i] = pick<low>(rows[i], rows[i + kCount / 2]);
        next[2 * i + 1] = pick<high>(rows[i], rows[i + kCount / 2]);
      });
      unrolled<kCount>([&](int i) GLU_LAMBDA { rows[i] = next[i]; });
    });
    unrolled<kCount>([&](int i) GLU_LAMBDA { std::memcpy(to + i * to_step, &rows[i], Bytes); });
  }
};

// Adds neighbouring lanes: those of `a`, then those of `b`.
template <class R>
GLU_INLINE R fold(R a, R b) {
  const Two apart = Pairs<std::decay_t<decltype(a[0])>>::unzip({Bits(a), Bits(b)});
  return R(apart.first) + R(apart.second);
}

// A register full of copies of the 4, 8 or 16 bytes at `from`.
template <int Bytes>
GLU_INLINE Bits repeated(const void* from) {
  if constexpr (Bytes < 16) {
    Unsigned<Bytes> word;
    std::memcpy(&word, from, Bytes);
    return Bits(splat(word));
  } else {
#if defined(__AVX512F__)
    return Bits(_mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
    return Bits(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#else
    return Whole{}.load(static_cast<const char*>(from), 0);
#endif
  }
}

// One register of a 16-bit type becomes two of floats. For bfloat16 those hold the even and the odd
// elements, which takes no shuffle.
GLU_INLINE Two widen(BFloat16, Bits bits) { return {bits << 16, bits & 0xffff0000}; }

// Rounds to nearest even. A NaN must not have all the bits of its payload set, as none does that
// comes from bfloat16 operands or from arithmetic on them.
GLU_INLINE Bits narrow(BFloat16, Two in) {
#if defined(__AVX512BF16__)
  const Bits halves = Bits(_mm512_cvtne2ps_pbh(Floats(in.second), Floats(in.first)));
  const Bits order =
      Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
  return Bits(_mm512_permutexvar_epi16(__m512i(order), __m512i(halves)));
#else
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto join = [](Bits low, Bits high) {
    return Shorts(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
  };
#else
  const auto join = [](Bits low, Bits high) {
    return Shorts((low & 0xffff) | (high & 0xffff0000));
  };
#endif
  const Shorts kept = join(in.first >> 16, in.second), lost = join(in.first, in.second << 16);
  const auto past_half = Register<int16_t>((lost | (kept & 1)) ^ 0x8000) > 0;
  return Bits(kept - Shorts(past_half));
#endif
}

GLU_INLINE Two widen(Float16, Bits bits) {
#if defined(__AVX512F__)
  return {Bits(_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(bits)))),
          Bits(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(bits), 1)))};
#elif defined(__AVX2__)
  return {Bits(_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits)))),
          Bits(_mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1)))};
#elif defined(__aarch64__)
  const float16x8_t halves = vreinterpretq_f16_u32(bits);
  return {Bits(vcvt_f32_f16(vget_low_f16(halves))), Bits(vcvt_high_f32_f16(halves))};
#else
  const auto convert = [](Bits half) {
    const Bits size = (half & 0x7fff) << 13, normal = size + (112u << 23);
    const Bits subnormal = Bits(Floats(normal + (1u << 23)) - 0x1p-14f);
    const Bits finite = Register<int>(size) < 1 << 23 ? subnormal : normal;
    return (Register<int>(size) >= 31 << 23 ? size | 0x7f800000 : finite) | (half & 0x8000) << 16;
  };
  const Two spread = Pairs<Float16>::zip({bits, Bits{}});
  return {convert(spread.first), convert(spread.second)};
#endif
}

GLU_INLINE Bits narrow(Float16, Two in) {
  [[maybe_unused]] const Floats low = Floats(in.first), high = Floats(in.second);
#if defined(__AVX512F__)
  return Bits(_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(low, 0)),
                                 _mm512_cvtps_ph(high, 0), 1));
#elif defined(__AVX2__)
  return Bits(_mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0)));
#elif defined(__aarch64__)
  return vreinterpretq_u32_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
#else
  const auto convert = [](Bits single) {
    const Bits size = single & 0x7fffffff;
    const Floats value = Floats(size);
    const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits subnormal = Bits(value + 0.5f) - Bits(splat(0.5f));  // the addition rounds
    const Bits beyond = value == value ? splat(0x7c00u) : splat(0x7e00u);
    return (value < 0x1p-14f  ? subnormal
            : value < 0x1p16f ? normal
                              : beyond) |
           (single >> 16 & 0x8000);
  };
  return Pairs<Float16>::unzip({convert(in.first), convert(in.second)}).first;
#endif
}

// What arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
template <class T>
constexpr Precision kPrecision = sizeof(T) == 8   ? Precision::Double
                                 : sizeof(T) == 4 ? Precision::Single
                                                  : Precision::Half;

// Converts between N wide registers and what they are stored as. The order of the lanes is
// `widen`'s, the same for every operand of one type.
template <class T, int N>
struct Stored {
  static constexpr int kCount = N * sizeof(T) / sizeof(Wide<T>);
  using V = Lanes<Wide<T>, N>;
  Bits r[kCount];

  template <class Access>
  static GLU_INLINE Stored load(Access access, const char* from) {
    Stored stored;
    unrolled<kCount>([&](int i) GLU_LAMBDA { stored.r[i] = access.load(from, i); });
    return stored;
  }

  template <class Access>
  GLU_INLINE void store(Access access, char* to) const {
    unrolled<kCount>([&](int i) GLU_LAMBDA { access.store(to, i, r[i]); });
  }

  template <class Access>
  static GLU_INLINE void load_pairs(Access access, const char* from, Stored& even, Stored& odd) {
    const Access twice = access.doubled();
    unrolled<kCount>([&](int i) GLU_LAMBDA {
      const Two apart = Pairs<T>::unzip({twice.load(from, 2 * i), twice.load(from, 2 * i + 1)});
      even.r[i] = apart.first;
      odd.r[i] = apart.second;
    });
  }

  template <class Access>
  static GLU_INLINE void store_pairs(Access access, char* to, Stored even, Stored odd) {
    unrolled<kCount>([&](int i) GLU_LAMBDA {
      const Two together = Pairs<T>::zip({even.r[i], odd.r[i]});
      access.doubled().store(to, 2 * i, together.first);
      access.doubled().store(to, 2 * i + 1, together.second);
    });
  }

  GLU_INLINE V widened() const {
    V v;
    unrolled<kCount>([&](int i) GLU_LAMBDA {
      if constexpr (sizeof(T) >= 4) {
        v.r[i] = Register<T>(r[i]);
      } else {
        const Two wide = widen(T{}, r[i]);
        v.r[2 * i] = Floats(wide.first);
        v.r[2 * i + 1] = Floats(wide.second);
      }
    });
    return v;
  }

  static GLU_INLINE Stored rounded(V v) {
    Stored stored;
    unrolled<kCount>([&](int i) GLU_LAMBDA {
      if constexpr (sizeof(T) >= 4) {
        stored.r[i] = Bits(v.r[i]);
      } else {
        stored.r[i] = narrow(T{}, {Bits(v.r[2 * i]), Bits(v.r[2 * i + 1])});
      }
    });
    return stored;
  }
};

// Between that order of two registers' lanes and the order of memory.
template <class T, bool ToMemory, class V>
GLU_INLINE V reordered(V v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Two both{Bits(v.r[0]), Bits(v.r[1])};
    const Two moved = ToMemory ? Pairs<float>::zip(both) : Pairs<float>::unzip(both);
    v.r[0] = Floats(moved.first), v.r[1] = Floats(moved.second);
  }
  return v;
}

// As Stored, with the lanes in the order of memory, for operands that differ in type.
template <class T, int N, class Access>
GLU_INLINE Lanes<Wide<T>, N> load_in_order(Access access, const char* from) {
  const auto stored = Stored<T, N>::load(access, from);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Lanes<float, N>::each([&](int i) GLU_LAMBDA {
      const Two wide = Pairs<T>::zip({Bits{}, stored.r[i / 2]});
      return Floats(i % 2 ? wide.second : wide.first);
    });
  } else {
    return stored.widened();
  }
}

template <class T, int N, class Access>
GLU_INLINE void store_in_order(Access access, char* to, Lanes<Wide<T>, N> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    unrolled<N / 2>([&](int i) GLU_LAMBDA {
      const Floats low = v.r[2 * i], high = v.r[2 * i + 1];
#if defined(__AVX512BF16__)
      access.store(to, i, Bits(_mm512_cvtne2ps_pbh(high, low)));
#else
      const auto plain_nan = [](Floats x) { return x == x ? Bits(x) : splat(0x7fc00000u); };
      const Bits zipped = narrow(T{}, {plain_nan(low), plain_nan(high)});
      access.store(to, i, Pairs<T>::template pick<Pairs<T>::apart>(zipped, zipped));
#endif
    });
  } else {
    Stored<T, N>::rounded(v).store(access, to);
  }
}

}  // namespace glu::cpu::GLU_ISA
