/* sequences MODEL LOGITS SAVED [LOADED]: does to four sequences what a server does, and writes every logit. It saves one
   sequence's state, and gives another the state in LOADED, or else that one.

   SNAPSHOTS  how many tokens can be rolled back (0)      UNIFIED  keeps one KV cache for all the sequences */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

enum { SEQUENCES = 4 };

static struct llama_context *context;
static int vocabulary, positions[SEQUENCES];
static FILE *out;

static void require(bool holds, const char *what) {
    if (!holds) fprintf(stderr, "%s failed\n", what), exit(3);
}

static void decode(const int counts[SEQUENCES]) {
    static int serial;
    struct llama_batch batch = llama_batch_init(256, 0, 1);
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        for (int n = 0; n < counts[sequence]; n++) {
            const int i = batch.n_tokens++;
            batch.token[i] = (3 + 37 * serial++) % vocabulary;
            batch.pos[i] = positions[sequence]++;
            batch.n_seq_id[i] = batch.logits[i] = 1;
            batch.seq_id[i][0] = sequence;
        }
    require(llama_decode(context, batch) == 0, "decoding");
    for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, out);
    llama_batch_free(batch);
}
#define DECODE(...) decode((int[SEQUENCES]){__VA_ARGS__})

static void cut(int sequence, int length) {
    require(llama_memory_seq_rm(llama_get_memory(context), sequence, length, -1), "removing");
    positions[sequence] = length;
}

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 256 * SEQUENCES, params.n_seq_max = SEQUENCES, params.n_threads = params.n_threads_batch = 3;
    params.n_rs_seq = getenv("SNAPSHOTS") ? atoi(getenv("SNAPSHOTS")) : 0;
    params.kv_unified = getenv("UNIFIED");
    require(model && (context = llama_init_from_model(model, params)) && (out = fopen(argv[2], "wb")), "starting");
    vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    DECODE(5, 17, 43, 9), DECODE(1, 1, 1, 1), DECODE(1, 0, 1, 0), DECODE(0, 1, 0, 1);
    for (int round = 0; round < 3; round++) {
        DECODE(4, 4, 4, 4);
        for (int sequence = 0; sequence < SEQUENCES && params.n_rs_seq; sequence++)
            cut(sequence, positions[sequence] - (sequence + round) % 4);
    }
    DECODE(1, 1, 1, 1);
    cut(3, 0), llama_memory_seq_cp(llama_get_memory(context), 0, 3, -1, -1), positions[3] = positions[0];
    DECODE(0, 0, 0, 2), DECODE(1, 0, 0, 1);
    cut(1, 0), DECODE(1, 12, 1, 0);

    llama_token token = 0;
    require(llama_state_seq_save_file(context, argv[3], 2, &token, 1), "saving");
    cut(1, 0), positions[1] = positions[2];
    require(llama_state_seq_load_file(context, argv[argc - 1], 1, &token, 1, &(size_t){0}), "loading");
    DECODE(1, 1, 1, 1), DECODE(0, 9, 0, 0);
    return fclose(out) != 0;
}
