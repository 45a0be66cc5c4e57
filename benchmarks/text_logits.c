/* text_logits MODEL TEXT TOKENS THREADS WIDTH: reads that many tokens of a text, WIDTH at a time, and writes the size
   of the vocabulary and then each token's logits to stdout. It starts afresh whenever a short context is full. Last it
   says its speed on stderr, not counting the first step. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { CONTEXT = 512, MOST_BYTES = 1 << 16 };

int main(int argc, char **argv) {
    static char text[MOST_BYTES];
    static llama_token tokens[MOST_BYTES];
    FILE *file = argc == 6 ? fopen(argv[2], "rb") : NULL;
    struct llama_model *model = file ? llama_model_load_from_file(argv[1], llama_model_default_params()) : NULL;
    if (!model) return 2;
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    const int32_t size = llama_vocab_n_tokens(vocabulary), wanted = atoi(argv[3]), width = atoi(argv[5]);
    const int32_t length = (int32_t)fread(text, 1, sizeof text, file);
    if (llama_vocab_type(vocabulary) == LLAMA_VOCAB_TYPE_NONE)
        for (int i = 0; i < wanted; i++) tokens[i] = 37 * i % size;
    else if (llama_tokenize(vocabulary, text, length, tokens, MOST_BYTES, false, false) < wanted) return 3;

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = CONTEXT;
    params.n_threads = params.n_threads_batch = atoi(argv[4]);
    struct llama_context *context = llama_init_from_model(model, params);
    fwrite(&size, sizeof size, 1, stdout);
    int8_t outputs[CONTEXT];
    memset(outputs, true, sizeof outputs);
    int64_t microseconds = 0;
    for (int i = 0; i < wanted; i += width) {
        if (i % CONTEXT == 0) llama_memory_clear(llama_get_memory(context), true);
        const int64_t start = llama_time_us();
        if (llama_decode(context, (struct llama_batch){.n_tokens = width, .token = &tokens[i], .logits = outputs}))
            return 4;
        const float *logits = llama_get_logits(context);
        if (i) microseconds += llama_time_us() - start;
        fwrite(logits, sizeof(float), (size_t)(size * width), stdout);
    }
    fprintf(stderr, "%f tokens a second\n", 1e6 * (wanted - width) / (double)microseconds);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
