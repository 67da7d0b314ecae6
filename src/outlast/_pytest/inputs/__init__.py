"""What a process of the suite has used: functions, files, variables and the machine. Runs in every process."""
