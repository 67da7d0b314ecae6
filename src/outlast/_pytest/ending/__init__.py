"""Rehearsing the end of a session, in a process that is about to exit.

The code that closes a session may stop what start-up began, judge what the tests gathered, and save it. The first must
happen once, after the last test. The other two need each worker's memory. So a worker runs that code with its effects
on the world recorded and not done, and the main process weighs the records before it ends the session for real.
"""
