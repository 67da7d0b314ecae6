"""Campaigns: everything behind the `outlast` command but its reports."""
