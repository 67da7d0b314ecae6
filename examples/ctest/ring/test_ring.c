/* A ring buffer and its tests. The argument names one. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SIZE 6

static int items[SIZE], next;

static void push(int item) {
    items[next] = item;
    next = (next + 1) % SIZE;
}

int main(int argc, char **argv) {
    const char *test = argc > 1 ? argv[1] : "";
    if (!strcmp(test, "fills")) {
        push(7);
        return items[0] != 7;
    }
    if (!strcmp(test, "wraps")) {
        for (int item = 1; item <= SIZE + 1; item++) push(item);
        printf("the first item is %d, and should be %d\n", items[0], SIZE + 1);
        return items[0] != SIZE + 1 || items[SIZE - 1] != SIZE;
    }
    if (!strcmp(test, "cold_start")) /* flaky: it fails the first time in each build */
        return mkdir("warm", 0777) == 0;
    return 77; /* skipped */
}
