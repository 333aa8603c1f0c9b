/* Replays a list of kernel launches on a pool of threads. */
#ifndef FUSEWRIGHT_POOL_H
#define FUSEWRIGHT_POOL_H

#include <stddef.h>
#include <stdint.h>

/* Runs workgroups `first` to `last - 1` of `grid`, one after another. */
typedef void fw_kernel(char *const *memory, const void *scalars, char *shared, const int32_t *grid,
                       int64_t first, int64_t last);

typedef struct {
    int64_t buffer, offset;
} fw_binding;

typedef struct {
    fw_kernel *kernel;
    const fw_binding *bindings;
    const void *scalars;
    int32_t binding_count;
    int32_t grid[3];
    int32_t pieces; /* The most parts that the work is worth dividing into. */
} fw_step;

typedef struct {
    const fw_step *steps;
    char *const *buffers;
    char *shared; /* `shared_bytes` for each thread. */
    int64_t shared_bytes;
    int32_t step_count;
    int32_t threads;
} fw_plan;

/* Plans may run at the same time; one that finds the pool taken runs on its caller alone. */
void fw_run(const fw_plan *plan);

/* The same, and adds each step's time to `microseconds` unless that is null. */
void fw_run_timed(const fw_plan *plan, double *microseconds);

#endif
