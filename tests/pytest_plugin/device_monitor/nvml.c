/* A stand-in for libnvidia-ml.so.1, with the calls and layouts that nvidia-ml-py uses.
 *
 * $NVML_STATE/devices has a line for each card and MIG instance:
 *     uuid model total-bytes parent-line gpu-instance compute-instance     (-1 for a card's last three)
 * $NVML_STATE/held/PID says "line bytes", and counts for as long as that process lives.
 * $NVML_STATE/quirks has words that make it behave as some real drivers do.
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, LOST = 15 };
enum { MOST = 64 };

typedef unsigned long long bytes;
typedef struct { char uuid[96], model[96]; bytes total; int parent, instance, compute; } device;
typedef struct { bytes total, free, used; } memory;
typedef struct { unsigned pid; bytes used; unsigned instance, compute; } process;

static device devices[MOST], *cards[MOST];
static unsigned device_count, card_count;

static FILE *state(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_STATE"), name);
    return fopen(path, mode);
}

static int quirk(const char *word) {
    char text[256] = "";
    FILE *file = state("quirks", "r");
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = 0;
        fclose(file);
    }
    return strstr(text, word) != NULL;
}

static int is_split(const device *card) {
    for (unsigned i = 0; i < device_count; i++)
        if (devices[i].parent == card - devices) return 1;
    return 0;
}

static int shares_memory(const device *a, const device *b) {
    return a == b || (a->parent >= 0 && a->parent == b->parent && a->instance == b->instance);
}

static unsigned holders(const device *of, int whole_memory, process *found) {
    char path[4096];
    unsigned count = 0;
    snprintf(path, sizeof path, "%s/held", getenv("NVML_STATE"));
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && count < MOST && (entry = readdir(folder));) {
        int pid = atoi(entry->d_name), line;
        bytes size;
        if (pid <= 0 || kill(pid, 0)) continue;
        snprintf(path, sizeof path, "held/%d", pid);
        FILE *file = state(path, "r");
        if (!file) continue;
        if (fscanf(file, "%d %llu", &line, &size) == 2 &&
            (whole_memory ? shares_memory(of, devices + line) : of == devices + line))
            found[count++] = (process){pid, size, of->instance, of->compute};
        fclose(file);
    }
    if (folder) closedir(folder);
    return count;
}

static int trouble(void) {
    while (quirk("hang")) usleep(10000);
    if (quirk("crash")) raise(SIGKILL);
    return quirk("lost");
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = state("users", "a");
    fprintf(file, "%d\n", getpid());
    fclose(file);
    puts("a driver may print");
    fflush(stdout);
    if (trouble() || quirk("no-driver")) return NO_DRIVER;
    file = state("devices", "r");
    device_count = card_count = 0;
    for (device *each = devices; fscanf(file, "%95s %95s %llu %d %d %d", each->uuid, each->model, &each->total,
                                        &each->parent, &each->instance, &each->compute) == 6; each++, device_count++)
        if (each->parent < 0) cards[card_count++] = each;
    fclose(file);
    return OK;
}

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card_count, OK; }
int nvmlDeviceGetUUID(device *of, char *text, unsigned size) { return snprintf(text, size, "%s", of->uuid), OK; }
int nvmlDeviceGetName(device *of, char *text, unsigned size) { return snprintf(text, size, "%s", of->model), OK; }
int nvmlDeviceGetMaxMigDeviceCount(device *of, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetGpuInstanceId(device *of, unsigned *id) { return *id = of->instance, OK; }
int nvmlDeviceGetComputeInstanceId(device *of, unsigned *id) { return *id = of->compute, OK; }

int nvmlDeviceGetComputeMode(device *of, unsigned *mode) {
    return *mode = quirk("exclusive") ? 3 : of == devices && quirk("prohibit-first") ? 2 : 0, OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device **found) {
    if (index >= card_count) return INVALID;
    if (index == 0 && quirk("forbid-first")) return NO_PERMISSION;
    return *found = cards[index], OK;
}

int nvmlDeviceGetMigMode(device *of, unsigned *current, unsigned *pending) {
    if (!is_split(of)) return NOT_SUPPORTED;
    return *current = *pending = 1, OK;
}

/* Instances sit at the odd indices, since real ones leave gaps. */
int nvmlDeviceGetMigDeviceHandleByIndex(device *of, unsigned index, device **found) {
    for (unsigned i = 0, place = 1; i < device_count; i++)
        if (devices[i].parent == of - devices && (place += 2) - 2 == index) return *found = devices + i, OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(device *of, memory *answer) {
    process found[MOST];
    if (trouble()) return LOST;
    if (quirk("no-memory")) return NOT_SUPPORTED;
    if (is_split(of)) return NO_PERMISSION;
    bytes used = 0;
    for (unsigned i = holders(of, 1, found); i--;) used += found[i].used;
    return *answer = (memory){of->total, used < of->total ? of->total - used : 0, used}, OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device *of, unsigned *count, process *answer) {
    process found[MOST];
    if (trouble()) return LOST;
    if (quirk("no-processes")) return NOT_SUPPORTED;
    unsigned room = *count;
    if ((*count = holders(of, 0, found)) > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) {
        answer[i] = found[i];
        if (quirk("host-ids")) answer[i].pid += 1 << 23;
        if (quirk("no-sizes")) answer[i].used = UINT64_MAX;
    }
    return OK;
}
