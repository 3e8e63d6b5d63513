"""The CommitLog: its segments, the writer, the group commit, recovery and repair."""
