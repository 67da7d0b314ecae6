/* Times a = b + 3c over arrays that outgrow most caches, as STREAM's triad does, and prints the best pass. */
#include <omp.h>
#include <stdio.h>

enum { LENGTH = 4000000, PASSES = 10 };
static double a[LENGTH], b[LENGTH], c[LENGTH];

int main(void) {
#pragma omp parallel for
    for (int i = 0; i < LENGTH; i++) {
        b[i] = i;
        c[i] = 2;
    }
    double best = 1e9;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = omp_get_wtime();
#pragma omp parallel for
        for (int i = 0; i < LENGTH; i++)
            a[i] = b[i] + 3 * c[i];
        double seconds = omp_get_wtime() - start;
        if (seconds < best)
            best = seconds;
    }
    printf("Triad: %.1f MB/s\n", 3 * sizeof a / best / 1e6);
    for (int i = 0; i < LENGTH; i++)
        if (a[i] != i + 6)
            return 1;
    puts("Solution validates");
}
