/* driver MODEL OUT: writes the logits of fixed tokens, fed as a prompt, a step of 4, and 9 single steps.

   DRIVER_PROMPT     the prompt's length (27)        DRIVER_FILE       loads from a FILE
   DRIVER_SEQUENCES  how many run side by side (1)   DRIVER_NO_REPACK  turns llama.cpp's repacking off
   DRIVER_FLASH      1 or 0, for flash attention     DRIVER_SAVE       saves the model instead
   DRIVER_CACHE      the KV cache's type id          DRIVER_LORA       applies that adapter
   DRIVER_READ       maps no file                    DRIVER_SAVE_AFTER saves the model there at the end
   DRIVER_BACKEND    loads that plug-in              DRIVER_RPC        uses that server
   DRIVER_LAYERS     how many are offloaded (all)    DRIVER_ON_CPU     keeps the tensors that match on the CPU
   DRIVER_PEAK       prints /proc/self/status        DRIVER_MAPS       prints /proc/self/maps
   DRIVER_LOCK       locks the mapped file in memory DRIVER_SUM        prints a hash of each product's weights
   DRIVER_TRACE      prints each node's op, and the weights that it reads
   DRIVER_REJECT     ends the step of 4 in that token, and then removes it, as one does a rejected draft
   DRIVER_CONTEXT    only makes a context of that length for each sequence, as llama.cpp's programs do */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static void add_devices(void) {
    if (getenv("DRIVER_BACKEND")) ggml_backend_load(getenv("DRIVER_BACKEND"));
    if (!getenv("DRIVER_RPC")) return;
    ggml_backend_reg_t (*connect)(const char *) =
        ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
    ggml_backend_register(connect(getenv("DRIVER_RPC")));
}

static void print_file(const char *path) {
    FILE *file = fopen(path, "r");
    for (int byte; (byte = getc(file)) != EOF;) putchar(byte);
}

static struct llama_model *load(const char *path) {
    add_devices();
    static struct llama_model_tensor_buft_override on_cpu[2];
    struct llama_model_params params = llama_model_default_params();
    if (getenv("DRIVER_ON_CPU")) {
        on_cpu[0] = (struct llama_model_tensor_buft_override){getenv("DRIVER_ON_CPU"), ggml_backend_cpu_buffer_type()};
        params.tensor_buft_overrides = on_cpu;
    }
    params.n_gpu_layers = setting("DRIVER_LAYERS", params.n_gpu_layers);
#ifdef HAS_LOAD_MODE
    if (getenv("DRIVER_READ")) params.load_mode = LLAMA_LOAD_MODE_NONE;
    if (getenv("DRIVER_LOCK")) params.load_mode = LLAMA_LOAD_MODE_MMAP_MLOCK;
#endif
    params.use_extra_bufts = !getenv("DRIVER_NO_REPACK");
    if (getenv("DRIVER_FILE")) return llama_model_load_from_file_ptr(fopen(path, "rb"), params);
    return llama_model_load_from_file(path, params);
}

static bool trace(struct ggml_tensor *node, bool ask, void *unused) {
    printf("%s", ggml_op_name(node->op));
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && node->src[i]->op == GGML_OP_NONE && strstr(node->src[i]->name, ".weight"))
            printf(" %d:%s", i, node->src[i]->name);
    printf("\n");
    return false;
}

static bool sum_weights(struct ggml_tensor *node, bool ask, void *unused) {
    if (ask) return node->op == GGML_OP_MUL_MAT && strstr(node->src[0]->name, ".weight");
    unsigned long sum = 0;
    for (size_t i = 0; i < ggml_nbytes(node->src[0]); i++) sum = 31 * sum + ((uint8_t *)node->src[0]->data)[i];
    printf("%s %lu\n", node->src[0]->name, sum);
    return true;
}

static void add_tokens(struct llama_batch *batch, int sequence, int first, int count, int vocabulary) {
    for (int position = first; position < first + count; position++) {
        int i = batch->n_tokens++;
        batch->token[i] = (3 + position * 37 + sequence * 11) % vocabulary;
        batch->pos[i] = position;
        batch->n_seq_id[i] = batch->logits[i] = 1;
        batch->seq_id[i][0] = sequence;
    }
}

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model *model = argc == 3 ? load(argv[1]) : NULL;
    if (!model) return 2;
    if (getenv("DRIVER_SAVE")) {
        llama_model_save_to_file(model, argv[2]);
        return 0;
    }

    int prompt = setting("DRIVER_PROMPT", 27), sequences = setting("DRIVER_SEQUENCES", 1);
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = (prompt / 64 + 2) * 64 * sequences;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = 2;
    params.flash_attn_type = setting("DRIVER_FLASH", params.flash_attn_type);
    params.type_k = params.type_v = setting("DRIVER_CACHE", params.type_k);
    if (getenv("DRIVER_TRACE")) params.cb_eval = trace;
    if (getenv("DRIVER_SUM")) params.cb_eval = sum_weights;
    if (getenv("DRIVER_CONTEXT")) {
        params.n_ctx = setting("DRIVER_CONTEXT", 0) * sequences;
        params.n_batch = params.n_ubatch = llama_context_default_params().n_ubatch;
        params.swa_full = false;
    }
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) return 3;
    if (getenv("DRIVER_CONTEXT")) return 0;
    if (getenv("DRIVER_LORA")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, getenv("DRIVER_LORA"));
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, (float[]){1})) return 4;
    }

    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(params.n_batch, 0, 1);
    const int steps[] = {prompt, 4, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    FILE *out = fopen(argv[2], "wb");
    for (int step = 0, position = 0; step < sizeof steps / sizeof *steps; position += steps[step++]) {
        batch.n_tokens = 0;
        for (int sequence = 0; sequence < sequences; sequence++)
            add_tokens(&batch, sequence, position, steps[step], vocabulary);
        bool rejects = step == 1 && getenv("DRIVER_REJECT");
        if (rejects) batch.token[batch.n_tokens - 1] = setting("DRIVER_REJECT", 0);
        if (llama_decode(context, batch)) return 5;
        if (rejects) llama_memory_seq_rm(llama_get_memory(context), -1, --position + steps[step], -1);
        for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), 4, vocabulary, out);
    }
    if (getenv("DRIVER_SAVE_AFTER")) llama_model_save_to_file(model, getenv("DRIVER_SAVE_AFTER"));
    if (getenv("DRIVER_PEAK")) print_file("/proc/self/status");
    if (getenv("DRIVER_MAPS")) print_file("/proc/self/maps");
    return fclose(out) != 0;
}
