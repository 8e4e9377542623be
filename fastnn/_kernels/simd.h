/* All that differs between processors: the vector type, the register tile, and the operations
   that GCC's and Clang's vector extensions cannot spell. simd.pxd documents each name. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define CPU_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define CPU_HAS_AVX512 \
    (CPU_HAS_AVX2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && \
     __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
#else
#define CPU_HAS_AVX2 0
#define CPU_HAS_AVX512 0
#endif
#if defined(__aarch64__)
#include <arm_neon.h>
#define CPU_HAS_NEON 1
#else
#define CPU_HAS_NEON 0
#endif

/* The tile's sums, one row of weights and one broadcast value must fit the vector registers:
   6 x 4 + 4 + 1 of 32, or 6 x 2 + 2 + 1 of 16. */
#define TILE_ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                     f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#define PANEL (TILE_VECTORS * LANES)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));
#define INLINE static inline __attribute__((always_inline))

#define LANE(i) i
#define MIRRORED(i) (LANES - 1 - i)
#define LOW_PAIR(i) (i / 2 + i % 2 * LANES)
#define HIGH_PAIR(i) (LOW_PAIR(i) + LANES / 2)
#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){EACH_LANE(f)})
#endif

INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec v) { *(unaligned_vec *)p = v; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(LANE)}; }
INLINE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, LOW_PAIR); }
INLINE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, HIGH_PAIR); }
INLINE vec reverse_lanes(vec v) { return SHUFFLE(v, v, MIRRORED); }
INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
INLINE ivec to_int(vec v) { return __builtin_convertvector(v, ivec); }
INLINE uvec bits_of(vec v) { return (uvec)v; }
INLINE vec from_bits(uvec v) { return (vec)v; }
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }

#if defined(__AVX512F__)
typedef __mmask16 mask;
INLINE mask less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE mask less_equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE mask equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE mask is_nan(vec a) { return _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q); }
INLINE vec choose(mask m, vec a, vec b) { return _mm512_mask_blend_ps(m, b, a); }
INLINE vec load_part(const float *p, int n) { return _mm512_maskz_loadu_ps((1u << n) - 1, p); }
INLINE void store_part(float *p, vec v, int n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }
INLINE vec load_bytes(const uint8_t *p) {
    return to_float((ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)));
}
#define X86(name) _mm512_##name##_ps
#else
typedef ivec mask;
INLINE mask less(vec a, vec b) { return a < b; }
INLINE mask less_equal(vec a, vec b) { return a <= b; }
INLINE mask equal(vec a, vec b) { return a == b; }
INLINE mask is_nan(vec a) { return a != a; }
#if defined(__AVX2__)
INLINE vec choose(mask m, vec a, vec b) { return _mm256_blendv_ps(b, a, (vec)m); }
INLINE vec load_part(const float *p, int n) {
    return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < n));
}
INLINE void store_part(float *p, vec v, int n) {
    _mm256_maskstore_ps(p, (__m256i)(lane_numbers() < n), v);
}
INLINE vec load_bytes(const uint8_t *p) {
    return to_float((ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)));
}
#define X86(name) _mm256_##name##_ps
#else
INLINE vec choose(mask m, vec a, vec b) { return (vec)((m & (ivec)a) | (~m & (ivec)b)); }
INLINE vec load_part(const float *p, int n) {
    return (vec){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
}
INLINE void store_part(float *p, vec v, int n) {
    for (int i = 0; i < LANES - 1; i++)
        if (i < n) p[i] = v[i];
}
INLINE vec load_bytes(const uint8_t *p) { return to_float((ivec){p[0], p[1], p[2], p[3]}); }
#define X86(name) _mm_##name##_ps
#endif
#endif

#if defined(__x86_64__)
INLINE vec at_least(vec x, vec low) { return X86(max)(low, x); }
INLINE vec at_most(vec x, vec high) { return X86(min)(high, x); }
INLINE vec square_root(vec x) { return X86(sqrt)(x); }
INLINE void stream(float *p, vec v) { X86(stream)(p, v); }
INLINE void finish_streams(void) { _mm_sfence(); }
#define FLUSH_TO_ZERO 0x8040 /* MXCSR: flush results, and read subnormal inputs as zero */
INLINE uint64_t float_mode(void) { return _mm_getcsr(); }
INLINE void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
INLINE vec at_least(vec x, vec low) { return choose(x < low, low, x); }
INLINE vec at_most(vec x, vec high) { return choose(x > high, high, x); }
INLINE vec square_root(vec x) { return vsqrtq_f32(x); }
INLINE void stream(float *p, vec v) { store(p, v); } /* Arm cores notice whole lines themselves */
INLINE void finish_streams(void) {}
#define FLUSH_TO_ZERO (1 << 24) /* FPCR.FZ */
INLINE uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "fastnn runs on x86-64 and 64-bit Arm"
#endif

#if defined(__AVX512F__)
INLINE uint64_t lane_bits(mask m) { return m; }
#elif defined(__x86_64__)
INLINE uint64_t lane_bits(mask m) { return X86(movemask)((vec)m); }
#else
INLINE uint64_t lane_bits(mask m) { return vaddvq_s32((int32x4_t)(m & (ivec){1, 2, 4, 8})); }
#endif
INLINE size_t lowest_bit(uint64_t bits) { return (unsigned)__builtin_ctzll(bits); }

#if defined(_OPENMP)
#include <omp.h>
#define HAS_OPENMP 1
#define stop_workers() omp_pause_resource_all(omp_pause_hard)
INLINE void wait_for_team(void) {
#pragma omp barrier
}
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#define stop_workers()
#define wait_for_team()
#endif
#define take_ticket(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
