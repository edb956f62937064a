"""Jobs that read one checkpoint and write a smaller one."""
