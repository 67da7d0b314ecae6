"""`outlast soak`. `main` goes round the cells; the rest is what happens between turns. Runs in the campaign runner."""
