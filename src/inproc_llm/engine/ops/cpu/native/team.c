#define _GNU_SOURCE
#include "team.h"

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
    _Alignas(LINE) Team *team;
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

struct Team {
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
    Team *team = self->team;
    int own = (int)(self - team->workers);
    int64_t done = 0;
    for (int step = 0; step < team->size; step++) {
        Worker *owner = &team->workers[(own + step) % team->size];
        /* The job is read after the claim: a round cannot end while one of its tasks is held. */
        for (Tasks tasks; (tasks = claim(owner, step == 0)).count; done += tasks.count)
            for (int64_t n = 0; n < tasks.count; n++) team->task(team->job, tasks.first + n, self);
    }
    if (done && atomic_fetch_sub(&team->unfinished, done) == done) raise_signal(&team->finished);
}

static void *serve(void *argument) {
    Worker *self = argument;
    Team *team = self->team;
    for (int64_t seen = 0;;) {
        await_at_least(&team->round, seen + 1);
        seen = atomic_load(&team->round.value);
        if (atomic_load(&team->closing)) return NULL;
        work(self);
    }
}

void team_run(Team *team, Task *task, const void *job, int64_t count) {
    if (count <= 1 || team->size == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index, team->workers);
        return;
    }
    team->task = task;
    team->job = job;
    atomic_store(&team->unfinished, count);
    for (int64_t n = 0, size = team->size; n < size; n++) {
        uint64_t next = (count * n + size - 1) / size, end = (count * (n + 1) + size - 1) / size;
        atomic_store_explicit(&team->workers[n].range, next << 32 | end, memory_order_release);
    }
    int64_t round = raise_signal(&team->round);
    work(team->workers);
    await_at_least(&team->finished, round);
}

Team *team_new(int threads) {
    size_t bytes = sizeof(Team) + threads * sizeof(Worker);
    Team *team;
    if (posix_memalign((void **)&team, LINE, bytes)) return NULL;
    memset(team, 0, bytes);
    Signal *signals[] = {&team->round, &team->finished};
    for (int n = 0; n < 2; n++) {
        pthread_mutex_init(&signals[n]->mutex, NULL);
        pthread_cond_init(&signals[n]->changed, NULL);
    }
    pthread_mutex_init(&team->entry, NULL);
    team->pid = getpid();
    for (int n = 0; n < threads; n++) team->workers[n].team = team;
    /* Ctrl-C must reach Python's threads, not ours. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (team->size = 1; team->size < threads; team->size++) {
        Worker *worker = &team->workers[team->size];
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team;
}

void team_free(Team *team) {
    if (team->pid != getpid()) return; /* A forked child has none of the threads. */
    atomic_store(&team->closing, 1);
    raise_signal(&team->round);
    for (int n = 1; n < team->size; n++) pthread_join(team->workers[n].thread, NULL);
    for (int n = 0; n < team->size; n++) free(team->workers[n].scratch.data);
    free(team->scratch.data);
    free(team);
}

void team_enter(Team *team) { pthread_mutex_lock(&team->entry); }

Fault team_leave(Team *team) {
    Fault fault = atomic_exchange(&team->fault, FAULT_NONE);
    pthread_mutex_unlock(&team->entry);
    return fault;
}

Fault team_fault(const Team *team) { return atomic_load(&team->fault); }
int team_size(const Team *team) { return team->size; }
Worker *team_caller(Team *team) { return team->workers; }
void worker_fail(Worker *worker, Fault fault) { atomic_store(&worker->team->fault, fault); }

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

void *team_scratch(Team *team, size_t bytes) {
    return at_least(&team->scratch, bytes, team->workers);
}

void *worker_scratch(Worker *worker, size_t bytes) {
    return at_least(&worker->scratch, bytes, worker);
}
