/* Show libFuzzer the coverage of code that gcc compiled. Every module of the kernel includes this first.
 *
 * libFuzzer reads arrays of counters, which only clang emits. gcc calls a function in each basic block,
 * so that function counts into such an array, at a hash of its caller's place.
 */
#pragma once

#define PLAIN __attribute__((no_sanitize_coverage, no_sanitize_address, visibility("hidden")))

enum { COVERAGE_BITS = 14, COVERAGE_COUNTERS = 1 << COVERAGE_BITS };
static unsigned char coverage_counters[COVERAGE_COUNTERS];
static struct { void *place; unsigned long flags; } coverage_places[COVERAGE_COUNTERS];

void __sanitizer_cov_8bit_counters_init(void *start, void *end);
void __sanitizer_cov_pcs_init(void *start, void *end);

PLAIN __attribute__((noinline)) void __sanitizer_cov_trace_pc(void) {
    unsigned long place = (unsigned char *)__builtin_return_address(0) - coverage_counters;
    coverage_counters[place * 0x9E3779B97F4A7C15 >> (64 - COVERAGE_BITS)]++;
}

/* gcc also traces comparisons of floats, for which libFuzzer has no function. */
PLAIN void __sanitizer_cov_trace_cmpf(float one, float other) {}
PLAIN void __sanitizer_cov_trace_cmpd(double one, double other) {}

PLAIN __attribute__((constructor)) void register_coverage(void) {
    for (int each = 0; each < COVERAGE_COUNTERS; each++) coverage_places[each].place = coverage_counters + each;
    __sanitizer_cov_8bit_counters_init(coverage_counters, coverage_counters + COVERAGE_COUNTERS);
    __sanitizer_cov_pcs_init(coverage_places, coverage_places + COVERAGE_COUNTERS);
}
