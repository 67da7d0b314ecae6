"""The order and needs of the tests, and the loop between the scheduler and an executor."""
