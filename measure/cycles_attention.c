/* Calls generated attention, named by -DCODE, for the cycle model. */
#include "attention/attention.h"
#include "cycles_attention.h"

extern const struct layoutc_attention CODE;

int main(int argc, char **argv) {
    if (argc != 6) return 2;
    const struct shape s = shape_from(argv);
    const int64_t key_bytes = s.key_size * CODE.key.piece_bytes / 32;
    const int64_t value_bytes = s.value_size * CODE.value.piece_bytes / 32;
    const struct layoutc_attention_problem problem = {
        1, s.tokens, s.sharing, s.cells, 1, 1, 1, 1, s.key_size, s.value_size,
        .queries = {queries_of(s), 4 * s.sharing * s.key_size, 4 * s.key_size},
        .keys = {small_numbers(s.cells * key_bytes), key_bytes},
        .values = {small_numbers(s.cells * value_bytes), value_bytes},
        .mask = {causal_mask(s), 2 * s.cells},
        .scale = 1,
        .out = zeros(4 * s.tokens * s.sharing * s.value_size),
    };
    if (CODE.refusal(&problem)) return 1;
    const struct layoutc_scratch wanted = CODE.scratch(&problem, 1);
    const struct layoutc_team team = {0, 1, zeros(wanted.shared), zeros(wanted.own), &(int32_t){0}};
    trace_mark();
    CODE.attend(&problem, &team);
    trace_mark();
    return 0;
}
