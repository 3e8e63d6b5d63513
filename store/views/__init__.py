"""What reput derives from the log: queues, the index, tables and parked messages."""
