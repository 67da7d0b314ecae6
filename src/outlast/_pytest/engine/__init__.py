"""Running a suite on one machine: collecting, scheduling and watching workers. In the main process, or an agent."""
