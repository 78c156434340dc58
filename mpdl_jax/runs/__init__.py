"""The run folder: checkpoints, logs, the lock, the backup and migrations."""
