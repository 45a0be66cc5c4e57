/* Solves attention problems for attention.py, one after another. It follows the generated C, whose symbol is CODE.
   A request is the threads, a problem, and the bytes of each of its arrays. Each is placed just before an unmapped
   page, and inputs are read-only. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 65536, MOST_THREADS = 64, ARRAYS = 8 + MOST_THREADS };

static struct layoutc_attention_problem given;
static struct { char *start; size_t size; } maps[ARRAYS];
static int map_count;

static void receive(void *to, size_t size) {
    if (size && !fread(to, size, 1, stdin)) exit(0);
}

static void *guarded(size_t size) {
    const size_t room = (size + PAGE - 1) / PAGE * PAGE;
    char *start = mmap(NULL, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + PAGE, room, PROT_READ | PROT_WRITE)) abort();
    maps[map_count].start = start;
    maps[map_count++].size = room + 2 * PAGE;
    return memset(start + PAGE + room - size, 0xff, size); /* NaN, wherever it is read unwritten */
}

static const void *array(void) {
    int64_t size;
    receive(&size, sizeof size);
    if (!size) return NULL;
    void *data = guarded((size_t)size);
    receive(data, (size_t)size);
    if (mprotect(maps[map_count - 1].start + PAGE, maps[map_count - 1].size - 2 * PAGE, PROT_READ)) abort();
    return data;
}

static void wait_for_all(const struct layoutc_team *team) { pthread_barrier_wait(team->barrier_state); }

static void *work(void *team) {
    CODE.attend(&given, team);
    return NULL;
}

int main(void) {
    for (;;) {
        int32_t threads, counter = 0;
        receive(&threads, sizeof threads);
        receive(&given, sizeof given);
        struct layoutc_rows *rows[] = {&given.queries, &given.keys, &given.values, &given.mask, &given.cell_rows};
        for (int i = 0; i < 5; i++) rows[i]->data = array();
        given.sinks = array();
        char answer[80] = "";
        const char *why = CODE.refusal(&given);
        snprintf(answer, sizeof answer, "%s", why ? why : "");
        fwrite(answer, sizeof answer, 1, stdout);
        if (!why) {
            const size_t size = (size_t)(given.streams * given.tokens * given.heads * given.value_size) * sizeof(float);
            given.out = guarded(size);
            const struct layoutc_scratch wanted = CODE.scratch(&given, threads);
            char *shared = guarded((size_t)(wanted.shared + 63) / 64 * 64);
            pthread_barrier_t barrier;
            pthread_barrier_init(&barrier, NULL, (unsigned)threads);
            struct layoutc_team teams[MOST_THREADS];
            pthread_t each[MOST_THREADS];
            for (int i = 0; i < threads; i++) {
                char *own = guarded((size_t)(wanted.own + 63) / 64 * 64);
                teams[i] = (struct layoutc_team){i, threads, shared, own, &counter, wait_for_all, &barrier};
                if (pthread_create(&each[i], NULL, work, &teams[i])) abort();
            }
            for (int i = 0; i < threads; i++) pthread_join(each[i], NULL);
            pthread_barrier_destroy(&barrier);
            fwrite(given.out, size, 1, stdout);
        }
        fflush(stdout);
        while (map_count) map_count--, munmap(maps[map_count].start, maps[map_count].size);
    }
}
