"""Runs in the device monitor: an interpreter of its own, and the only process in which outlast asks a GPU driver.

NVML does not survive a fork, and a sick driver can hang or crash whoever calls it.
"""
