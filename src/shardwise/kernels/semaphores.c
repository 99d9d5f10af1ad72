/* Posts and takes many semaphores in one call, for runtime/semaphores.py. */

#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void post_all(sem_t *const *semaphores, int64_t *counts, const int64_t *peers, int64_t *places, int size) {
    for (int at = 0; at < size; at++) {
        sem_post(semaphores[peers[at]]);
        places[at] = ++counts[peers[at]];
    }
}

/* Without `places`, it takes each once. Returns the number of peers that it is done with when its patience ends. */
int take_all(sem_t *const *semaphores, int64_t *counts, const int64_t *peers, const int64_t *places, int size, int microseconds) {
    double deadline = 0;
    for (int at = 0; at < size; at++) {
        int64_t peer = peers[at], wanted = places ? places[at] : counts[peer] + 1;
        for (unsigned tries = 0; counts[peer] < wanted;) {
            if (!sem_trywait(semaphores[peer])) {
                counts[peer]++;
            } else if (!microseconds) {
                return at;
            } else if (++tries % 512 == 0) {
                deadline = deadline ? deadline : now() + 1e-6 * microseconds;
                if (now() > deadline) return at;
                sched_yield();
            }
#if defined(__x86_64__)
            else __builtin_ia32_pause(); /* leaves the core to its other thread */
#endif
        }
    }
    return size;
}
