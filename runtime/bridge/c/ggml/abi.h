/* The part of ggml's public interface that the bridge uses. Users' machines seldom have ggml's headers, so it is
   declared here, and probe.c checks it against the loaded library. Op numbers differ between versions: none is here. */
#ifndef LAYOUTC_GGML_ABI_H
#define LAYOUTC_GGML_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#if UINTPTR_MAX == UINT32_MAX
#error "rewritten models need a 64-bit system: leave the layoutc bridge out of 32-bit builds"
#endif

enum { OP_NONE = 0, ALL_THREADS = -1, MAX_PARAMS = 16, MAX_SOURCES = 10 };
enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_I32 = 26, TYPE_BF16 = 30 };
enum { FLAG_OUTPUT = 2 };
enum { STATUS_SUCCESS = 0, STATUS_FAILED = -1, STATUS_NO_MEMORY = -2 };
enum { DEVICE_CPU = 0, DEVICE_CPU_HELPER = 3 /* such as BLAS */ };

typedef struct ggml_context context;
typedef struct ggml_cgraph cgraph;
typedef struct ggml_backend backend;
typedef struct ggml_backend_buffer buffer;
typedef struct ggml_backend_device device;
typedef struct ggml_backend_sched scheduler;
typedef struct gguf_context gguf;

typedef struct ggml_tensor {
    int type;
    buffer *buffer;
    int64_t ne[4]; /* sizes, row length first */
    size_t nb[4];  /* strides in bytes */
    int op;
    int32_t op_params[MAX_PARAMS];
    int32_t flags;
    struct ggml_tensor *src[MAX_SOURCES];
    struct ggml_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
} tensor;

struct ggml_init_params {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
};

struct gguf_init_params {
    bool no_alloc;
    context **ctx;
};

/* Only its start: later fields differ between versions. The CPU back end's graph plan starts with one. */
struct ggml_cplan {
    size_t work_size;
    void *work_data;
    int n_threads;
};

/* The start of what the CPU back end knows of a type. */
struct ggml_type_traits_cpu {
    void (*from_float)(void), (*vec_dot)(void);
    int vec_dot_type;
};

/* The start of a custom node's op_params. */
typedef void (*node_function)(tensor *node, int thread, int threads, void *userdata);
struct custom_params {
    node_function function;
    int threads;
    void *userdata;
};

/* X(result, name, parameters) for the functions that the bridge only calls. It needs them all. */
#define CALLED_FUNCTIONS(X)                                                                                           \
    X(context *, ggml_init, (struct ggml_init_params))                                                                \
    X(size_t, ggml_tensor_overhead, (void))                                                                           \
    X(const char *, ggml_type_name, (int))                                                                            \
    X(int64_t, ggml_blck_size, (int))                                                                                 \
    X(size_t, ggml_type_size, (int))                                                                                  \
    X(size_t, ggml_nbytes, (const tensor *))                                                                          \
    X(const char *, ggml_op_name, (int))                                                                              \
    X(const char *, ggml_op_desc, (const tensor *))                                                                   \
    X(tensor *, ggml_new_tensor_2d, (context *, int, int64_t, int64_t))                                               \
    X(tensor *, ggml_get_tensor, (context *, const char *))                                                           \
    X(tensor *, ggml_get_first_tensor, (const context *))                                                             \
    X(tensor *, ggml_get_next_tensor, (const context *, tensor *))                                                    \
    X(tensor *, ggml_mul_mat, (context *, tensor *, tensor *))                                                        \
    X(tensor *, ggml_set_name, (tensor *, const char *))                                                              \
    X(tensor *, ggml_permute, (context *, tensor *, int, int, int, int))                                              \
    X(tensor *, ggml_custom_4d,                                                                                       \
      (context *, int, int64_t, int64_t, int64_t, int64_t, tensor **, int, node_function, int, void *))               \
    X(cgraph *, ggml_new_graph_custom, (context *, size_t, bool))                                                      \
    X(void, ggml_build_forward_expand, (cgraph *, tensor *))                                                           \
    X(int, ggml_graph_n_nodes, (cgraph *))                                                                             \
    X(tensor **, ggml_graph_nodes, (cgraph *))                                                                         \
    X(int, ggml_backend_sched_get_n_backends, (scheduler *))                                                          \
    X(backend *, ggml_backend_sched_get_backend, (scheduler *, int))                                                  \
    X(void, ggml_backend_graph_plan_free, (backend *, void *))                                                        \
    X(const char *, ggml_backend_name, (backend *))                                                                   \
    X(device *, ggml_backend_get_device, (backend *))                                                                 \
    X(int, ggml_backend_dev_type, (device *))                                                                         \
    X(bool, ggml_backend_dev_offload_op, (device *, const tensor *))                                                  \
    X(bool, ggml_backend_buffer_is_host, (buffer *))                                                                  \
    X(const char *, ggml_backend_buffer_name, (buffer *))                                                             \
    X(int64_t, gguf_find_key, (const gguf *, const char *))                                                           \
    X(int64_t, gguf_get_n_tensors, (const gguf *))                                                                    \
    X(size_t, gguf_get_alignment, (const gguf *))                                                                     \
    X(size_t, gguf_get_data_offset, (const gguf *))                                                                   \
    X(size_t, gguf_get_tensor_offset, (const gguf *, int64_t))                                                        \
    X(size_t, gguf_get_tensor_size, (const gguf *, int64_t))                                                          \
    X(void, gguf_free, (gguf *))

/* Those that it calls if they are there. */
#define OPTIONAL_FUNCTIONS(X)                                                                                         \
    X(bool, ggml_can_fuse_subgraph_ext, (const cgraph *, const int *, int, const int *, const int *, int))             \
    X(tensor *, ggml_flash_attn_ext, (context *, tensor *, tensor *, tensor *, tensor *, float, float, float))        \
    X(tensor *, ggml_flash_attn_ext_rows,                                                                             \
      (context *, tensor *, tensor *, tensor *, tensor *, tensor *, float, float, float))                             \
    X(void, ggml_flash_attn_ext_add_sinks, (tensor *, tensor *))                                                      \
    X(void, ggml_flash_attn_ext_set_n_kv_max, (tensor *, int32_t))                                                    \
    X(int, ggml_flash_attn_ext_get_prec, (const tensor *))

/* Those that it stands in front of; `layoutc bridge --source` reads these two lists. No ggml has them all.
   Ollama's has a third parameter in ggml_backend_graph_compute_async, and passing it on does the others no harm. */
#define WRAPPED_FUNCTIONS(X)                                                                                          \
    X(gguf *, gguf_init_from_file, (const char *, struct gguf_init_params))                                           \
    X(gguf *, gguf_init_from_file_ptr, (FILE *, struct gguf_init_params))                                             \
    X(void, gguf_add_tensor, (gguf *, const tensor *))                                                                \
    X(bool, gguf_write_to_file, (const gguf *, const char *, bool))                                                   \
    X(bool, gguf_write_to_file_ptr, (const gguf *, FILE *, bool))                                                     \
    X(void, gguf_get_meta_data, (const gguf *, void *))                                                               \
    X(bool, ggml_validate_row_data, (int, const void *, size_t))                                                      \
    X(tensor *, ggml_dup_tensor, (context *, const tensor *))                                                         \
    X(void, ggml_free, (context *))                                                                                   \
    X(void *, ggml_backend_reg_get_proc_address, (void *, const char *))                                              \
    X(void *, ggml_backend_dev_buffer_type, (device *))                                                               \
    X(bool, ggml_backend_dev_supports_op, (device *, const tensor *))                                                 \
    X(int, ggml_backend_graph_compute, (backend *, cgraph *))                                                          \
    X(int, ggml_backend_graph_compute_async, (backend *, cgraph *, int))                                               \
    X(void *, ggml_backend_graph_plan_create, (backend *, cgraph *))                                                   \
    X(bool, ggml_backend_compare_graph_backend,                                                                       \
      (backend *, backend *, cgraph *, void *, void *, const tensor *const *, size_t))                                 \
    X(scheduler *, ggml_backend_sched_new, (backend **, void **, int, size_t, bool, bool))                            \
    X(bool, ggml_backend_sched_reserve, (scheduler *, cgraph *))                                                       \
    X(void, ggml_backend_sched_set_eval_callback, (scheduler *, void *, void *))                                      \
    X(bool, ggml_backend_sched_alloc_graph, (scheduler *, cgraph *))                                                   \
    X(int, ggml_backend_sched_graph_compute, (scheduler *, cgraph *))                                                  \
    X(int, ggml_backend_sched_graph_compute_async, (scheduler *, cgraph *))                                            \
    X(void, ggml_backend_tensor_set, (tensor *, const void *, size_t, size_t))                                        \
    X(void, ggml_backend_tensor_memset, (tensor *, uint8_t, size_t, size_t))                                          \
    X(void, ggml_backend_tensor_set_async, (backend *, tensor *, const void *, size_t, size_t))                       \
    X(void, ggml_backend_tensor_set_2d, (tensor *, const void *, size_t, size_t, size_t, size_t, size_t))             \
    X(void, ggml_backend_tensor_set_2d_async,                                                                         \
      (backend *, tensor *, const void *, size_t, size_t, size_t, size_t, size_t))                                    \
    X(void, ggml_backend_tensor_get, (const tensor *, void *, size_t, size_t))                                        \
    X(void, ggml_backend_tensor_get_async, (backend *, const tensor *, void *, size_t, size_t))                       \
    X(void, ggml_backend_tensor_get_2d, (const tensor *, void *, size_t, size_t, size_t, size_t, size_t))             \
    X(void, ggml_backend_tensor_get_2d_async,                                                                         \
      (backend *, const tensor *, void *, size_t, size_t, size_t, size_t, size_t))                                    \
    X(void, ggml_backend_tensor_get_n,                                                                                \
      (const tensor *const *, void *, const size_t *, const size_t *, const size_t *, size_t))                        \
    X(void, ggml_backend_tensor_copy, (const tensor *, tensor *))                                                     \
    X(void, ggml_backend_tensor_copy_async, (backend *, backend *, const tensor *, tensor *))                         \
    X(void, ggml_backend_tensor_copy_n, (const tensor *const *, tensor *const *, size_t))

#define WRAPPED_CPU_FUNCTIONS(X)                                                                                      \
    X(int, ggml_graph_compute, (cgraph *, struct ggml_cplan *))                                                        \
    X(int, ggml_graph_compute_with_ctx, (context *, cgraph *, int))

#endif
