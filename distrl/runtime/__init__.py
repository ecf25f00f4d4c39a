"""From a config to running processes: the plan, the driver, and the inline and Ray runtimes."""
