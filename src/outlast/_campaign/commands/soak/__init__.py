"""`outlast soak`. `turns` goes round the cells; the rest is what happens between turns. Runs in the campaign runner."""
