// Everything specific to Linux is here.
#define _GNU_SOURCE
#include "cpu/system.h"

#include <unistd.h>

#include "core/view.h"

#ifdef __linux__
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

enum { PATH_BYTES = 1024 };

// The first two numbers in a control file; 0 for what is missing or a word.
static void read_numbers(const char *mount, const char *group, const char *name, int64_t numbers[2]) {
    char path[2 * PATH_BYTES], text[64] = "", *rest = NULL;
    (void)snprintf(path, sizeof path, "%s%s/%s", mount, group, name);
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(text, sizeof text, file)) text[0] = '\0';
        (void)fclose(file);
    }
    numbers[0] = strtoll(text, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t group_quota(const char *group, bool unified) {
    int64_t quota[2], period[2];
    if (unified) {
        read_numbers("/sys/fs/cgroup", group, "cpu.max", quota);
        period[0] = quota[1];
    } else {
        read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us", quota);
        read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_period_us", period);
    }
    return quota[0] > 0 && period[0] > 0 ? ceil_div(quota[0], period[0]) : INT64_MAX;
}

// The tightest quota, in cores, of the process's control groups and their ancestors.
static int64_t quota_cores(void) {
    int64_t cores = INT64_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return cores;
    for (char line[PATH_BYTES]; fgets(line, sizeof line, file);) {
        char *group = strchr(line, '/');
        bool unified = strncmp(line, "0::", 3) == 0;
        if (!group || !(unified || strstr(line, "cpu,") || strstr(line, "cpu:"))) continue;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = '\0';
            cores = min64(cores, group_quota(group, unified));
        }
    }
    (void)fclose(file);
    return cores;
}

int32_t exa_usable_cores(void) {
    cpu_set_t set;
    int64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : sysconf(_SC_NPROCESSORS_ONLN);
    return clamp(min64(cores, quota_cores()), 1, INT32_MAX);
}
#else
int32_t exa_usable_cores(void) { return clamp(sysconf(_SC_NPROCESSORS_ONLN), 1, INT32_MAX); }
#endif

#if defined __linux__ && defined __x86_64__
// Linux refuses before version 5.16, and where a thread's signal stack has no room for the registers.
bool exa_ask_for_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#else
bool exa_ask_for_amx(void) { return false; }
#endif
