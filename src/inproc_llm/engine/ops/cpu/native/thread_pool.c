#define _GNU_SOURCE
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define LINE 64
/* Gaps inside a step are far shorter than this, and waking a sleeper takes about 50 us. */
#define SPIN_NANOSECONDS 150000

typedef struct {
    void *data;
    size_t size;
} Scratch;

typedef struct {
    int64_t first, count;
} Tasks;

/* A thread claims tasks from the front of its own range, and then from the backs of the others'.
 * So each streams through memory in order, and one that loses its core holds up only its claim. */
struct Worker {
    _Alignas(LINE) _Atomic uint64_t range; /* next << 32 | end */
    _Alignas(LINE) ThreadPool *pool;
    Scratch scratch;
    pthread_t thread;
};

/* A counter that threads wait on, spinning first and then asleep. */
typedef struct {
    _Alignas(LINE) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Signal;

struct ThreadPool {
    Signal round;    /* Rises when there are new tasks. */
    Signal finished; /* The last round whose tasks are all done. */
    _Alignas(LINE) _Atomic int64_t unfinished;
    _Alignas(LINE) Task *task;
    const void *job;
    _Alignas(LINE) _Atomic int fault;
    _Atomic int closing;
    int size;
    pid_t pid;
    pthread_mutex_t entry;
    Scratch scratch;
    Worker workers[]; /* The first is the caller. */
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_at_least(Signal *signal, int64_t value) {
    int64_t deadline = 0;
    do {
        for (int spin = 0; spin < 128; spin++) {
            if (atomic_load(&signal->value) >= value) return;
            relax();
        }
        sched_yield(); /* Beside a busy thread, the one that is awaited may need this core. */
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
    } while (nanoseconds() < deadline);
    pthread_mutex_lock(&signal->mutex);
    atomic_fetch_add(&signal->sleepers, 1);
    while (atomic_load(&signal->value) < value) pthread_cond_wait(&signal->changed, &signal->mutex);
    atomic_fetch_sub(&signal->sleepers, 1);
    pthread_mutex_unlock(&signal->mutex);
}

static int64_t raise_signal(Signal *signal) {
    int64_t value = atomic_fetch_add(&signal->value, 1) + 1;
    if (atomic_load(&signal->sleepers)) {
        pthread_mutex_lock(&signal->mutex);
        pthread_mutex_unlock(&signal->mutex);
        pthread_cond_broadcast(&signal->changed);
    }
    return value;
}

/* Takes a quarter of what is left: neighbouring tasks stream well, and the last ones even out. */
static Tasks claim(Worker *owner, int from_front) {
    uint64_t range = atomic_load(&owner->range);
    for (uint64_t next, end; (next = range >> 32) < (end = (uint32_t)range);) {
        uint64_t count = (end - next + 3) / 4;
        uint64_t rest = from_front ? range + (count << 32) : range - count;
        if (atomic_compare_exchange_weak(&owner->range, &range, rest))
            return (Tasks){from_front ? next : end - count, count};
    }
    return (Tasks){0, 0};
}

static void work(Worker *self) {
    ThreadPool *pool = self->pool;
    int own = (int)(self - pool->workers);
    int64_t done = 0;
    for (int step = 0; step < pool->size; step++) {
        Worker *owner = &pool->workers[(own + step) % pool->size];
        /* The job is read after the claim: a round cannot end while one of its tasks is held. */
        for (Tasks tasks; (tasks = claim(owner, step == 0)).count; done += tasks.count)
            for (int64_t n = 0; n < tasks.count; n++) pool->task(pool->job, tasks.first + n, self);
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) raise_signal(&pool->finished);
}

static void *serve(void *argument) {
    Worker *self = argument;
    ThreadPool *pool = self->pool;
    for (int64_t seen = 0;;) {
        await_at_least(&pool->round, seen + 1);
        seen = atomic_load(&pool->round.value);
        if (atomic_load(&pool->closing)) return NULL;
        work(self);
    }
}

void pool_run(ThreadPool *pool, Task *task, const void *job, int64_t count) {
    if (count <= 1 || pool->size == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index, pool->workers);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store(&pool->unfinished, count);
    for (int64_t n = 0, size = pool->size; n < size; n++) {
        uint64_t next = (count * n + size - 1) / size, end = (count * (n + 1) + size - 1) / size;
        atomic_store_explicit(&pool->workers[n].range, next << 32 | end, memory_order_release);
    }
    int64_t round = raise_signal(&pool->round);
    work(pool->workers);
    await_at_least(&pool->finished, round);
}

ThreadPool *pool_new(int threads) {
    size_t bytes = sizeof(ThreadPool) + threads * sizeof(Worker);
    ThreadPool *pool;
    if (posix_memalign((void **)&pool, LINE, bytes)) return NULL;
    memset(pool, 0, bytes);
    Signal *signals[] = {&pool->round, &pool->finished};
    for (int n = 0; n < 2; n++) {
        pthread_mutex_init(&signals[n]->mutex, NULL);
        pthread_cond_init(&signals[n]->changed, NULL);
    }
    pthread_mutex_init(&pool->entry, NULL);
    pool->pid = getpid();
    for (int n = 0; n < threads; n++) pool->workers[n].pool = pool;
    /* Ctrl-C must reach Python's threads, not ours. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void pool_free(ThreadPool *pool) {
    if (pool->pid != getpid()) return; /* A forked child has none of the threads. */
    atomic_store(&pool->closing, 1);
    raise_signal(&pool->round);
    for (int n = 1; n < pool->size; n++) pthread_join(pool->workers[n].thread, NULL);
    for (int n = 0; n < pool->size; n++) free(pool->workers[n].scratch.data);
    free(pool->scratch.data);
    free(pool);
}

void pool_enter(ThreadPool *pool) { pthread_mutex_lock(&pool->entry); }

Fault pool_leave(ThreadPool *pool) {
    Fault fault = atomic_exchange(&pool->fault, FAULT_NONE);
    pthread_mutex_unlock(&pool->entry);
    return fault;
}

Fault pool_fault(const ThreadPool *pool) { return atomic_load(&pool->fault); }
int pool_size(const ThreadPool *pool) { return pool->size; }
Worker *pool_caller(ThreadPool *pool) { return pool->workers; }
void worker_fail(Worker *worker, Fault fault) { atomic_store(&worker->pool->fault, fault); }

static void *at_least(Scratch *scratch, size_t bytes, Worker *worker) {
    if (bytes > scratch->size || !scratch->data) {
        free(scratch->data);
        scratch->size = bytes + bytes / 2 + LINE;
        if (posix_memalign(&scratch->data, LINE, scratch->size)) {
            *scratch = (Scratch){0};
            worker_fail(worker, FAULT_MEMORY);
        }
    }
    return scratch->data;
}

void *pool_scratch(ThreadPool *pool, size_t bytes) {
    return at_least(&pool->scratch, bytes, pool->workers);
}

void *worker_scratch(Worker *worker, size_t bytes) {
    return at_least(&worker->scratch, bytes, worker);
}
