/* A back end with memory of its own, which asks for every large batch as a GPU does. It prints each node that it is
   given, and has ggml's CPU code, in the library CPU_LIBRARY, compute it past the bridge. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

static struct ggml_backend_device device;
static struct ggml_backend_reg registry;

static const char *name(void) { return "MockGPU"; }
static size_t alignment(void) { return 64; }
static size_t one(void) { return 1; }
static void *the_device(void) { return &device; }
static enum ggml_backend_dev_type type(void) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static bool yes(void) { return true; }

static void release(ggml_backend_buffer_t buffer) { free(buffer->context); }
static void *base(ggml_backend_buffer_t buffer) { return buffer->context; }
static void clear(ggml_backend_buffer_t buffer, uint8_t value) { memset(buffer->context, value, buffer->size); }

static void put(ggml_backend_buffer_t buffer, struct ggml_tensor *to, const void *bytes, size_t offset, size_t size) {
    memcpy((char *)to->data + offset, bytes, size);
}

static void get(ggml_backend_buffer_t buffer, const struct ggml_tensor *from, void *out, size_t offset, size_t size) {
    memcpy(out, (char *)from->data + offset, size);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t kind, size_t size) {
    const struct ggml_backend_buffer_i methods = {
        .free_buffer = release, .get_base = base, .set_tensor = put, .get_tensor = get, .clear = clear};
    return ggml_backend_buffer_init(kind, methods, aligned_alloc(64, size / 64 * 64 + 64), size);
}

static struct ggml_backend_buffer_type memory_type = {
    {.get_name = (void *)name, .alloc_buffer = allocate, .get_alignment = (void *)alignment}, &device};

/* Pinned memory, in which a real GPU's host keeps the weights that it reads from the file. */
static const char *host_name(void) { return "MockGPU_Host"; }

static ggml_backend_buffer_t allocate_pinned(ggml_backend_buffer_type_t kind, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    buffer->buft = kind;
    return buffer;
}

static struct ggml_backend_buffer_type pinned_type = {
    {.get_name = (void *)host_name, .alloc_buffer = allocate_pinned, .get_alignment = (void *)alignment,
     .is_host = (void *)yes}, &device};

static ggml_backend_buffer_type_t pinned_memory(void) { return getenv("MOCK_PINNED") ? &pinned_type : NULL; }

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int n = 0; n < ggml_graph_n_nodes(graph); n++)
        printf("MockGPU %s %s\n", ggml_op_name(ggml_graph_node(graph, n)->op), ggml_graph_node(graph, n)->name);
    void *cpu = dlopen(CPU_LIBRARY, RTLD_LAZY);
    struct ggml_cplan plan = ((__typeof__(ggml_graph_plan) *)dlsym(cpu, "ggml_graph_plan"))(graph, 1, NULL);
    plan.work_data = malloc(plan.work_size);
    const enum ggml_status status = ((__typeof__(ggml_graph_compute) *)dlsym(cpu, "ggml_graph_compute"))(graph, &plan);
    free(plan.work_data);
    return status;
}

static ggml_backend_t start(void) {
    static ggml_guid guid = {7};
    struct ggml_backend *backend = malloc(sizeof *backend);
    *backend = (struct ggml_backend){
        &guid, {.get_name = (void *)name, .free = (void *)free, .graph_compute = compute}, &device};
    return backend;
}

static void memory(ggml_backend_dev_t asked, size_t *unused, size_t *total) { *unused = *total = 1u << 30; }

static void properties(ggml_backend_dev_t asked, struct ggml_backend_dev_props *out) {
    *out = (struct ggml_backend_dev_props){.name = name(), .description = name(), .type = type()};
    out->caps.mmap_support = true;
    memory(asked, &out->memory_free, &out->memory_total);
}

static ggml_backend_buffer_type_t own_memory(void) { return &memory_type; }
static bool reads(ggml_backend_dev_t asked, ggml_backend_buffer_type_t kind) { return kind == &memory_type; }

static bool wants(ggml_backend_dev_t asked, const struct ggml_tensor *node) {
    return node->op != GGML_OP_GET_ROWS && node->ne[node->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= 32;
}

ggml_backend_reg_t ggml_backend_init(void) {
    device = (struct ggml_backend_device){
        {.get_name = (void *)name, .get_description = (void *)name, .get_memory = memory, .get_type = (void *)type,
         .get_props = properties, .init_backend = (void *)start, .get_buffer_type = (void *)own_memory,
         .get_host_buffer_type = (void *)pinned_memory,
         .supports_op = (void *)yes, .supports_buft = reads, .offload_op = wants}, &registry};
    registry = (struct ggml_backend_reg){GGML_BACKEND_API_VERSION,
        {.get_name = (void *)name, .get_device_count = (void *)one, .get_device = (void *)the_device}};
    return &registry;
}
