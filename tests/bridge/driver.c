/* driver MODEL OUT: writes the logits of 40 fixed tokens, fed as a prompt, a step of 4, and single steps.
   DRIVER_FILE loads from a FILE; DRIVER_SAVE saves the model instead; DRIVER_LORA applies that adapter. */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

static struct llama_model *load(const char *path) {
    struct llama_model_params params = llama_model_default_params();
    if (getenv("DRIVER_FILE")) return llama_model_load_from_file_ptr(fopen(path, "rb"), params);
    return llama_model_load_from_file(path, params);
}

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model *model = argc == 3 ? load(argv[1]) : NULL;
    if (!model) return 2;
    if (getenv("DRIVER_SAVE")) {
        llama_model_save_to_file(model, argv[2]);
        return 0;
    }

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 64;
    params.n_threads = params.n_threads_batch = 2;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) return 3;
    if (getenv("DRIVER_LORA")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, getenv("DRIVER_LORA"));
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, (float[]){1})) return 4;
    }

    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), position = 0;
    const int steps[] = {27, 4, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    struct llama_batch batch = llama_batch_init(64, 0, 1);
    FILE *out = fopen(argv[2], "wb");
    for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
        batch.n_tokens = steps[step];
        for (int i = 0; i < batch.n_tokens; i++, position++) {
            batch.token[i] = (3 + position * 37) % vocabulary;
            batch.pos[i] = position;
            batch.n_seq_id[i] = batch.logits[i] = 1;
            batch.seq_id[i][0] = 0;
        }
        if (llama_decode(context, batch)) return 5;
        for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), 4, vocabulary, out);
    }
    return fclose(out) != 0;
}
