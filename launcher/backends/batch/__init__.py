"""What the backends share that run a job script and keep their state in a folder."""
