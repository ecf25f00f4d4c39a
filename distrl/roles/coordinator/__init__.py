"""The coordinator, with the counters, schedules and scores that it keeps."""
