"""For each op family: its legal schedules, a model of their speed, and how to compile, check and time one."""
