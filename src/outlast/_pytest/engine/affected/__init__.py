"""`--outlast-affected` on one machine: which recorded results still hold, and recording new ones."""
