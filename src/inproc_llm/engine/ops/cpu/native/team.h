/* A team of threads that runs one set of tasks at a time, together with its caller. */
#ifndef TEAM_H
#define TEAM_H

#include <stddef.h>
#include <stdint.h>

typedef struct Team Team;
typedef struct Worker Worker;
typedef void Task(const void *job, int64_t index, Worker *worker);
typedef enum { FAULT_NONE, FAULT_MEMORY, FAULT_INDEX } Fault;

Team *team_new(int threads);
void team_free(Team *team);

/* Only one caller uses a team at a time. Leaving returns the fault that its tasks reported. */
void team_enter(Team *team);
Fault team_leave(Team *team);
Fault team_fault(const Team *team);

/* Runs tasks 0 to count - 1. A thread takes neighbouring tasks in rising order where it can. */
void team_run(Team *team, Task *task, const void *job, int64_t count);
int team_size(const Team *team);
Worker *team_caller(Team *team);

/* Aligned memory that lasts until the next request for it. On failure: NULL, and a fault. */
void *team_scratch(Team *team, size_t bytes);
void *worker_scratch(Worker *worker, size_t bytes);
void worker_fail(Worker *worker, Fault fault);

#endif
