/* Two ranks pass a message to and fro. For each size, rank 0 prints half of the quickest round trip. */
#include <mpi.h>
#include <stdio.h>

enum { LARGEST = 1 << 18, TRIPS = 20 };
static char message[LARGEST];

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2) {
        fprintf(stderr, "needs 2 ranks, and has %d\n", ranks);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (int size = 1; size <= LARGEST; size *= 8) {
        double best = 1e9;
        for (int trip = 0; trip < TRIPS; trip++) {
            double start = MPI_Wtime();
            if (rank == 0)
                MPI_Send(message, size, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
            MPI_Recv(message, size, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank == 1)
                MPI_Send(message, size, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
            double seconds = MPI_Wtime() - start;
            if (seconds < best)
                best = seconds;
        }
        if (rank == 0)
            printf("%d bytes: %.3f us\n", size, best / 2 * 1e6);
    }
    MPI_Finalize();
}
