"""Estimate a launch's time: trace a few workgroups, play one CU cycle by cycle, and extend. See docs/timing.md."""
