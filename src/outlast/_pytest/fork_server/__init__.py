"""Runs in the fork server: the process that workers fork from, and that adopts their orphans."""
