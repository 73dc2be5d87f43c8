/* A pool of threads that runs one set of tasks at a time, together with its caller. */
#ifndef THREAD_POOL_H
#define THREAD_POOL_H

#include <stddef.h>
#include <stdint.h>

typedef struct ThreadPool ThreadPool;
typedef struct Worker Worker;
typedef void Task(const void *job, int64_t index, Worker *worker);
typedef enum { FAULT_NONE, FAULT_MEMORY, FAULT_INDEX } Fault;

ThreadPool *pool_new(int threads);
void pool_free(ThreadPool *pool);

/* Only one caller uses a pool at a time. Leaving returns the fault that its tasks reported. */
void pool_enter(ThreadPool *pool);
Fault pool_leave(ThreadPool *pool);
Fault pool_fault(const ThreadPool *pool);

/* Runs tasks 0 to count - 1. A thread takes neighbouring tasks in rising order where it can. */
void pool_run(ThreadPool *pool, Task *task, const void *job, int64_t count);
int pool_size(const ThreadPool *pool);
Worker *pool_caller(ThreadPool *pool);

/* Aligned memory that lasts until the next request for it. On failure: NULL, and a fault. */
void *pool_scratch(ThreadPool *pool, size_t bytes);
void *worker_scratch(Worker *worker, size_t bytes);
void worker_fail(Worker *worker, Fault fault);

#endif
